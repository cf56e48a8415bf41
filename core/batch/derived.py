"""Keeps a batch's columns in step: clipped rewards, and the discounts and views of changed ones."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import tensorflow as tf
import tree

from hookrl.core.base.errors import HookError
from hookrl.core.batch.sample_batch import (
    CONTEXTS,
    INSIDE,
    NEXT,
    Contents,
    SampleBatch,
    contents_of,
)
from hookrl.core.batch.schema import Schema, is_stacked, join_steps, shifts_of
from hookrl.core.ops.nests import reshape_head, where_rows
from hookrl.core.ops.transforms import dimensions

Again = Callable[[SampleBatch], Any]
# Takes rows of observations, and the name of their random stream.
Transform = Callable[[Any, str], Any]


@dataclasses.dataclass(frozen=True)
class RewardClipper:
    """Steps are stored as they came, and clipped as they are read. `limit` is the config's key."""

    schema: Schema
    limit: bool | float = False

    def rewards(self, rewards: tf.Tensor) -> tf.Tensor:
        if self.limit is True:
            return tf.sign(rewards)
        return tf.clip_by_value(rewards, -self.limit, self.limit) if self.limit else rewards

    def __call__(self, batch: SampleBatch, done: Collection[str] = ()) -> SampleBatch:
        """A copy of the batch. Columns in `done`, with their views, are not raw and stay."""
        copy = batch.replace()
        if "rewards" not in done:
            contents_of(copy).columns = self._columns(contents_of(batch).columns, done)
        return copy

    def _columns(self, columns: dict[str, Any], done: Collection[str]) -> dict[str, Any]:
        def clipped(name: str, column: Any) -> Any:
            if name in CONTEXTS:
                return self._columns(column, done)
            is_raw = self.schema.shows_rewards(name) and name not in done
            return self.rewards(column) if is_raw else column

        return {name: clipped(name, column) for name, column in columns.items()}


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
        new.derive(name, _inside(old, name, column), source)
    return left


@dataclasses.dataclass
class Change:
    """One call of a data hook, as the views of other columns than observations follow it.

    Attributes:
        hook: the hook's name, and `label` that of this implementation.
        again: calls it on other rows, unless it is a wrapper.
        is_trial: whether this is the dummy pass, in which values don't matter.
    """

    schema: Schema
    before: SampleBatch
    after: SampleBatch
    hook: str
    label: str
    again: Again | None
    is_trial: bool

    def follow(self) -> None:
        """A view that cannot follow is an error once it is read."""
        old, new = contents_of(self.before), contents_of(self.after)
        if self.again is not None:
            for neighbour in old.neighbours.values():
                self.again(neighbour)
        elif any(is_changed(name, old, new) for name in old.columns):
            new.neighbours = {}
        unread = () if self.is_trial else self.schema.views_changed_by(self.hook, are_read=False)
        for name in old.columns:
            if name in unread or not self.schema.column_followed(name):
                continue
            steps = self.schema.steps_shown(name)
            sources = [column for column, _ in steps if is_changed(column, old, new)]
            if not sources or name not in new.columns or is_changed(name, old, new):
                continue
            parts = [self._step(name, place, *step) for place, step in enumerate(steps)]
            column = old.columns[name]
            if any(part is None for part in parts):
                new.stale[name] = (
                    f"{self.label} changes {sources[0]!r}, and its view {name!r} cannot follow "
                    "here. Set the view in that hook as well, or make the change in "
                    "postprocess_trajectory, whose changes all views show."
                )
            else:
                view = self.schema.views[name.removeprefix(NEXT)]
                joined = join_steps(view, parts, 2 if old.is_fragment else 1)
                column = _inside(old, name, _shaped_like(joined, column))
            new.derive(name, column, sources[0])
            if self.is_trial:
                self.schema.view_edits.setdefault((self.hook, name), []).append(new.edits[name])

    def _step(self, name: str, place: int, column: str, shift: int) -> Any:
        """What the hook makes of `column` at one step of a view; `None` if that is not known."""
        old, new = contents_of(self.before), contents_of(self.after)
        shown = _step(self.schema, old, name, place)
        if not is_changed(column, old, new):
            return shown
        if not _same_shapes(new.columns[column], shown):
            return None
        if old.is_fragment:
            return shown if self.is_trial else _moved(new.columns[column], shift, shown)
        if self.again is None:
            return None
        if shift in old.neighbours:
            return contents_of(old.neighbours[shift]).columns[column]
        if self.is_trial:
            return shown
        # Without the other steps, only a change that depends on this column alone can be repeated.
        rows = snapshot(self.before)
        probe = contents_of(rows)
        probe.columns[column], probe.reads, probe.origins = shown, set(), {x: x for x in rows}
        self.again(rows)
        if probe.reads <= {column}:
            return probe.columns[column]
        return None if shift else new.columns[column]


def _moved(column: Any, shift: int, otherwise: Any) -> Any:
    """A fragment's column `shift` steps later, and `otherwise` where that is outside it."""
    length = dimensions(tree.flatten(otherwise)[0])[0]
    times = tf.range(length) + shift
    nearest = tf.clip_by_value(times, 0, length - 1)
    moved = tree.map_structure(lambda x: tf.gather(x, nearest), column)
    return where_rows(times == nearest, moved, otherwise)


def _inside(batch: Contents, name: str, column: Any) -> Any:
    """A view's column, with zeros beyond the ends of each episode."""
    inside = batch.columns.get(name + INSIDE)
    return column if inside is None else where_rows(inside, column)


def _step(schema: Schema, batch: Contents, name: str, place: int) -> Any:
    if not is_stacked(schema.views[name.removeprefix(NEXT)]):
        return tree.map_structure(lambda x: x, batch.columns[name])
    axis = 2 if batch.is_fragment else 1
    return tree.map_structure(lambda x: x[(*[slice(None)] * axis, place)], batch.columns[name])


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
