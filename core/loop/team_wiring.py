"""Wires the parts of several policies into one loop, in which each agent of each copy is a lane."""

import urllib.parse
from collections.abc import Mapping, Sequence
from copy import copy as shallow_copy
from typing import Any, NamedTuple

import tensorflow as tf

from hookrl.core.agent.parts import Agent
from hookrl.core.batch.schema import CLOCK
from hookrl.core.envs.host_lanes import HostLanes, HostLink
from hookrl.core.loop.clock import Clock
from hookrl.core.loop.experience import Loan
from hookrl.core.loop.feeds.agent_collector import AgentCollector
from hookrl.core.loop.feeds.env_feed import EnvFeed
from hookrl.core.loop.group import FrozenGroup, Group
from hookrl.core.loop.loop import Loop
from hookrl.core.loop.other_agents import OtherAgent, OtherAgents, columns_wanted
from hookrl.core.loop.wiring import Sources, group_for, lane_spec_for, sources_for
from hookrl.core.replay.store import Store

# An agent may act this many times for each step of a teammate that reads it in its fragments.
_MOST_STEPS_FOR_ONE = 8


class Member(NamedTuple):
    """A policy's parts under its name, with the ids of the agents that it acts for."""

    name: str
    agent: Agent
    ids: tuple[Any, ...]
    learns: bool


def loop_on_agents(
    members: Sequence[Member], order: Sequence[Any], copies: int, timestep: tf.Variable
) -> Loop:
    """`order` has the ids of all agents, and `timestep` counts the environment's steps."""
    sources = {
        each.name: sources_for(each.agent, each.agent.config, copies * len(each.ids))
        for each in members
        if each.learns
    }
    readers = [each for each in members if each.learns and each.agent.schema.other_reads]
    groups = [
        _group(each, sources.get(each.name), copies, _loan(each, readers, sources))
        for each in members
    ]
    for member, group in zip(members, groups, strict=True):
        if isinstance(group, Group) and member.agent.schema.other_reads:
            others = {each.id: each for each in _others(member, members, groups, copies)}
            group.experience.others = OtherAgents(
                group.store,
                [others[each] for each in order if each in others],
                member.agent.schema.other_reads,
                member.agent.config.gamma,
            )
    return Loop(Clock(timestep, [each.agent.faults for each in members], copies), groups)


def _loan(lender: Member, readers: Sequence[Member], sources: Mapping[str, Sources]) -> Loan:
    columns, steps = set[str](), 0
    for reader in readers:
        reads, (shared, own) = reader.agent.schema.other_reads, sources[reader.name]
        for names in (reads.fragment, reads.train):
            columns |= {CLOCK, *columns_wanted(reads, names, lender.agent.schema)}
        steps = max(steps, _MOST_STEPS_FOR_ONE * reader.agent.config.rollout_fragment_length)
        if reads.train is not None:
            steps = max(steps, *(each.capacity + each.burn_in for each in (shared, *own.values())))
    return Loan(frozenset(columns), steps)


def _group(member: Member, sources: Sources | None, copies: int, loan: Loan) -> Group | FrozenGroup:
    agent, lanes = member.agent, copies * len(member.ids)
    if sources is not None:
        return group_for(agent, sources, agent.config.rollout_fragment_length, loan)
    store = None
    if loan.columns:
        key = "The replay capacity of a teammate"
        schema = shallow_copy(agent.schema)  # It never learns, so only what is lent is read.
        schema.fragment_reads = schema.relabel_reads = schema.train_reads = set()
        store = Store(schema, lanes, loan.steps, 0, key, replayed=False, lent=loan.columns)
    return FrozenGroup(lanes, agent.counters, store)


def _others(
    reader: Member, members: Sequence[Member], groups: Sequence[Group | FrozenGroup], copies: int
) -> list[OtherAgent]:
    """Every agent that is not the reader's only one."""
    others = []
    for member, group in zip(members, groups, strict=True):
        assert group.store is not None
        for place, other in enumerate(member.ids):
            lanes = [copy * len(member.ids) + place for copy in range(copies) for _ in reader.ids]
            is_own = [each == other for each in reader.ids] * copies
            if not all(is_own):
                others.append(OtherAgent(other, group.store, member.agent.clipper, lanes, is_own))
    return others


def feed_for_agents(members: Sequence[Member], loop: Loop) -> EnvFeed:
    """It needs `attach` before it can run. The first policy's seed is the environment's."""
    collectors = {}
    for member, group in zip(members, loop.groups, strict=True):
        agent, label = member.agent, urllib.parse.quote(member.name, safe="")
        lanes = HostLanes(lane_spec_for(agent, member.ids), group.num_lanes, agent.faults)
        stored = group.store.specs if group.store else ()
        # Teammates with the same seed must not explore in step.
        stream = f"act/{label}" if len(members) > 1 else "act"
        collectors[f"{label}/"] = AgentCollector(
            agent.actor, lanes, agent.counters, agent.faults, stored, stream, loop.clock
        )
    link, clock = HostLink([each.lanes for each in collectors.values()]), loop.clock
    return EnvFeed(loop, collectors, link, clock.timestep, members[0].agent.streams, clock.faults)
