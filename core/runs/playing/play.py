"""Plays whole episodes in some environments, and leaves the policy as it was."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from hookrl.core.base.env_ids.pettingzoo_ids import has_agents
from hookrl.core.base.errors import HookRLError
from hookrl.core.config.coerce import whole_number
from hookrl.core.envs.host_envs import HostEnvs
from hookrl.core.envs.multi_agent.agent_envs import AgentEnvs, open_agent_envs
from hookrl.core.envs.multi_agent.describing import describe_agents
from hookrl.core.envs.opening import (
    FirstCopy,
    first_closed_on_failure,
    first_copy,
    open_envs,
)
from hookrl.core.envs.wrappers import has_time_limit, lent_statistics, refuse_statistics_elsewhere
from hookrl.core.loop.wiring import lane_spec_for
from hookrl.core.ops.values import preserved
from hookrl.core.policy.policy import internals_of
from hookrl.core.runs.playing.agent_episodes import AgentEpisodes, Opponent
from hookrl.core.runs.playing.episodes import Episodes, LoneEpisodes, Played, Terms
from hookrl.core.runs.playing.lane_actor import LaneActor
from hookrl.core.runs.session import slot_of
from hookrl.core.teams.roster import Roster

_MAX_COPIES = 16
# Without a time limit, a greedy policy can walk in circles for ever.
MAX_EPISODE_STEPS = 1_000_000


def play(
    roster: Roster,
    env: Any,
    episodes: int,
    explore: bool = False,
    seed: int | None = None,
    limit: int | None = None,
    *,
    patience: int = MAX_EPISODE_STEPS,
    should_stop: Callable[[], bool] = lambda: False,
    keeps_steps: bool = False,
    against: Opponent | None = None,
) -> list[Played]:
    """The episodes of `evaluate`; none if it is stopped.

    With no `limit` and none of the environment's, an episode is given up after `patience` steps.
    """
    terms = Terms(
        whole_number(episodes, "episodes", 1),
        explore,
        whole_number(roster.first.config.seed if seed is None else seed, "seed", 0),
        patience if limit is None else whole_number(limit, "max_episode_steps", 1),
        may_cut=limit is not None,
    )
    with contextlib.ExitStack() as stack:
        for each in (roster, against) if isinstance(against, Roster) else (roster,):
            for internals in each.internals.values():
                stack.enter_context(preserved(internals.idle().agent.state.variables()))
        first = first_copy(env, roster.first.observation_space)
        with first_closed_on_failure(first):
            _check_kind(roster, first, keeps_steps, against)
        envs = _open(roster, first, min(terms.episodes, _MAX_COPIES))
        if session := slot_of(roster).session:
            session.lend(envs)
        stack.enter_context(contextlib.closing(envs))
        if limit is None and has_time_limit(envs.example):
            terms = terms._replace(limit=math.inf)
        if envs.owned:
            refuse_statistics_elsewhere(envs.example)
        kept = internals_of(roster.first).agent.codecs.statistics
        stack.enter_context(lent_statistics(kept, envs.local, roster.first.num_grad_updates > 0))
        played = []
        for part in _parts(roster, envs, terms, keeps_steps, against):
            while part.waiting().any():
                if should_stop():
                    return []
                part.step()
            played += part.in_order()
    return played


def _check_kind(roster: Roster, first: FirstCopy, keeps_steps: bool, against: Any) -> None:
    if has_agents(first.env):
        if keeps_steps:
            raise HookRLError(
                "A dataset holds one agent's steps, so collect takes no PettingZoo environment."
            )
    elif against is not None:
        raise HookRLError(f"An opponent needs a PettingZoo environment, and {first.env} is none.")
    else:
        roster.only_policy(first.env)


def _open(roster: Roster, first: FirstCopy, copies: int) -> HostEnvs:
    if not has_agents(first.env):
        return open_envs(first, internals_of(roster.first).agent.codecs, copies)
    with first_closed_on_failure(first):
        return open_agent_envs(first, describe_agents(first.env), copies)


def _parts(
    roster: Roster, envs: HostEnvs, terms: Terms, keeps_steps: bool, against: Opponent | None
) -> Iterator[Episodes]:
    """Against an opponent, each seat has its share of the episodes, one seat after another."""
    if not isinstance(envs, AgentEnvs):
        internals = internals_of(roster.first)
        lane_actor = LaneActor(internals.acting, lane_spec_for(internals.agent), envs.num_envs)
        envs.bind(internals.agent.codecs.actions, lane_actor.arrays)
        yield LoneEpisodes(lane_actor, envs, terms, keeps_steps)
    elif against is None:
        yield AgentEpisodes(roster, envs, terms)
    elif len(envs.agents) < 2:
        raise HookRLError("An opponent needs an environment with at least two agents.")
    else:
        for place, seat in enumerate(envs.agents):
            if share := len(range(place, terms.episodes, len(envs.agents))):
                own = terms._replace(episodes=share, seed=terms.seed * len(envs.agents) + place)
                yield AgentEpisodes(roster, envs, own, seat, against)
