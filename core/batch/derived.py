"""Lets derived columns follow what a data hook changes: discounts, and views of observations."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tree

from hookrl.core.batch.contents import Contents
from hookrl.core.batch.sample_batch import INSIDE, NEXT, SampleBatch, contents_of
from hookrl.core.batch.schema import Schema
from hookrl.core.batch.views import is_stacked, join_steps, shifts_of
from hookrl.core.ops.nests import where_rows

Again = Callable[[SampleBatch], Any]


def snapshot(batch: SampleBatch) -> SampleBatch:
    """A copy that is also safe from a change inside a nested column."""
    copy = batch.replace()
    contents_of(copy).columns = tree.map_structure(lambda x: x, contents_of(batch).columns)
    return copy


def is_changed(name: str, before: Contents, after: Contents) -> bool:
    if name not in after.columns:
        return False
    old, new = tree.flatten(before.columns.get(name)), tree.flatten(after.columns[name])
    return list(map(id, old)) != list(map(id, new))


def follow_terminations(before: SampleBatch, after: SampleBatch, gamma: float) -> None:
    """A hook that sets `discounts` as well has the last word."""
    old, new = contents_of(before), contents_of(after)
    if not is_changed("terminateds", old, new) or "discounts" not in new.columns:
        return
    if is_changed("discounts", old, new):
        return
    ended, discounts = tf.cast(new.columns["terminateds"], tf.bool), new.columns["discounts"]
    if not ended.shape.is_compatible_with(discounts.shape):
        return
    had_ended = tf.cast(before.get("terminateds", discounts == 0), tf.bool)
    unbroken = gamma ** tf.cast(before.get("n_steps", 1), discounts.dtype)
    discounts = tf.where(had_ended, unbroken, discounts)
    new.derive("discounts", tf.where(ended, tf.zeros_like(discounts), discounts), "terminateds")


def observation_views(schema: Schema, batch: SampleBatch) -> list[str]:
    """The batch's columns that are views of `obs`."""
    views = {name: schema.view_of(name) for name in batch}
    return [name for name, view in views.items() if view and view.data_col == "obs"]


def follow_observations(
    schema: Schema, before: SampleBatch, after: SampleBatch, again: Again | None
) -> list[str]:
    """Pass each other step of the views through the hook too. Returns the views that it can't."""
    old, new = contents_of(before), contents_of(after)
    edited: dict[tuple[str, int], Contents] = {}
    left = []
    for name in observation_views(schema, before):
        base = name.removeprefix(NEXT)
        view = schema.views[base]
        source = "obs" if name == base else NEXT + "obs"
        if not is_changed(source, old, new) or is_changed(name, old, new):
            continue
        if again is None or not _same_shapes(new.columns[source], _step(schema, old, name, 0)):
            left.append(name)
            continue
        steps = []
        for place, shift in enumerate(shifts_of(view)):
            if (base, place) not in edited:
                edited[base, place] = _edited(schema, before, base, place, again) if shift else new
            steps.append(edited[base, place].columns[source])
        column = _shaped_like(join_steps(view, steps), old.columns[name])
        if name + INSIDE in old.columns:
            column = where_rows(old.columns[name + INSIDE], column)
        new.derive(name, column, source)
    return left


def _step(schema: Schema, batch: Contents, name: str, place: int) -> Any:
    if not is_stacked(schema.views[name.removeprefix(NEXT)]):
        return tree.map_structure(lambda x: x, batch.columns[name])
    return tree.map_structure(lambda x: x[:, place], batch.columns[name])


def _edited(schema: Schema, before: SampleBatch, view: str, place: int, again: Again) -> Contents:
    """What the hook makes of the batch with one step of a view in place of its observations."""
    rows, old = snapshot(before), contents_of(before)
    for prefix in ("", NEXT):
        if prefix + view in old.columns:
            contents_of(rows).columns[prefix + "obs"] = _step(schema, old, prefix + view, place)
    again(rows)
    return contents_of(rows)


def _shaped_like(column: Any, like: Any) -> Any:
    """An op such as a random crop may have forgotten the shape."""
    return tree.map_structure(
        lambda x, old: tf.ensure_shape(x, old.shape), column, like, check_types=False
    )


def _same_shapes(one: Any, other: Any) -> bool:
    ours, theirs = dict(tree.flatten_with_path(one)), dict(tree.flatten_with_path(other))
    return ours.keys() == theirs.keys() and all(
        tf.convert_to_tensor(ours[path]).shape.is_compatible_with(theirs[path].shape)
        for path in ours
    )
