"""Opens the session of a team, or of one shared policy, in a PettingZoo environment."""

import weakref
from typing import Any

import tensorflow as tf

from hookrl.core.agent.teammates import Teammate
from hookrl.core.base.env_ids.pettingzoo_ids import has_agents
from hookrl.core.base.errors import ConfigError
from hookrl.core.envs.multi_agent.agent_envs import AgentEnvs, open_agent_envs
from hookrl.core.envs.multi_agent.describing import describe_agents
from hookrl.core.envs.opening import (
    FirstCopy,
    check_num_envs,
    closed_on_failure,
    first_closed_on_failure,
    refuse_async,
)
from hookrl.core.loop.feeds.env_feed import EnvFeed
from hookrl.core.loop.team_wiring import Member, feed_for_agents, loop_on_agents
from hookrl.core.loop.wiring import program_for
from hookrl.core.runners.runner import NO_RUNNERS_FOR_AGENTS
from hookrl.core.runs.session import Session, slot_of
from hookrl.core.teams.roster import Roster, Seating


def open_team_session(roster: Roster, env: Any, first: FirstCopy) -> Session:
    """`first` is a copy of `env`. The last session goes on if it has the same lanes."""
    with first_closed_on_failure(first):
        if not has_agents(first.env):
            roster.only_policy(first.env)
        agents = describe_agents(first.env)
        seating = roster.seat(agents)
        members = _members(roster, seating)
        copies = max(member.agent.config.num_envs for member in members if member.learns)
        for member in members:
            _check_config(member, copies=None if first.factory else 1)
            if first.factory:
                _warn_of_more_copies(member, copies)
        envs = open_agent_envs(first, agents, copies)
    with closed_on_failure(envs):
        link_teammates(roster, seating)
        session = slot_of(roster).session
        if session is None or (session.seating, session.copies) != (seating, envs.num_envs):
            session = _begin(roster, members, seating, envs)
    assert isinstance(session.feed, EnvFeed)
    session.feed.attach(envs)
    session.env = env if envs.owned else None
    return session


def _members(roster: Roster, seating: Seating) -> list[Member]:
    if not seating.keys() & set(roster.trained):
        raise ConfigError("No agent has a policy that is among policies_to_train.")
    internals = roster.internals
    for name in roster.trained:
        if name not in seating:
            internals[name].agent.warn_once(
                f"No agent is mapped to {name!r}, so it is not trained."
            )
    return [
        Member(name, internals[name].agent, ids, name in roster.trained)
        for name, ids in seating.items()
    ]


def _check_config(member: Member, copies: int | None) -> None:
    """`copies` is their number, if that is not for the config to say."""
    config = member.agent.config
    if not member.learns:
        return
    if config.num_env_runners:
        raise ConfigError(NO_RUNNERS_FOR_AGENTS, "num_env_runners")
    refuse_async(config)
    if config.num_devices > 1 and member.agent.schema.other_reads.train is not None:
        raise ConfigError("With a hook that reads train_batch.other_agents, num_devices must be 1.")
    if copies is not None:
        check_num_envs(config, copies)


def _warn_of_more_copies(member: Member, copies: int) -> None:
    own = member.agent.config.num_envs
    if member.learns and own < copies:
        member.agent.warn_once(
            f"The policy {member.name!r} has num_envs={own}, and its team runs {copies} copies, so "
            f"it makes fewer updates for each step than it would alone. Give it num_envs={copies} "
            "and, if it has a replay buffer, raise its updates_per_iteration in proportion."
        )


def link_teammates(roster: Roster, seating: Seating | None) -> None:
    """Let each policy's hooks find the others. A policy may have been in another team since."""
    internals = roster.internals
    by_agent: dict[Any, Teammate] = {}
    for name, ids in (seating or {}).items():
        teammate = Teammate(weakref.ref(roster.policies[name]), internals[name].agent.scopes)
        by_agent |= dict.fromkeys(ids, teammate)
    for each in internals.values():
        each.agent.teammates.by_agent = by_agent


def _begin(roster: Roster, members: list[Member], seating: Seating, envs: AgentEnvs) -> Session:
    slot = slot_of(roster)
    so_far = slot.session.timestep if slot.session else 0
    timestep = tf.Variable(so_far, trainable=False, dtype=tf.int64)
    loop = loop_on_agents(members, envs.agents.ids, envs.num_envs, timestep)
    feed = feed_for_agents(members, loop)
    program = program_for([member.agent for member in members], loop, feed)
    activities = [roster.internals[name].activity for name in seating]
    return slot.begin(Session(loop, feed, program, activities, seating=seating))
