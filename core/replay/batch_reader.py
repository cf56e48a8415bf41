"""Builds batches from stored steps: views, n-step returns, sequences and fragments."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from hookrl.core.batch.contents import PER_SEQUENCE
from hookrl.core.batch.sample_batch import INSIDE, NEXT, SampleBatch, as_fragment, contents_of
from hookrl.core.batch.schema import Schema
from hookrl.core.batch.views import ViewRequirement, join_steps, shifts_of
from hookrl.core.ops.nests import reshape_head, where_rows
from hookrl.core.ops.run_time import run_time_number
from hookrl.core.ops.transforms import dimensions
from hookrl.core.replay.row_sources import RowSource
from hookrl.core.replay.sources import Selection

# Changes a batch in place, given its times, the sampled times and the lanes.
Relabel = Callable[[SampleBatch, tf.Tensor, tf.Tensor, tf.Tensor], None]
_OF_LAST_STEP = ("terminateds", "truncateds")


class _Steps:
    """Some stored steps, and their neighbours in time."""

    def __init__(
        self, stored: RowSource, schema: Schema, times: tf.Tensor, envs: tf.Tensor
    ) -> None:
        self._stored, self._schema, self._envs = stored, schema, envs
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
        return _Steps(self._stored, self._schema, times, self._envs)

    def in_episode(self, shift: int) -> tf.Tensor:
        t = self.at(0).column("t") + shift
        if shift <= 0:
            return t >= 0
        return (self._times + shift < self._ends) & (self.at(shift).column("t") == t)

    def column(self, name: str) -> Any:
        if (viewed := self._schema.validity_of(name)) is not None:
            return self._inside(viewed)
        view = self._schema.view_of(name)
        if view is None:
            return self.at(0).column(name)
        following = name.startswith(NEXT)
        return join_steps(
            view, [self._shifted(view, shift, following) for shift in shifts_of(view)]
        )

    def with_inside(self, name: str) -> dict[str, Any]:
        """A column and, for a view of observations, which of its steps lie inside the episode."""
        columns = {name: self.column(name)}
        if self._schema.view_of(name) is not None and self._schema.shows_observations(name):
            columns[name + INSIDE] = self._inside(name)
        return columns

    def _inside(self, name: str) -> tf.Tensor:
        view = self._schema.views[name.removeprefix(NEXT)]
        # The next observation itself always exists.
        later = int(name.startswith(NEXT))
        shifts = [shift + later if shift else 0 for shift in shifts_of(view)]
        return join_steps(view, [self.in_episode(shift) for shift in shifts])

    def _shifted(self, view: ViewRequirement, shift: int, following: bool) -> Any:
        if following and shift == 0:
            return self.at(0).column(NEXT + view.data_col)
        if following:
            shift += 1
        return where_rows(self.in_episode(shift), self.at(shift).column(view.data_col))


class BatchReader:
    """Reads the columns that a policy needs from a timeline: a `Store`, or `ArrayRows`."""

    def __init__(self, stored: RowSource, schema: Schema, gamma: float) -> None:
        self._steps = functools.partial(_Steps, stored, schema)
        self._schema, self._gamma = schema, gamma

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
        columns = self._transitions(steps, {*names, *_OF_LAST_STEP})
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
        reward_filter: Callable[[Any], Any],
        relabel: Relabel | None = None,
    ) -> dict[str, Any]:
        """The selected sequences' columns. Raw rewards are filtered before they are summed."""
        names, length = self._schema.train_reads | {"num_grad_updates"}, selection.valid.shape[1]
        steps = self._sequences(selection, 0, length)
        postprocessed = frozenset(self._schema.postprocessed)
        names |= postprocessed & {"weights"}
        changes = (
            [self._relabelled(steps, shift, relabel) for shift in range(n_step)]
            if relabel
            else None
        )
        columns = self._transitions(steps, names, n_step, postprocessed, reward_filter, changes)
        columns["valid"] = tf.reshape(selection.valid, [-1])
        if "valid" in postprocessed:
            columns["valid"] &= tf.cast(steps.at(0).postprocessed("valid"), tf.bool)
        columns["seq_lens"] = tf.reduce_sum(tf.cast(selection.valid, tf.int32), 1)
        weights = tf.broadcast_to(selection.weights[:, None], selection.valid.shape)
        columns["weights"] *= tf.reshape(weights, [-1])
        return columns | self._memory(names, selection, length, n_step, burn_in)

    def sequences_at(
        self,
        names: set[str],
        times: tf.Tensor,
        selection: Selection,
        n_step: int,
        burn_in: int,
        reward_filter: Callable[[Any], Any],
    ) -> dict[str, Any]:
        """Like `minibatch`, for sequences whose `[sequences, length]` times may have jumps."""
        envs = tf.broadcast_to(selection.envs[:, None], times.shape)
        steps = self._steps(tf.reshape(times, [-1]), tf.reshape(envs, [-1]))
        columns = self._transitions(steps, names, n_step, reward_filter=reward_filter)
        columns["valid"] = tf.reshape(selection.valid, [-1])
        columns["seq_lens"] = tf.reduce_sum(tf.cast(selection.valid, tf.int32), 1)
        spans = times[:, -1] + 1 - selection.times
        return columns | self._memory(names, selection, spans, n_step, burn_in)

    def _memory(
        self, names: set[str], selection: Selection, spans: Any, n_step: int, burn_in: int
    ) -> dict[str, Any]:
        """What a recurrent model needs beside the sequences, which cover `spans` steps."""
        if "state_in" not in names:
            return {}
        columns = {"state_in": self._sequences(selection, -burn_in, 1).column("state_in")}
        if burn_in:
            columns["burn_in"] = self._context(names, selection, -burn_in, burn_in)
        if n_step > 1:
            after = selection._replace(times=selection.times + spans)
            columns["lookahead"] = self._context(names, after, 0, n_step - 1)
        return columns

    def column_at(self, name: str, times: tf.Tensor, envs: tf.Tensor) -> Any:
        """A raw column, or a view of one."""
        return self._steps(times, envs).column(name)

    def _relabelled(self, sampled: _Steps, shift: int, relabel: Relabel) -> dict[str, Any]:
        """The columns that the hooks set in the steps `shift` after the sampled ones."""
        schema, (sampled_times, envs) = self._schema, sampled.place
        steps = sampled.later(shift)
        raw = set(schema.relabel_specs())
        names = raw & (schema.relabel_reads | schema.train_reads | {"rewards", *_OF_LAST_STEP})
        columns: dict[str, Any] = {}
        for name in sorted(names):
            columns |= steps.with_inside(name)
        batch = SampleBatch(columns)
        relabel(batch, steps.place[0], sampled_times, envs)
        contents = contents_of(batch)
        return {name: contents.columns[name] for name in contents.edits}

    def _sequences(self, selection: Selection, offset: int, length: int) -> _Steps:
        times = selection.times[:, None] + list(range(offset, offset + length))
        envs = tf.broadcast_to(selection.envs[:, None], times.shape)
        return self._steps(tf.reshape(times, [-1]), tf.reshape(envs, [-1]))

    def _context(
        self, read: set[str], selection: Selection, offset: int, length: int
    ) -> dict[str, Any]:
        """What a recurrent model needs of the steps just outside the sequences."""
        steps = self._sequences(selection, offset, length)
        names = {"t", *(read & {*self._schema.acting_specs(), "actions"})}
        columns: dict[str, Any] = {}
        for name in sorted(names):
            columns |= _read(steps, name, name in self._schema.postprocessed)
        return dict(reshape_head(columns, 1, [selection.times.shape[0], length]))

    def _transitions(
        self,
        steps: _Steps,
        names: Iterable[str],
        n_step: int = 1,
        postprocessed: frozenset[str] = frozenset(),
        reward_filter: Callable[[Any], Any] = tf.identity,
        changes: list[dict[str, Any]] | None = None,
    ) -> dict[str, Any]:
        """`changes` has the columns that `relabel` set, for each step of the return."""
        changed = changes or [{} for _ in range(n_step)]

        def read(shift: int, name: str) -> Any:
            if name in postprocessed and name not in changed[shift]:
                return steps.at(shift).postprocessed(name)
            column = (
                changed[shift][name] if name in changed[shift] else steps.at(shift).column(name)
            )
            return reward_filter(column) if name == "rewards" else column

        def discount(shift: int) -> tf.Tensor:
            if "discounts" in postprocessed and "terminateds" not in changed[shift]:
                return steps.at(shift).postprocessed("discounts")
            return tf.where(
                tf.cast(read(shift, "terminateds"), tf.bool), 0.0, run_time_number(self._gamma)
            )

        rewards, discounts = read(0, "rewards"), discount(0)
        taken = tf.ones_like(rewards, tf.int32)
        for shift in range(1, n_step):
            goes_on = steps.in_episode(shift)
            if "terminateds" in changed[0]:
                goes_on &= (taken == shift) & ~tf.cast(changed[shift - 1]["terminateds"], tf.bool)
            rewards = tf.where(goes_on, rewards + discounts * read(shift, "rewards"), rewards)
            discounts = tf.where(goes_on, discounts * discount(shift), discounts)
            taken += tf.cast(goes_on, tf.int32)
        last = steps if n_step == 1 else steps.later(taken - 1)
        columns = {"rewards": rewards, "discounts": discounts, "n_steps": taken}
        if "weights" not in postprocessed:
            columns["weights"] = tf.ones_like(rewards)
        for name in sorted(set(names) - {*columns, *PER_SEQUENCE, "valid"}):
            if name in self._schema.relabelled:
                continue
            source = last if _is_of_last_step(name) else steps
            columns |= _read(source, name, name in postprocessed)
        for name in sorted(changed[0].keys() - {"rewards"}):
            columns[name] = changed[0][name]
            if _is_of_last_step(name):
                for shift in range(1, n_step):
                    columns[name] = where_rows(taken > shift, changed[shift][name], columns[name])
        return columns


def _is_of_last_step(name: str) -> bool:
    return name.startswith(NEXT) or name in _OF_LAST_STEP


def _read(steps: _Steps, name: str, is_postprocessed: bool) -> dict[str, Any]:
    if is_postprocessed:
        return {name: steps.at(0).postprocessed(name)}
    return steps.with_inside(name)
