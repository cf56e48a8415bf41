"""Reads what other agents did at the steps that a policy learns from."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from hookrl.core.batch.clipping import RewardClipper
from hookrl.core.batch.other_batches import OtherBatches, given_batches
from hookrl.core.batch.sample_batch import NEXT, as_sequences, contents_of
from hookrl.core.batch.schema import OtherReads, Schema
from hookrl.core.ops.nests import where_rows
from hookrl.core.replay.alignment import clock_at, find_steps, latest_clock, stretch_from
from hookrl.core.replay.batch_reader import BatchReader
from hookrl.core.replay.sources import Selection, Source
from hookrl.core.replay.store import Store


def columns_wanted(reads: OtherReads, names: set[str] | None, theirs: Schema) -> set[str]:
    """Of another agent's columns: those that hooks read, and those that its policy would."""
    wanted = set(names or ())
    if reads.runs_teammates:
        wanted |= {"t", "terminateds", *theirs.acting_reads}
        if any(name.startswith(NEXT) for name in wanted):
            wanted |= {NEXT + name for name in theirs.acting_reads}
    return wanted & theirs.learning_specs().keys()


@dataclasses.dataclass(frozen=True)
class OtherAgent:
    """Where an agent's steps are, as seen from one policy's lanes.

    Attributes:
        lanes: for each of those lanes, the agent's lane in the same copy.
        is_own: for each of them, whether it is the agent's own.
    """

    id: Any
    store: Store
    clipper: RewardClipper
    lanes: list[int]
    is_own: list[bool]


class _Beside(NamedTuple):
    """Another agent's steps beside some of a policy's.

    It `joins` as their returns end; or it `may_join`, as the step that would show it is to come.
    """

    times: tf.Tensor
    has_acted: tf.Tensor
    is_forgotten: tf.Tensor
    joins: tf.Tensor
    may_join: tf.Tensor


class OtherAgents:
    """Each agent's rows are read and clipped as its own policy would have them.

    All agents' returns span the same steps, as they stop where one joins or leaves.
    """

    def __init__(
        self, store: Store, others: Sequence[OtherAgent], reads: OtherReads, gamma: float
    ) -> None:
        self._store, self._others, self._reads, self._gamma = store, others, reads, gamma

    def _reader(self, other: OtherAgent, names: set[str] | None) -> tuple[BatchReader, set[str]]:
        schema = other.clipper.schema
        reader = BatchReader(other.store, schema, self._gamma, in_team=True)
        return reader, columns_wanted(self._reads, names, schema)

    def _find(self, other: OtherAgent, times: tf.Tensor, lanes: tf.Tensor, n_step: int) -> _Beside:
        """For a matrix of the policy's own times, and lanes that broadcast to it."""
        place = tf.reshape(times, [-1]), tf.reshape(tf.broadcast_to(lanes, times.shape), [-1])
        clock, theirs = clock_at(self._store, *place), _their_lanes(other, place[1])
        found = find_steps(other.store, theirs, clock)
        stretch = stretch_from(self._store, *place, n_step)
        end = clock + tf.cast(stretch.steps, tf.int64)
        joins = stretch.is_recast & (clock_at(other.store, found.times, theirs) == end)
        stores = {id(each.store): each.store for each in self._others}
        latest = tf.reduce_max([latest_clock(each) for each in (self._store, *stores.values())])
        may_join = stretch.is_recast & ~found.has_acted & (latest < end)
        has_acted = found.has_acted & ~tf.gather(other.is_own, place[1])
        parts = found.times, has_acted, found.is_forgotten, joins, may_join
        return _Beside(*(tf.reshape(part, times.shape) for part in parts))

    def fragments(self, times: tf.Tensor, valid: tf.Tensor) -> OtherBatches | None:
        """For the `[time, env]` times of a fragment."""
        if self._reads.fragment is None:
            return None
        lanes, batches = tf.range(self._store.num_envs, dtype=tf.int64), {}
        for other in self._others:
            found = self._find(other, times, lanes, 1)
            reader, names = self._reader(other, self._reads.fragment)
            theirs = _their_lanes(other, lanes)
            fragment = reader.fragment_at(names, found.times, theirs, valid & found.has_acted)
            columns = contents_of(fragment).columns
            _show_joining(columns, found.joins | found.may_join)
            columns["truncateds"] |= found.may_join
            batches[other.id] = other.clipper(fragment)
        return given_batches(batches)

    def minibatches(self, selection: Selection, source: Source) -> tuple[list[Any], tf.Tensor]:
        """Each agent's raw columns, and the rows for which all still have their steps."""
        times = selection.times[:, None] + list(range(selection.valid.shape[1]))
        batches, is_whole = [], tf.ones_like(selection.valid)
        for other in self._others if self._reads.train is not None else ():
            found = self._find(other, times, selection.envs[:, None], source.n_step)
            reader, names = self._reader(other, self._reads.train)
            lanes, valid = _their_lanes(other, selection.envs), selection.valid & found.has_acted
            theirs = Selection(found.times[:, 0], lanes, selection.weights, valid)
            lengths = source.n_step, source.burn_in
            batches.append(
                reader.sequences_at(names, found.times, theirs, *lengths, other.clipper.rewards)
            )
            _show_joining(batches[-1], tf.reshape(found.joins, [-1]))
            is_whole &= ~(found.is_forgotten | found.may_join)
        return batches, tf.reshape(is_whole, [-1])

    def as_batches(self, columns: list[Any], length: int) -> OtherBatches:
        """What `minibatches` gave, as the hooks get it."""
        batches = {
            other.id: as_sequences(own, length)
            for other, own in zip(self._others, columns, strict=True)
        }
        return given_batches(batches)


def _show_joining(columns: dict[str, Any], joins: tf.Tensor) -> None:
    """Those rows hold the agent's first step. They become one of no length, which leads there."""
    for name in [name for name in columns if NEXT + name in columns]:
        columns[NEXT + name] = where_rows(joins, columns[name], columns[NEXT + name])
    for name in sorted(columns.keys() & {"n_steps", "rewards", "terminateds", "truncateds"}):
        columns[name] = where_rows(~joins, columns[name])


def _their_lanes(other: OtherAgent, lanes: tf.Tensor) -> tf.Tensor:
    return tf.gather(tf.constant(other.lanes, tf.int64), lanes)
