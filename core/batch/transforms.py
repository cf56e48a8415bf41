"""Passes every observation of a batch through a function, frame by frame."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
import tree

from hookrl.core.base.errors import HookError
from hookrl.core.batch.contents import CONTEXTS
from hookrl.core.batch.sample_batch import INSIDE, NEXT, SampleBatch, contents_of
from hookrl.core.batch.schema import Schema
from hookrl.core.batch.views import is_stacked, join_steps, shifts_of
from hookrl.core.ops.nests import reshape_head, where_rows
from hookrl.core.ops.transforms import dimensions

# Takes rows of observations, and the name of their random stream.
Transform = Callable[[Any, str], Any]


def transform_observations(schema: Schema, batch: SampleBatch, transform: Transform) -> SampleBatch:
    """A copy of a batch. The frames of one row have one stream, and its next frames another."""
    copy = batch.replace()
    columns = contents_of(copy).columns
    columns.update(_observations(schema, columns, transform, ""))
    for name in columns.keys() & set(CONTEXTS):
        shape = dimensions(columns[name]["t"])
        rows = reshape_head(columns[name], 2, [shape[0] * shape[1]])
        changed = _observations(schema, rows, transform, f"{name}/")
        columns[name] = {**columns[name], **reshape_head(changed, 1, shape)}
    return copy


def _observations(
    schema: Schema, columns: Mapping[str, Any], transform: Transform, prefix: str
) -> dict[str, Any]:
    changed = {}
    for name in filter(schema.shows_observations, columns):
        stream = prefix + ("new_obs" if name.startswith(NEXT) else "obs")
        view, column = schema.view_of(name), columns[name]
        if view is not None and is_stacked(view):
            frames = [_frame(column, place) for place in range(len(shifts_of(view)))]
            column = join_steps(view, [transform(frame, stream) for frame in frames])
        else:
            column = transform(tree.map_structure(lambda x: x, column), stream)
        inside = columns.get(name + INSIDE)
        changed[name] = column if inside is None else where_rows(inside, column)
    return changed


def _frame(column: Any, place: int) -> Any:
    return tree.map_structure(lambda x: x[:, place], column)


def shaped_as_given(changed: Any, given: Any, who: str) -> Any:
    """A hook's result, with the static shapes that an op such as a random crop has forgotten."""

    def like(old: tf.Tensor, new: Any) -> tf.Tensor:
        return tf.ensure_shape(new, old.shape)

    try:
        return tree.map_structure(like, given, changed, check_types=False)
    except (TypeError, ValueError, tf.errors.InvalidArgumentError) as error:
        raise HookError(f"{who} must keep the structure and shapes of obs. {error}") from error
