"""Shares some episodes out among the copies of an environment, and plays those of one agent."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hookrl.core.base.errors import HookRLError, warn
from hookrl.core.batch.sample_batch import NEXT
from hookrl.core.envs.final_infos import copy_of_info
from hookrl.core.envs.host_envs import HostEnvs
from hookrl.core.envs.opening import env_seeds
from hookrl.core.envs.step_arrays import FILLER, TERMINATED, TRUNCATED
from hookrl.core.runs.playing.lane_actor import LaneActor

# Keeps evaluation's seeds apart from training's, which come from the seed and a timestep.
_EVALUATION = 2**63


class EndlessEpisodeError(HookRLError):
    """An episode shows no sign of ending, and nobody has said where to cut it."""


class Terms(NamedTuple):
    """An episode is cut after `limit` steps if `may_cut`, and else is given up as endless."""

    episodes: int
    explore: bool
    seed: int
    limit: float
    may_cut: bool


class Played(NamedTuple):
    """One episode.

    Attributes:
        steps: the leaves of each column of each step, if they were kept.
        info: that of its last step; with agents, each evaluated one's by its id.
        agent_returns: those of the evaluated agents that took part.
        lead: against an opponent, the return less the best of the opponent's.
    """

    total: float
    length: int
    steps: list[dict[str, list[Any]]]
    info: dict[Any, Any]
    agent_returns: Mapping[Any, float] = {}
    lead: float | None = None


class Episodes:
    """Each copy plays a share that is fixed beforehand, so that short episodes are not favoured."""

    def __init__(self, envs: HostEnvs, terms: Terms) -> None:
        self._envs, self._terms, self._ticks = envs, terms, 0
        self._shares = [len(range(i, terms.episodes, envs.num_envs)) for i in range(envs.num_envs)]
        self._played: list[list[Played]] = [[] for _ in self._shares]

    def _reset_envs(self) -> None:
        count = self._envs.num_envs
        *seeds, self._first_tick = env_seeds(count + 1, self._terms.seed, _EVALUATION + self._ticks)
        self._envs.reset(seeds)

    def _tick(self, stream: int = 0) -> int:
        """Seeds the actions of this step."""
        return (self._first_tick + self._ticks + stream * 2**20) % 2**31

    def _at_limit(self) -> None:
        problem = f"An evaluation episode had not ended after {self._terms.limit:,} steps"
        if not self._terms.may_cut:
            raise EndlessEpisodeError(
                f"{problem}, and its environment declares no time limit. Wrap that in gymnasium's "
                "TimeLimit, or say where to cut an episode: max_episode_steps in evaluate and "
                "collect, eval_max_episode_steps in train, or the flags of those names."
            )
        warn(f"{problem}, and was cut.")

    def waiting(self) -> Any:
        """Which copies have not played their share."""
        return np.less(list(map(len, self._played)), self._shares)

    def step(self) -> None:
        raise NotImplementedError

    def in_order(self) -> list[Played]:
        count = self._envs.num_envs
        return [self._played[i % count][i // count] for i in range(self._terms.episodes)]


class LoneEpisodes(Episodes):
    """Those of a gymnasium environment."""

    def __init__(
        self, lane_actor: LaneActor, envs: HostEnvs, terms: Terms, keeps_steps: bool
    ) -> None:
        super().__init__(envs, terms)
        self._lane_actor, self._keeps_steps = lane_actor, keeps_steps
        self._reset()

    def _reset(self) -> None:
        count = self._envs.num_envs
        self._reset_envs()
        self._lane_actor.start()
        self._totals, self._lengths = np.zeros(count), np.zeros(count, int)
        self._steps: list[list[Any]] = [[] for _ in range(count)]

    def step(self) -> None:
        arrays, waiting = self._lane_actor.arrays, self.waiting()
        actions = self._lane_actor.act(self._terms.explore, self._tick())
        self._envs.step(actions)
        self._ticks += 1
        self._totals += arrays.rewards
        self._lengths += 1
        cut = waiting & (self._lengths >= self._terms.limit) & (arrays.flags == 0)
        if self._keeps_steps:
            for index in np.flatnonzero(waiting).tolist():
                self._steps[index].append(self._row(index, actions, cut[index]))
        self._lane_actor.take_in(self._ticks)
        for index in np.flatnonzero(arrays.flags | cut).tolist():
            if waiting[index] and arrays.flags[index] != FILLER:
                total, length = float(self._totals[index]), int(self._lengths[index])
                info = copy_of_info(arrays.infos[index])
                self._played[index].append(Played(total, length, self._steps[index], info))
            self._steps[index] = []
            self._totals[index] = self._lengths[index] = 0
        if cut.any():
            self._at_limit()
            self._reset()  # Not every VectorEnv can reset just one.

    def _row(self, index: int, actions: list[Any], cut: bool) -> dict[str, list[Any]]:
        """The step that one environment has just taken."""
        arrays, inputs = self._lane_actor.arrays, self._lane_actor.inputs
        columns = {"actions": actions, "rewards": [arrays.rewards]}
        for name in inputs.keys() - {"prev_rewards"}:
            columns.update({name: inputs[name], NEXT + name: arrays.views[NEXT + name]})
        row = {name: [np.array(x[index]) for x in leaves] for name, leaves in columns.items()}
        row["terminateds"] = [np.array(bool(arrays.flags[index] & TERMINATED))]
        row["truncateds"] = [np.array(bool(arrays.flags[index] & TRUNCATED or cut))]
        return row
