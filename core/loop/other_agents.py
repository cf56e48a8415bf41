"""Reads what other agents did at the steps that a policy learns from."""

from typing import Any, NamedTuple

import tensorflow as tf
import tree

from hookrl.core.batch.derived import RewardClipper
from hookrl.core.batch.sample_batch import (
    NEXT,
    PER_SEQUENCE,
    OtherBatches,
    as_fragment,
    as_sequences,
    contents_of,
    given_batches,
)
from hookrl.core.batch.schema import OtherReads, Schema
from hookrl.core.envs.lanes import Seating
from hookrl.core.ops.nests import reshape_head, swap_head, where_rows
from hookrl.core.parts.parts import Parts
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


class Lender(NamedTuple):
    """Where the steps of one policy's agents are, as seen from the lanes of a reader.

    Attributes:
        lanes: for each of those agents and each lane of the reader, its lane in the same copy.
        is_own: likewise, whether that is the reader's lane itself.
    """

    ids: list[Any]
    store: Store
    clipper: RewardClipper
    lanes: list[list[int]]
    is_own: list[list[bool]]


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

    All agents' returns span the same steps, as they stop where one joins or leaves. The agents of
    one policy are read together, so that the graph hardly grows with their number.
    """

    def __init__(
        self,
        parts: Parts,
        store: Store,
        lenders: list[Lender],
        seating: Seating,
        from_dataset: bool,
    ) -> None:
        self._reads, self._gamma = parts.schema.other_reads, parts.config.gamma
        self._faults, self._store, self._lenders = parts.faults, store, lenders
        self._ids = [x for x in seating.order if any(x in each.ids for each in lenders)]
        self._turn_based, self._from_dataset = seating.turn_based, from_dataset

    def _reader(self, lender: Lender, names: set[str] | None) -> tuple[BatchReader, set[str]]:
        schema = lender.clipper.schema
        reader = BatchReader(
            lender.store, schema, self._gamma, in_team=True, from_dataset=self._from_dataset
        )
        return reader, columns_wanted(self._reads, names, schema)

    def _find(self, lender: Lender, times: tf.Tensor, lanes: tf.Tensor, n_step: int) -> _Beside:
        """For a matrix of the policy's own times, and lanes that broadcast to it.

        The results have an axis of the lender's agents in front.
        """
        place = tf.reshape(times, [-1]), tf.reshape(tf.broadcast_to(lanes, times.shape), [-1])
        stretch = stretch_from(self._store, *place, n_step)
        own = clock_at(self._store, *place), tf.cast(stretch.steps, tf.int64), stretch.is_recast
        clock, steps, is_recast = (tf.tile(x, [len(lender.ids)]) for x in own)
        theirs, end = _of_lanes(lender.lanes, place[1], tf.int64), clock + steps
        found = find_steps(lender.store, theirs, clock)
        joins = is_recast & (clock_at(lender.store, found.times, theirs) == end)
        stores = dict.fromkeys([self._store, *(each.store for each in self._lenders)])
        latest = tf.reduce_max(list(map(latest_clock, stores)))
        may_join = is_recast & ~found.has_acted & (latest < end)
        has_acted = found.has_acted & ~_of_lanes(lender.is_own, place[1], tf.bool)
        parts = found.times, has_acted, found.is_forgotten, joins, may_join
        return _Beside(*(tf.reshape(part, [-1, *times.shape]) for part in parts))

    def fragments(self, times: tf.Tensor, valid: tf.Tensor) -> OtherBatches | None:
        """For the `[time, env]` times of a fragment."""
        if self._reads.fragment is None:
            return None
        lanes, batches = tf.range(self._store.num_envs, dtype=tf.int64), dict[Any, Any]()
        for lender in self._lenders:
            found = self._find(lender, times, lanes, 1)
            if not self._turn_based:  # Else no two agents ever act at one step.
                self._faults.check(~(found.is_forgotten & valid), _forgotten(lender))
            acted, joins = valid & found.has_acted, found.joins | found.may_join
            sides = [swap_head(x) for x in (found.times, acted, joins, found.may_join)]
            at, acted, joins, may_join = (tf.reshape(x, [times.shape[0], -1]) for x in sides)
            reader, names = self._reader(lender, self._reads.fragment)
            fragment = reader.fragment_at(
                names, at, _of_lanes(lender.lanes, lanes, tf.int64), acted
            )
            columns = contents_of(fragment).columns
            _show_joining(columns, joins)
            columns["truncateds"] |= may_join
            batches |= _by_agent(lender, contents_of(lender.clipper(fragment)).columns, 1)
        return given_batches(self._ids, (as_fragment(batches[agent]) for agent in self._ids))

    def minibatches(
        self, selection: Selection, source: Source, reach: int
    ) -> tuple[list[Any], tf.Tensor]:
        """Each lender's raw columns, and the rows for which all agents still have their steps."""
        length = selection.valid.shape[1]
        times = selection.times[:, None] + list(range(length))
        batches, is_whole = [], tf.ones_like(selection.valid)
        for lender in self._lenders if self._reads.train is not None else ():
            found = self._find(lender, times, selection.envs[:, None], source.n_step)
            at, valid = reshape_head((found.times, selection.valid & found.has_acted), 2, [-1])
            lanes = _of_lanes(lender.lanes, selection.envs, tf.int64)
            theirs = Selection(at[:, 0], lanes, tf.ones_like(lanes, tf.float32), valid)
            reader, names = self._reader(lender, self._reads.train)
            lengths = source.n_step, source.burn_in
            rewards = lender.clipper.rewards
            batches.append(reader.sequences_at(names, at, theirs, *lengths, rewards, reach))
            _show_joining(batches[-1], tf.reshape(found.joins, [-1]))
            is_whole &= ~tf.reduce_any(found.is_forgotten | found.may_join, 0)
        return batches, tf.reshape(is_whole, [-1])

    def joined(self, parts: list[Any]) -> list[Any]:
        """What `minibatches` gave for several selections, as for all of them in turn."""
        joined = []
        for lender, *own in zip(self._lenders, *parts, strict=False):

            def join(*leaves: tf.Tensor, agents: int = len(lender.ids)) -> tf.Tensor:
                by_agent = tf.concat([reshape_head(x, 1, [agents, -1]) for x in leaves], 1)
                return reshape_head(by_agent, 2, [-1])

            joined.append(tree.map_structure(join, *own))
        return joined

    def as_batches(self, columns: list[Any], length: int) -> OtherBatches:
        """What `minibatches` gave, as the hooks get it."""
        rows: dict[Any, Any] = {}
        for lender, own in zip(self._lenders, columns, strict=True):
            rows |= _by_agent(lender, own, 0)
        return given_batches(self._ids, (as_sequences(rows[x], length) for x in self._ids))


def _forgotten(lender: Lender) -> str:
    return (
        f"A hook reads the steps of {lender.ids[0]!r}, which has taken more of them during one "
        f"fragment of a teammate than the {lender.store.capacity:,} that are kept. Lower that "
        "teammate's rollout_fragment_length."
    )


def _by_agent(lender: Lender, columns: dict[str, Any], axis: int) -> dict[Any, Any]:
    """Each agent's columns, which lie one after another along an axis."""
    parts = [
        tf.split(x, len(lender.ids), 0 if path[0] in PER_SEQUENCE else axis)
        for path, x in tree.flatten_with_path(columns)
    ]
    return {x: tree.unflatten_as(columns, own) for x, *own in zip(lender.ids, *parts, strict=True)}


def _show_joining(columns: dict[str, Any], joins: tf.Tensor) -> None:
    """Those rows hold the agent's first step. They become one of no length, which leads there."""
    for name in [name for name in columns if NEXT + name in columns]:
        columns[NEXT + name] = where_rows(joins, columns[name], columns[NEXT + name])
    for name in sorted(columns.keys() & {"n_steps", "rewards", "terminateds", "truncateds"}):
        columns[name] = where_rows(~joins, columns[name])


def _of_lanes(table: list[Any], lanes: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """A table's entries at some of the reader's lanes, agent after agent."""
    return tf.reshape(tf.gather(tf.constant(table, dtype), lanes, axis=1), [-1])
