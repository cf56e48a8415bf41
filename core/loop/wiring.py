"""Wires the parts of some policies into one loop, with its feed and its program.

`members` has the parts of each policy that has agents, by its name, in the order of the seating.
"""

import copy
import functools
import math
import urllib.parse
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from hookrl.core.base.errors import ConfigError, HookError
from hookrl.core.batch.packing import Packing
from hookrl.core.batch.schema import CLOCK, Schema
from hookrl.core.config.engine_keys import AlgorithmConfig
from hookrl.core.envs.lanes import HostLanes, Lanes, Seating
from hookrl.core.envs.step_arrays import LaneSpec
from hookrl.core.envs.tensor_env import TensorEnv, TensorLanes
from hookrl.core.loop.collector import Collector
from hookrl.core.loop.experience import Experience
from hookrl.core.loop.feeds import EnvFeed, Feed
from hookrl.core.loop.group import FrozenGroup, Group, TargetUpdates
from hookrl.core.loop.loop import Loop
from hookrl.core.loop.other_agents import Lender, OtherAgents, columns_wanted
from hookrl.core.loop.program import Program, Workload
from hookrl.core.loop.schedule import Clock, Sink
from hookrl.core.models.catalog import CatalogModel
from hookrl.core.parts.parts import Parts
from hookrl.core.parts.scopes import Scope
from hookrl.core.replay.sources import Source, batch_size_key
from hookrl.core.replay.store import Loan, Store

Members = Mapping[str, Parts]
_LEAST_CAPACITY, _MOST_BYTES = 100_000, 2 * 10**9
# However large an agent's steps are, this many are kept for each of a teammate that reads them.
_LEAST_STEPS_FOR_ONE = 8


def clock_for(members: Members, seating: Seating, timestep: int = 0) -> Clock:
    """The first policy counts the steps, unless its lanes may wait."""
    faults = [parts.faults for parts in members.values()]
    if seating.may_wait:
        return Clock(tf.Variable(timestep, trainable=False, dtype=tf.int64), faults, seating.copies)
    return Clock(next(iter(members.values())).counters.timestep, faults)


def readers_among(members: Members, trained: Collection[str], seating: Seating) -> Members:
    """The policies that learn with hooks which read other agents, if there are any such."""
    learners = [name for name in members if name in trained and seating.may_wait]
    return {name: members[name] for name in learners if members[name].schema.other_reads}


def lent_columns(lender: Parts, readers: Members) -> frozenset[str]:
    columns = set[str]()
    for reads in (reader.schema.other_reads for reader in readers.values()):
        for names in (reads.fragment, reads.train):
            columns |= {CLOCK, *columns_wanted(reads, names, lender.schema)}
    return frozenset(columns)


def stored_schema(parts: Parts, learns: bool) -> Schema:
    """Of a policy that never learns, only what it lends is read."""
    schema = copy.copy(parts.schema)
    if not learns:
        schema.fragment_reads = schema.relabel_reads = schema.train_reads = set()
    return schema


def loop_for(
    members: Members,
    trained: Collection[str],
    seating: Seating,
    clock: Clock,
    rows: int = 0,
    may_wait: bool = False,
) -> Loop:
    """With `rows`, each lane has room for that many steps of a dataset, and takes none itself.

    With `may_wait`, lanes may sit steps out whatever the seating.
    """
    may_lose = not rows and any(parts.config.max_env_restarts for parts in members.values())
    sources = {n: _sources(x, seating.lanes(n), rows) for n, x in members.items() if n in trained}
    readers, steps, spare = readers_among(members, trained, seating), [0], False
    for name, reader in readers.items():
        reads, (shared, own) = reader.schema.other_reads, sources[name]
        steps += [rows or _LEAST_STEPS_FOR_ONE * reader.config.rollout_fragment_length]
        spare |= reads.fragment is not None and not (rows or seating.turn_based)
        if reads.train is not None:
            steps += [each.capacity + each.burn_in for each in (shared, *own.values())]
    groups: dict[str, Any] = {}
    for name, parts in members.items():
        loan = Loan(lent_columns(parts, readers), max(steps), spare)
        if name in sources:
            length = 0 if rows else parts.config.rollout_fragment_length
            groups[name] = _group(
                parts, sources[name], length, loan, may_wait or seating.may_wait, may_lose
            )
        else:
            groups[name] = _frozen_group(parts, seating.lanes(name), loan, may_lose)
    for name, parts in readers.items():
        if parts.config.num_devices > 1 and parts.schema.other_reads.train is not None:
            raise ConfigError(
                "With a hook that reads train_batch.other_agents, num_devices must be 1."
            )
        lenders = [_lender(seating, name, x, groups[x].store, members[x]) for x in members]
        lenders = [lender for lender in lenders if lender.ids]
        groups[name].experience.others = OtherAgents(
            parts, groups[name].store, lenders, seating, rows > 0
        )
    return Loop(clock, list(groups.values()))


def _lender(seating: Seating, reader: str, name: str, store: Store, parts: Parts) -> Lender:
    """Of the policy `name`, every agent that is not the reader's only one."""
    own, theirs = seating.ids[reader], seating.ids[name]
    ids, copies = [agent for agent in theirs if (agent,) != own], range(seating.copies)
    lanes = [[i * len(theirs) + theirs.index(x) for i in copies for _ in own] for x in ids]
    is_own = [[each == agent for each in own] * len(copies) for agent in ids]
    return Lender(ids, store, parts.clipper, lanes, is_own)


class _Sources(NamedTuple):
    """The source of a policy, and those of its objectives that have their own."""

    shared: Source
    own: dict[str, Source]


def _sources(parts: Parts, lanes: int, rows: int) -> _Sources:
    config = _on_dataset(parts.config, rows * lanes) if rows else parts.config
    if config.get("replay_buffer_config", {}).get("capacity", 0) is None:
        config = config.replace({"replay_buffer_config.capacity": _whole_run(parts)})
    hooks, length = parts.hooks, parts.networks.sequence_length
    source = hooks.call("make_source", config=config, num_envs=lanes, sequence_length=length)
    source = _checked(source, hooks.blame("make_source"))
    parts.learner.check_divides(source.batch_size, source.sequence_length, batch_size_key(source))
    if rows:  # A dataset's steps count updates, whatever a hook makes of the config.
        source.updates = 1
    own = {
        each.name: _checked(
            each.make_source(config, source.num_envs, length), f"The source of {each.name!r}"
        )
        for each in parts.learner.objectives
        if each.make_source
    }
    return _Sources(source, own)


def _on_dataset(config: AlgorithmConfig, steps: int) -> AlgorithmConfig:
    return config.replace(
        {"replay_buffer_config.capacity": steps},
        n_step=config.dataset_n_step or config.n_step,
        updates_per_iteration=1,
        num_steps_sampled_before_learning_starts=0,
    )


def _whole_run(parts: Parts) -> int:
    """A capacity that doesn't depend on the machine, so that a run can be resumed on any."""
    step = Packing({**parts.schema.stored_specs(), **parts.schema.postprocessed}).row_bytes
    return max(_LEAST_CAPACITY, min(int(parts.counters.planned), _MOST_BYTES // step))


def _checked(source: Any, who: str) -> Source:
    if not isinstance(source, Source):
        raise HookError(f"{who} must give a hookrl.Source, not {source!r}.")
    return source


def _group(
    parts: Parts, sources: _Sources, length: int, loan: Loan, may_wait: bool, may_lose: bool
) -> Group:
    learner, counters, config = parts.learner, parts.counters, parts.config
    rewards = parts.clipper, parts.networks.units.returns, config.gamma
    experience = Experience(sources.shared, *rewards, length, sources.own, loan, may_wait)
    every = max(each.every for each in learner.objectives if each.is_algorithms)
    targets = TargetUpdates(parts.networks.targets, counters, config, every)
    stats = parts.findings.stats
    return Group(
        experience, learner, targets, counters, parts.streams, parts.faults, stats, may_lose
    )


def _frozen_group(parts: Parts, lanes: int, loan: Loan, may_lose: bool) -> FrozenGroup:
    schema, key = stored_schema(parts, learns=False), "The replay capacity of a teammate"
    store = Store(schema, lanes, 0, 0, key, False, loan) if loan.columns else None
    return FrozenGroup(lanes, parts.counters, store, may_lose)


def lane_spec_for(parts: Parts, ids: tuple[Any, ...], copies: int) -> LaneSpec:
    is_raw = parts.config.observation_filter == "NoFilter" or parts.networks.units.edition.is_old
    scales_bytes = isinstance(parts.networks.model, CatalogModel) and is_raw
    return LaneSpec(parts.codecs, parts.schema, scales_bytes, ids, copies)


def env_feed_for(
    members: Members, seating: Seating, sink: Sink, stored: Sequence[Collection[str]], envs: Any
) -> EnvFeed:
    """Unless `envs` is a `TensorEnv`, it needs `attach`. The first policy's seed is theirs."""
    collectors, streams = {}, next(iter(members.values())).streams
    for (name, parts), columns in zip(members.items(), stored, strict=True):
        spec, label = lane_spec_for(parts, seating.ids[name], seating.copies), quoted(name)
        lanes: Lanes
        if isinstance(envs, TensorEnv):
            seed = functools.partial(streams.seed, "environment", parts.counters.timestep)
            lanes = TensorLanes(spec, envs, seed)
        else:
            lanes = HostLanes(spec, parts.faults)
        # Teammates with the same seed must not explore in step.
        scope = _exploring(f"act/{label}" if len(members) > 1 else "act", parts.counters.timestep)
        prefix = f"{label}/" if seating.are_named else ""
        collectors[prefix] = Collector(parts, lanes, columns, scope, sink.clock)
    return EnvFeed(sink, collectors, streams)


def quoted(name: str) -> str:
    """A policy's name as a part of an array's."""
    return urllib.parse.quote(name, safe="")


def _exploring(stream: str, counter: tf.Variable) -> Callable[[], Scope]:
    def scope() -> Scope:
        timestep = counter.read_value()
        return Scope(stream, timestep, timestep, explore=True)

    return scope


def program_for(members: Members, sink: Sink, feed: Feed) -> Program:
    modes = {parts.config.execution for parts in members.values()} - {"auto"} or {"auto"}
    if len(modes) > 1:
        raise ConfigError(
            f"A team trains in one program, and its policies ask for execution "
            f"{' and '.join(sorted(modes))}. Give them the same, or auto.",
            "execution",
        )
    convolutions = max(parts.findings.convolutions for parts in members.values())
    devices = max(parts.config.num_devices for parts in members.values())
    size = max(map(_size_of_update, sink.learners), default=0) if isinstance(sink, Loop) else 0
    return Program(sink, feed, Workload(modes.pop(), convolutions, devices, size))


def _size_of_update(group: Group) -> int:
    weights = [x for objective in group.learner.objectives for x in objective.variables]
    rows = max(group.experience.source.batch_size, group.num_lanes)
    return rows * sum(math.prod(each.shape) for each in weights)
