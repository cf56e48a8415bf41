"""Lets derived columns follow what a data hook changes: discounts, and views of observations."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tree

from hookrl.core.batch.sample_batch import INSIDE, NEXT, SampleBatch
from hookrl.core.batch.schema import Schema
from hookrl.core.ops.nests import where_rows

Again = Callable[[SampleBatch], Any]


def snapshot(batch: SampleBatch) -> SampleBatch:
    """A copy that is also safe from a change inside a nested column."""
    copy = batch.replace()
    copy._columns = tree.map_structure(lambda x: x, batch._columns)
    return copy


def is_changed(name: str, before: SampleBatch, after: SampleBatch) -> bool:
    if name not in after._columns:
        return False
    old, new = (tree.flatten(batch._columns.get(name)) for batch in (before, after))
    return list(map(id, old)) != list(map(id, new))


def follow_terminations(before: SampleBatch, after: SampleBatch, gamma: float) -> None:
    """A hook that sets `discounts` as well has the last word."""
    if not is_changed("terminateds", before, after) or "discounts" not in after._columns:
        return
    if is_changed("discounts", before, after):
        return
    ended, discounts = tf.cast(after._columns["terminateds"], tf.bool), after._columns["discounts"]
    if not ended.shape.is_compatible_with(discounts.shape):
        return
    had_ended = tf.cast(before.get("terminateds", discounts == 0), tf.bool)
    unbroken = gamma ** tf.cast(before.get("n_steps", 1), discounts.dtype)
    discounts = tf.where(had_ended, unbroken, discounts)
    after._derive("discounts", tf.where(ended, tf.zeros_like(discounts), discounts), "terminateds")


def observation_views(schema: Schema, batch: SampleBatch) -> list[str]:
    """The batch's columns that are views of `obs`."""
    views = {name: schema.view_of(name) for name in batch._columns}
    return [name for name, view in views.items() if view and view.data_col == "obs"]


def follow_observations(
    schema: Schema, before: SampleBatch, after: SampleBatch, again: Again | None
) -> list[str]:
    """Pass each other step of the views through the hook too. Returns the views that it can't."""
    edited: dict[tuple[str, int], SampleBatch] = {}
    left = []
    for name in observation_views(schema, before):
        base = name.removeprefix(NEXT)
        source, view = NEXT + "obs" if name != base else "obs", schema.views[base]
        if not is_changed(source, before, after) or is_changed(name, before, after):
            continue
        if again is None or not _same_shapes(
            after._columns[source], _step(schema, before, name, 0)
        ):
            left.append(name)
            continue
        for place, shift in enumerate(view._shifts):
            if (base, place) not in edited:
                edited[base, place] = (
                    _edited(schema, before, base, place, again) if shift else after
                )
        column = view._join([edited[base, i]._columns[source] for i in range(len(view._shifts))])
        # An op such as a random crop may have forgotten the shape.
        like = before._columns[name]
        column = tree.map_structure(
            lambda x, old: tf.ensure_shape(x, old.shape), column, like, check_types=False
        )
        if name + INSIDE in before._columns:
            column = where_rows(before._columns[name + INSIDE], column)
        after._derive(name, column, source)
    return left


def _step(schema: Schema, batch: SampleBatch, name: str, place: int) -> Any:
    is_stacked = schema.views[name.removeprefix(NEXT)]._stacked
    return tree.map_structure(lambda x: x[:, place] if is_stacked else x, batch._columns[name])


def _edited(
    schema: Schema, before: SampleBatch, view: str, place: int, again: Again
) -> SampleBatch:
    """What the hook makes of the batch with one step of a view in place of its observations."""
    rows = snapshot(before)
    for prefix in ("", NEXT):
        if prefix + view in before._columns:
            rows._columns[prefix + "obs"] = _step(schema, before, prefix + view, place)
    again(rows)
    return rows


def _same_shapes(one: Any, other: Any) -> bool:
    ours, theirs = (dict(tree.flatten_with_path(column)) for column in (one, other))
    return ours.keys() == theirs.keys() and all(
        tf.convert_to_tensor(ours[path]).shape.is_compatible_with(theirs[path].shape)
        for path in ours
    )
