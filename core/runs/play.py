"""Plays whole episodes with the collectors of training, and leaves the policies as they were."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any, Literal, NamedTuple

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.base.errors import HookRLError, warn
from hookrl.core.batch.sample_batch import NEXT
from hookrl.core.batch.schema import CLOCK, INT, InfoColumn
from hookrl.core.config.values import whole_number
from hookrl.core.envs.games import Score
from hookrl.core.envs.host_envs import HostEnvs, env_seeds
from hookrl.core.envs.lanes import HostLanes, Seating
from hookrl.core.envs.opening import FirstCopy, first_copy, is_replaceable, open_envs
from hookrl.core.envs.step_arrays import LaneSpec
from hookrl.core.envs.tensor_env import TensorEnv
from hookrl.core.envs.wrappers import (
    has_statistics,
    has_time_limit,
    lent_statistics,
    refuse_statistics_elsewhere,
)
from hookrl.core.loop.backlog import LIVE, Recorder, steps_that_fit
from hookrl.core.loop.collector import ENV_ACTIONS, Collector
from hookrl.core.loop.feeds import EnvFeed
from hookrl.core.loop.schedule import Clock
from hookrl.core.loop.wiring import Members, lane_spec_for
from hookrl.core.ops.devices import placed_on
from hookrl.core.ops.variables import zero_variable
from hookrl.core.parts.scopes import Scope
from hookrl.core.runs.session import slot_of
from hookrl.core.spaces.agents import GLOBAL_STATE, Agents, need_names
from hookrl.core.teams.roster import Roster

Opponent = Roster | Literal["random"]
_MAX_COPIES, _KEPT_PLAYERS = 16, 4
# Without a time limit, a greedy policy can walk in circles for ever.
MAX_EPISODE_STEPS = 1_000_000
# Most evaluations are over before compiling would pay.
_STEPS_BEFORE_COMPILING = 1_500
# A state of more numbers, as from images, is collected only for a policy that reads it.
_LARGE_STATE = 4096
# The first episode's seed in every evaluation during training, and in that of a final policy.
RUNNING_SEED, FINAL_SEED = 1_000_000_000, 2_000_000_000


class EndlessEpisodeError(HookRLError):
    """An episode shows no sign of ending, and nobody has said where to cut it."""


class Terms(NamedTuple):
    """An episode is cut after `limit` steps if `may_cut`, and else is given up as endless.

    An evaluation that `is_repeated` is compiled at once. Compiling changes the rounding, so it
    never depends on what has been played before.
    """

    episodes: int
    explore: bool
    seed: int
    limit: float
    may_cut: bool
    keeps_steps: bool = False
    should_stop: Callable[[], bool] = bool
    is_repeated: bool = False

    @classmethod
    def of(
        cls, episodes: int, explore: bool, seed: int, limit: int | None, patience: int
    ) -> "Terms":
        most = patience if limit is None else whole_number(limit, "max_episode_steps", 1)
        episodes, seed = whole_number(episodes, "episodes", 1), whole_number(seed, "seed", 0)
        return cls(episodes, explore, seed, most, limit is not None)

    def within(self, env: Any) -> "Terms":
        return self._replace(limit=math.inf) if not self.may_cut and has_time_limit(env) else self

    def check(self, score: Score) -> None:
        problem = f"An evaluation episode had not ended after {self.limit:,} steps"
        if score.was_cut and not self.may_cut:
            raise EndlessEpisodeError(
                f"{problem}, and its environment declares no time limit. Wrap that in gymnasium's "
                "TimeLimit, or say where to cut an episode: max_episode_steps in evaluate and "
                "collect, eval_max_episode_steps in train, or the flags of those names."
            )
        if score.was_cut:
            warn(f"{problem}, and was cut.")


class Played(NamedTuple):
    """One episode.

    Attributes:
        own: the agents that were evaluated.
        steps: each one's columns, if they were kept. `CLOCK` counts from the episode's start.
    """

    score: Score
    own: tuple[Any, ...]
    has_opponent: bool
    steps: dict[Any, dict[str, Any]]


@contextlib.contextmanager
def _opened(roster: Roster, env: Any, episodes: int) -> Iterator[tuple[FirstCopy, HostEnvs]]:
    """Copies of `env` to play in. They have processes of their own if those of training would."""
    parts, copies = roster.first, math.ceil(episodes / math.ceil(episodes / _MAX_COPIES))
    configs = [each.config for each in roster.parts.values()]
    with first_copy(env, parts.idle().codecs.observation_space) as first:
        stays = copies == 1 or isinstance(env, TensorEnv) or has_statistics(first.env)
        envs = open_envs(first, copies, () if stays else configs)
    if is_replaceable(first) and not has_statistics(first.env):
        envs.restarts.most = max(config.max_env_restarts for config in configs)
    if session := slot_of(roster).session:
        session.lend(envs)
    with contextlib.closing(envs):
        if envs.owned:
            refuse_statistics_elsewhere(first.env)
        yield first, envs


def play(
    roster: Roster,
    env: Any,
    episodes: int,
    explore: bool = False,
    seed: int = 0,
    limit: int | None = None,
    *,
    patience: int = MAX_EPISODE_STEPS,
    should_stop: Callable[[], bool] = lambda: False,
    before_keeping: Callable[[Agents], None] | None = None,
    against: Opponent | None = None,
    is_repeated: bool = False,
) -> list[Played]:
    """The episodes of `evaluate`; none if it is stopped.

    With no `limit` and none of the environment's, an episode is given up after `patience` steps.
    Steps are kept if there is a `before_keeping`, which is first shown the agents.
    """
    parts = roster.first
    terms = Terms.of(episodes, explore, seed, limit, patience)
    terms = terms._replace(
        keeps_steps=bool(before_keeping), should_stop=should_stop, is_repeated=is_repeated
    )
    with contextlib.ExitStack() as stack:
        for each in (roster, against) if isinstance(against, Roster) else (roster,):
            stack.enter_context(each.preserved())
        first, envs = stack.enter_context(_opened(roster, env, terms.episodes))
        if before_keeping:
            before_keeping(first.agents)
        is_trained = int(parts.counters.num_grad_updates) > 0
        stack.enter_context(lent_statistics(parts.codecs.statistics, envs.local, is_trained))
        played = []
        for own, share in rounds(first, terms.within(first.env), against):
            with _player(roster, against, first, own, envs.num_envs, share) as player:
                played += player.play(envs, own, share)
    return played if len(played) == terms.episodes else []


def rounds(first: FirstCopy, terms: Terms, against: Any) -> list[tuple[tuple[Any, ...], Terms]]:
    """Against an opponent, each seat has its share of the episodes, one seat after another."""
    ids = first.agents.ids
    if against is None:
        return [(ids, terms)]
    need_names(ids, "An opponent", first.env)
    if not ids[1:]:
        raise HookRLError("An opponent needs an environment with at least two agents.")
    shares = [len(range(place, terms.episodes, len(ids))) for place in range(len(ids))]
    return [
        ((ids[place],), terms._replace(episodes=share, seed=terms.seed + sum(shares[:place])))
        for place, share in enumerate(shares)
        if share
    ]


@contextlib.contextmanager
def _player(
    roster: Roster, against: Any, first: FirstCopy, own: tuple[Any, ...], copies: int, terms: Terms
) -> Iterator["_Player"]:
    """One that the roster has kept, if it fits. No other evaluation gets it meanwhile."""
    sides, members, shares = [(roster, own)], {}, {}
    if isinstance(against, Roster):
        sides.append((against, tuple(agent for agent in first.agents if agent not in own)))
    for place, (side, agents) in enumerate(sides):
        for name, ids in side.seat(first, agents).items():
            members[f"{place}/{name}"], shares[f"{place}/{name}"] = side.parts[name], ids
    state = first.agents.state_space.shape[0] if terms.keeps_steps else None
    key = *(x.actor for x in members.values()), *shares.values(), copies, terms.explore, state
    players = slot_of(roster).players
    with placed_on(roster.first.device):
        seating = Seating(shares, first.agents.ids, copies)
        player = players.pop(key, None) or _Player(members, seating, terms.explore, state)
        yield player
    players[key] = player
    for oldest in list(players)[:-_KEPT_PLAYERS]:
        del players[oldest]


class _Player:
    """The feed of training, with a recorder behind it in place of a loop.

    If steps are to be kept, `state` is the size of the environment's state.
    """

    def __init__(
        self, members: Members, seating: Seating, explore: bool, state: int | None
    ) -> None:
        self._first_tick, self._seating = zero_variable([], tf.int64), seating
        clock = Clock(zero_variable([], tf.int64), [x.faults for x in members.values()], copies=1)
        collectors, columns = {}, list[dict[str, Any]]()
        for stream, (name, parts) in enumerate(members.items()):
            spec = _with_state(lane_spec_for(parts, seating.ids[name], seating.copies), state)
            columns.append({} if state is None else _kept_columns(spec))
            seeds = self._first_tick, clock.timestep, stream * 2**20
            scope = functools.partial(_scope, seeds, parts.counters.timestep, explore)
            collectors[name] = Collector(
                parts, HostLanes(spec, parts.faults), columns[-1], scope, clock
            )
        lanes = list(map(seating.lanes, members))
        self._length = steps_that_fit(columns, lanes)
        self._recorder = Recorder(clock, columns, lanes, self._length)
        self._feed = EnvFeed(self._recorder, collectors, next(iter(members.values())).streams)
        eager = any(parts.config.execution == "eager" for parts in members.values())
        self._pieces = [self._feed.stepwise_piece(self._recorder, eager, x) for x in (False, True)]

    def play(self, envs: HostEnvs, own: tuple[Any, ...], terms: Terms) -> list[Played]:
        """Each copy plays one episode at a time, and then waits for the others.

        An episode whose copy has been replaced is played again.
        """
        feed, played, left = self._feed, dict[int, Played](), list(range(terms.episodes))
        self._first_tick.assign(env_seeds(1, terms.seed)[0])
        feed.clock.timestep.assign(0)
        feed.link.attach(envs, terms.limit, terms.seed)
        while left:
            now, left = left[: envs.num_envs], left[envs.num_envs :]
            spare = range(now[-1] + 1, now[-1] + 1 + envs.num_envs - len(now))
            feed.reset([terms.seed + episode for episode in (*now, *spare)])
            start, groups = int(feed.clock.timestep), self._to_the_end(envs, range(len(now)), terms)
            if terms.should_stop():
                break
            for copy, episode in enumerate(now):
                if copy in envs.replaced:
                    left.append(episode)
                    continue
                terms.check(score := envs.scores[copy])
                steps = self._steps(groups, copy, score.length, start)
                played[episode] = Played(score, own, own != envs.agents.ids, steps)
        feed.link.envs, feed.link.should_stop = None, bool
        return [played[episode] for episode in sorted(played)]

    def _to_the_end(self, envs: HostEnvs, copies: range, terms: Terms) -> list[Any]:
        """Play until the episodes of those copies are over. Returns any columns that are kept."""
        feed, wanted, chunks = self._feed, set(copies), []

        def is_over() -> bool:
            return envs.scores.keys() >= wanted - envs.replaced or terms.should_stop()

        while not is_over():
            feed.prepare(is_over)
            self._recorder.start(self._length)
            is_long = int(feed.clock.timestep) >= _STEPS_BEFORE_COMPILING
            self._pieces[terms.is_repeated or is_long]()
            feed.raise_fault(" of evaluation")
            chunks += [self._recorder.take()] if terms.keeps_steps else []
        return [
            layout.arrays(
                [np.concatenate(x).reshape(-1, x[0].shape[2]) for x in zip(*parts, strict=True)]
            )
            for layout, *parts in zip(self._recorder.layouts, *chunks, strict=True)
            if parts
        ]

    def _steps(self, groups: list[Any], copy: int, length: int, start: int) -> dict[Any, Any]:
        """Each agent's columns of a copy's episode, which began when the clock was at `start`."""
        steps = {}
        for columns, ids in zip(groups, self._seating.ids.values(), strict=False):
            for place, agent in enumerate(ids):
                rows = (np.arange(length) * self._seating.copies + copy) * len(ids) + place
                rows = rows[columns[LIVE][rows]]
                own = steps[agent] = tree.map_structure(lambda x, rows=rows: x[rows], columns)
                own["actions"], _ = own.pop(ENV_ACTIONS), own.pop(LIVE)
                if CLOCK in own:
                    own[CLOCK] = np.maximum(own[CLOCK], -1 - own[CLOCK]) - start
        return steps


def _scope(seeds: tuple[Any, ...], timestep: tf.Variable, explore: bool) -> Scope:
    tick = tf.cast(sum(seeds) % 2**31, tf.int32)
    return Scope("evaluate", tick, timestep.read_value(), explore)


def _with_state(spec: LaneSpec, size: int | None) -> LaneSpec:
    """So that a critic which sees everything can learn from the steps of any policy."""
    if not size or size > _LARGE_STATE or GLOBAL_STATE in spec.schema.inputs:
        return spec
    schema = deepcopy(spec.schema)
    schema.add_info(GLOBAL_STATE, tf.TensorSpec([size]), InfoColumn(None, None))
    schema.agent_columns.add(GLOBAL_STATE)
    return dataclasses.replace(spec, schema=schema)


def _kept_columns(spec: LaneSpec) -> dict[str, Any]:
    specs, inputs = spec.schema.step_specs(), spec.schema.inputs
    names = [*inputs, *(NEXT + name for name in inputs), "rewards", "terminateds", "truncateds"]
    more = {ENV_ACTIONS: spec.codecs.actions.reader.specs} | ({CLOCK: INT} if spec.may_wait else {})
    return {name: specs[name] for name in names} | more
