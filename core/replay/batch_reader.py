"""Builds batches from stored steps: views, n-step returns, sequences and fragments."""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any, Protocol

import tensorflow as tf
import tree

from hookrl.core.batch.sample_batch import (
    INSIDE,
    NEXT,
    PER_SEQUENCE,
    SampleBatch,
    as_fragment,
    contents_of,
)
from hookrl.core.batch.schema import FROM_DATASET, Schema, join_steps, shifts_of
from hookrl.core.ops.nests import reshape_head, where_rows
from hookrl.core.ops.run_time import run_time_number
from hookrl.core.ops.transforms import dimensions
from hookrl.core.replay.alignment import is_recast
from hookrl.core.replay.sources import Selection

# Changes a batch in place, given its times, the sampled times and the lanes.
Relabel = Callable[[SampleBatch, tf.Tensor, tf.Tensor, tf.Tensor], None]
_OF_LAST_STEP = ("terminateds", "truncateds")
# Gives a column of the rows that are some steps later.
Read = Callable[["_Steps", int, str], Any]
Filter = Callable[[Any], Any]


class RowSource(Protocol):
    """Each lane has its own times, which count its steps from 0."""

    def ends(self, envs: tf.Tensor) -> tf.Tensor:
        """For each of some lanes, the time after its last step."""

    def rows(self, times: tf.Tensor, envs: tf.Tensor) -> Any:
        """Some steps, as an object whose `column(name)` gives their values."""


class ArrayRows:
    """The rows of a user's columns as the steps of one lane."""

    def __init__(self, columns: dict[str, Any], times: tf.Tensor | None = None) -> None:
        self._columns, self._times = columns, times

    def ends(self, envs: tf.Tensor) -> tf.Tensor:
        return tf.zeros_like(envs) + tf.shape(self._columns["t"], tf.int64)[0]

    def rows(self, times: tf.Tensor, envs: tf.Tensor) -> "ArrayRows":
        return ArrayRows(self._columns, times)

    def column(self, name: str) -> Any:
        return tree.map_structure(lambda x: tf.gather(x, self._times), self._columns[name])


def _raw(steps: "_Steps", shift: int, name: str) -> Any:
    if name == "discounts":
        return steps.discounts(steps.at(shift).column("terminateds"))
    return steps.at(shift).column(name)


class _Steps:
    """Some stored steps, and their neighbours in time."""

    def __init__(
        self, stored: RowSource, schema: Schema, gamma: float, times: tf.Tensor, envs: tf.Tensor
    ) -> None:
        self._stored, self._schema, self._gamma, self._envs = stored, schema, gamma, envs
        self._ends = stored.ends(envs)
        self._times = times
        self.place = times, envs
        self._rows: dict[int, Any] = {}

    def at(self, shift: int) -> Any:
        """The rows `shift` steps later. One that doesn't exist repeats the nearest that does."""
        if shift not in self._rows:
            times = tf.maximum(tf.minimum(self._times + shift, self._ends - 1), 0)
            self._rows[shift] = self._stored.rows(times, self._envs)
        return self._rows[shift]

    def later(self, steps: Any) -> "_Steps":
        times = self._times + tf.cast(steps, tf.int64)
        return _Steps(self._stored, self._schema, self._gamma, times, self._envs)

    def discounts(self, terminateds: Any) -> tf.Tensor:
        return tf.where(tf.cast(terminateds, tf.bool), 0.0, run_time_number(self._gamma))

    def in_episode(self, shift: int) -> tf.Tensor:
        t = self.at(0).column("t") + shift
        if shift <= 0:
            return t >= 0
        return (self._times + shift < self._ends) & (self.at(shift).column("t") == t)

    def column(self, name: str, read: Read = _raw) -> Any:
        """`read` gives each step of a view."""
        if (viewed := self._schema.validity_of(name)) is not None:
            return self._inside(viewed)
        view = self._schema.view_of(name)
        if view is None:
            return self.at(0).column(name)
        parts = []
        for column, shift in self._schema.steps_shown(name):
            part = read(self, shift, column)
            is_next = name.startswith(NEXT) and column != view.data_col
            parts.append(part if is_next else where_rows(self.in_episode(shift), part))
        return join_steps(view, parts)

    def with_inside(self, name: str, read: Read = _raw) -> dict[str, Any]:
        """A column and, for a view that hooks can change, which of its steps are in the episode."""
        columns, schema = {name: self.column(name, read)}, self._schema
        if schema.view_of(name) and (
            schema.shows_observations(name) or schema.column_followed(name)
        ):
            columns[name + INSIDE] = self._inside(name)
        return columns

    def _inside(self, name: str) -> tf.Tensor:
        view = self._schema.views[name.removeprefix(NEXT)]
        # The next observation itself always exists.
        later = int(name.startswith(NEXT))
        shifts = [shift + later if shift else 0 for shift in shifts_of(view)]
        return join_steps(view, [self.in_episode(shift) for shift in shifts])


class _Changes:
    """What becomes of stored steps before `prepare_batch`: hooks' changes, and the reward filter.

    Attributes:
        relabelled: gives the columns that `relabel` sets in the rows that are some steps later.
    """

    def __init__(
        self,
        schema: Schema,
        postprocessed: Collection[str] = (),
        reward_filter: Filter = tf.identity,
        relabelled: Callable[[_Steps, int], dict[str, Any]] | None = None,
    ) -> None:
        self._schema, self.postprocessed, self.filter = schema, postprocessed, reward_filter
        self.relabelled = functools.cache(relabelled or (lambda steps, shift: {}))

    def value(self, steps: _Steps, shift: int, name: str) -> Any:
        if name == "discounts" and (
            name not in self.postprocessed or "terminateds" in self.relabelled(steps, shift)
        ):
            return steps.discounts(self.value(steps, shift, "terminateds"))
        if name in self.postprocessed:
            return steps.at(shift).postprocessed(name)
        is_relabelled = name in self.relabelled(steps, 0)
        column = self.relabelled(steps, shift)[name] if is_relabelled else _raw(steps, shift, name)
        return self.filter(column) if name == "rewards" else column

    def columns(self, steps: _Steps, name: str) -> dict[str, Any]:
        """A column that `relabel` has not set, as `with_inside` gives it."""
        if name in self.postprocessed:
            return {name: steps.at(0).postprocessed(name)}
        return steps.with_inside(name, self.value if self._schema.column_followed(name) else _raw)


class BatchReader:
    """Reads the columns that a policy needs from a timeline: a `Store`, or `ArrayRows`."""

    def __init__(
        self,
        stored: RowSource,
        schema: Schema,
        gamma: float,
        in_team: bool = False,
        from_dataset: bool = False,
    ) -> None:
        """`in_team`, a return stops where an agent joins or leaves, as its teammates' do."""
        self._steps = functools.partial(_Steps, stored, schema, gamma)
        self._schema, self._in_team, self._from_dataset = schema, in_team, from_dataset

    def fragment(
        self, names: Iterable[str], starts: tf.Tensor, length: Any, valid: tf.Tensor
    ) -> SampleBatch:
        """A `[time, env]` batch, not yet postprocessed, from each environment's `starts` on."""
        (num_envs,) = dimensions(starts)
        times = tf.range(tf.cast(length, tf.int64))[:, None] + starts
        return self.fragment_at(names, times, tf.range(num_envs, dtype=tf.int64), valid)

    def fragment_at(
        self, names: Iterable[str], times: tf.Tensor, envs: tf.Tensor, valid: tf.Tensor
    ) -> SampleBatch:
        """The same for any `[time, env]` times, and the lane of each of their columns."""
        length, num_envs = dimensions(valid)
        steps = self._steps(tf.reshape(times, [-1]), tf.tile(envs, [length]))
        columns = self._transitions(steps, {*names, *_OF_LAST_STEP}, _Changes(self._schema))
        columns = reshape_head(columns, 1, [length, num_envs])
        columns.update(valid=valid, seq_lens=tf.fill([num_envs], length))
        if "state_in" in names:
            columns["state_in"] = self._steps(times[0], envs).column("state_in")
        return as_fragment(columns)

    def minibatch(
        self,
        selection: Selection,
        n_step: int,
        burn_in: int,
        reward_filter: Filter,
        relabel: Relabel | None = None,
        reach: int = 0,
    ) -> dict[str, Any]:
        """The selected sequences' columns. Raw rewards are filtered before they are summed.

        A recurrent model gets the steps after them that a return of `reach` steps would need.
        """
        read = functools.partial(self._minibatch, n_step, burn_in, reward_filter, relabel, reach)
        if self._schema.subsequence_length == 1:
            return read(selection)[0]
        first, parts = self._steps(selection.times, selection.envs), []
        goes_on = tf.ones_like(selection.valid[:, 0])
        for shift, valid in enumerate(tf.unstack(selection.valid, axis=1)):
            goes_on &= valid & first.in_episode(shift)
            own = selection._replace(times=selection.times + shift, valid=goes_on[:, None])
            columns, has_ended = read(own, selection.times)
            parts.append(columns)
            goes_on &= ~tf.cast(has_ended, tf.bool)
        lengths = tf.add_n([columns.pop("seq_lens") for columns in parts])
        by_sequence = tree.map_structure(lambda *leaves: tf.stack(leaves, 1), *parts)
        return {**reshape_head(by_sequence, 2, [-1]), "seq_lens": lengths}

    def _minibatch(
        self,
        n_step: int,
        burn_in: int,
        reward_filter: Filter,
        relabel: Relabel | None,
        reach: int,
        selection: Selection,
        sampled_times: tf.Tensor | None = None,
    ) -> tuple[dict[str, Any], tf.Tensor]:
        """The columns, and whether each row's own step terminates."""
        names, length = self._schema.train_reads | {"num_grad_updates"}, selection.valid.shape[1]
        steps = self._sequences(selection, 0, length)
        postprocessed = self._schema.postprocessed
        names |= postprocessed.keys() & {"weights"}
        sampled_times = steps.place[0] if sampled_times is None else sampled_times
        relabelled = relabel and functools.partial(self._relabelled, relabel, sampled_times)
        changes = _Changes(self._schema, postprocessed, reward_filter, relabelled)
        columns = self._transitions(steps, names, changes, n_step)
        columns["valid"] = tf.reshape(selection.valid, [-1])
        if "valid" in postprocessed:
            columns["valid"] &= tf.cast(steps.at(0).postprocessed("valid"), tf.bool)
        columns["seq_lens"] = tf.reduce_sum(tf.cast(selection.valid, tf.int32), 1)
        weights = tf.broadcast_to(selection.weights[:, None], selection.valid.shape)
        columns["weights"] *= tf.reshape(weights, [-1])
        context = _Changes(self._schema, postprocessed, reward_filter)
        columns |= self._memory(names, selection, length, reach or n_step, burn_in, context)
        return columns, changes.value(steps, 0, "terminateds")

    def neighbours(
        self, selection: Selection, n_step: int, reward_filter: Filter, relabel: Relabel | None
    ) -> dict[int, dict[str, Any]]:
        """By shift, minibatches of the single steps that `prepare_batch` must change for views."""
        names = self._schema.views_changed_by("prepare_batch", are_read=True)
        if n_step > 1 and any(name.startswith(NEXT) for name in names):
            return {}  # Their shifts count from the last step of each return.
        shifts = {shift for name in names for _, shift in self._schema.steps_shown(name)}
        places = {shift: selection._replace(times=selection.times + shift) for shift in shifts}
        return {x: self.minibatch(places[x], 1, 0, reward_filter, relabel) for x in sorted(places)}

    def postprocessed_view(self, name: str, times: tf.Tensor, first: tf.Tensor, column: Any) -> Any:
        """A fragment's view, with its steps from before `first` as they were postprocessed."""
        schema, shape = self._schema, dimensions(times)
        lanes = tf.broadcast_to(tf.range(shape[1], dtype=tf.int64), shape)
        steps = self._steps(tf.reshape(times, [-1]), tf.reshape(lanes, [-1]))
        stored = _Changes(schema, schema.postprocessed).columns(steps, name)[name]
        view = schema.views[name.removeprefix(NEXT)]
        earlier = [times + shift < first for _, shift in schema.steps_shown(name)]
        return where_rows(join_steps(view, earlier, 2), reshape_head(stored, 1, shape), column)

    def sequences_at(
        self,
        names: set[str],
        times: tf.Tensor,
        selection: Selection,
        n_step: int,
        burn_in: int,
        reward_filter: Filter,
        reach: int,
    ) -> dict[str, Any]:
        """Like `minibatch`, for sequences whose `[sequences, length]` times may have jumps."""
        envs = tf.broadcast_to(selection.envs[:, None], times.shape)
        steps = self._steps(tf.reshape(times, [-1]), tf.reshape(envs, [-1]))
        changes = _Changes(self._schema, reward_filter=reward_filter)
        columns = self._transitions(steps, names, changes, n_step)
        columns["valid"] = tf.reshape(selection.valid, [-1])
        columns["seq_lens"] = tf.reduce_sum(tf.cast(selection.valid, tf.int32), 1)
        spans = times[:, -1] + 1 - selection.times
        context = _Changes(self._schema, self._schema.postprocessed, reward_filter)
        return columns | self._memory(names, selection, spans, reach, burn_in, context)

    def _memory(
        self,
        names: set[str],
        selection: Selection,
        spans: Any,
        n_step: int,
        burn_in: int,
        changes: _Changes,
    ) -> dict[str, Any]:
        """What a recurrent model needs beside the sequences, which cover `spans` steps."""
        if "state_in" not in names:
            return {}
        columns = {"state_in": self._sequences(selection, -burn_in, 1).column("state_in")}
        if burn_in:
            columns["burn_in"] = self._context(names, selection, -burn_in, burn_in, changes)
        if n_step > 1:
            after = selection._replace(times=selection.times + spans)
            columns["lookahead"] = self._context(names, after, 0, n_step - 1, changes)
        return columns

    def column_at(self, name: str, times: tf.Tensor, envs: tf.Tensor) -> Any:
        """A raw column, or a view of one."""
        return self._steps(times, envs).column(name)

    def _relabelled(
        self, relabel: Relabel, sampled_times: tf.Tensor, earlier: _Steps, shift: int
    ) -> dict[str, Any]:
        """The columns that the hooks set in the steps `shift` after some others."""
        schema, steps = self._schema, earlier.later(shift)
        raw = set(schema.relabel_specs())
        names = raw & (schema.relabel_reads | schema.train_reads | {"rewards", *_OF_LAST_STEP})
        columns: dict[str, Any] = {}
        for name in sorted(names):
            columns |= steps.with_inside(name)
        batch = SampleBatch(columns)
        relabel(batch, steps.place[0], sampled_times, steps.place[1])
        contents = contents_of(batch)
        # A view that follows is read from its own steps instead, as they are relabelled.
        followers = {n for n, edit in contents.edits.items() if edit.sources is not None}
        followers = set(filter(schema.column_followed, followers))
        return {name: contents.columns[name] for name in contents.edits if name not in followers}

    def _sequences(self, selection: Selection, offset: int, length: int) -> _Steps:
        times = selection.times[:, None] + list(range(offset, offset + length))
        envs = tf.broadcast_to(selection.envs[:, None], times.shape)
        return self._steps(tf.reshape(times, [-1]), tf.reshape(envs, [-1]))

    def _context(
        self, read: set[str], selection: Selection, offset: int, length: int, changes: _Changes
    ) -> dict[str, Any]:
        """What a recurrent model needs of the steps just outside the sequences."""
        steps = self._sequences(selection, offset, length)
        names = {"t", *(read & {*self._schema.acting_specs(), "actions"})}
        columns: dict[str, Any] = {}
        for name in sorted(names):
            columns |= changes.columns(steps, name)
        return dict(reshape_head(columns, 1, [selection.times.shape[0], length]))

    def _transitions(
        self, steps: _Steps, names: Collection[str], changes: _Changes, n_step: int = 1
    ) -> dict[str, Any]:
        changed = [changes.relabelled(steps, shift) for shift in range(n_step)]
        postprocessed, read = changes.postprocessed, functools.partial(changes.value, steps)
        rewards, discounts = read(0, "rewards"), read(0, "discounts")
        taken = tf.ones_like(rewards, tf.int32)
        for shift in range(1, n_step):
            goes_on = steps.in_episode(shift)
            if self._in_team:
                goes_on &= (taken == shift) & ~is_recast(steps.at(shift - 1))
            if "terminateds" in changed[0]:
                goes_on &= (taken == shift) & ~tf.cast(changed[shift - 1]["terminateds"], tf.bool)
            rewards = tf.where(goes_on, rewards + discounts * read(shift, "rewards"), rewards)
            discounts = tf.where(goes_on, discounts * read(shift, "discounts"), discounts)
            taken += tf.cast(goes_on, tf.int32)
        last = steps if n_step == 1 else steps.later(taken - 1)
        columns = {"rewards": rewards, "discounts": discounts, "n_steps": taken}
        if FROM_DATASET in names:
            columns[FROM_DATASET] = tf.fill(dimensions(rewards), self._from_dataset)
        if "weights" not in postprocessed:
            columns["weights"] = tf.ones_like(rewards)
        for name in sorted(set(names) - {*columns, *PER_SEQUENCE, "valid"}):
            if name in self._schema.relabelled:
                continue
            source = last if _is_of_last_step(name) else steps
            columns |= changes.columns(source, name)
        for name in sorted(changed[0].keys() - {"rewards"}):
            columns[name] = changed[0][name]
            if _is_of_last_step(name):
                for shift in range(1, n_step):
                    columns[name] = where_rows(taken > shift, changed[shift][name], columns[name])
            if self._schema.shows_rewards(name):
                columns[name] = changes.filter(columns[name])
        return columns


def _is_of_last_step(name: str) -> bool:
    return name.startswith(NEXT) or name in _OF_LAST_STEP
