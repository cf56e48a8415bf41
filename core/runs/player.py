"""Plays whole episodes in some environments, and leaves the policy as it was."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tree

from hookrl.core.base.errors import warn
from hookrl.core.batch.sample_batch import NEXT
from hookrl.core.config.coerce import whole_number
from hookrl.core.envs.host_envs import HostEnvs
from hookrl.core.envs.opening import empty_statistics, env_seeds, open_envs
from hookrl.core.envs.step_arrays import FILLER, TERMINATED, TRUNCATED, StepArrays
from hookrl.core.loop.wiring import lane_spec_for
from hookrl.core.ops.values import preserved
from hookrl.core.policy.numpy_actor import NumpyActor
from hookrl.core.policy.policy import Policy, internals_of
from hookrl.core.runs.session import slot_of
from hookrl.core.spaces.reader import check_finite

_MAX_COPIES = 16
# A greedy policy can walk in circles for ever. Atari's own limit is 27,000.
MAX_EPISODE_STEPS = 30_000
# Keeps evaluation's seeds apart from training's, which come from the seed and a timestep.
_EVALUATION = 2**63


class Played(NamedTuple):
    """One episode. Each of its `steps`, if they were kept, has the leaves of each column."""

    total: float
    length: int
    steps: list[dict[str, list[Any]]]


def play(
    policy: Policy,
    env: Any,
    episodes: int,
    explore: bool = False,
    seed: int | None = None,
    limit: int = MAX_EPISODE_STEPS,
    *,
    should_stop: Callable[[], bool] = lambda: False,
    keeps_steps: bool = False,
) -> list[Played]:
    """The episodes of `evaluate`; none if it is stopped."""
    episodes = whole_number(episodes, "episodes", 1)
    seed = whole_number(policy.config.seed if seed is None else seed, "seed", 0)
    limit = whole_number(limit, "max_episode_steps", 1)
    internals = internals_of(policy).idle()
    agent = internals.agent
    envs = open_envs(env, agent.codecs, min(episodes, _MAX_COPIES))
    if session := slot_of(policy).session:
        session.lend(envs)
    with contextlib.closing(envs), preserved(agent.state.variables()):
        for problem in empty_statistics(envs):
            agent.warn_once(problem)
        spec = lane_spec_for(agent)
        envs.bind(agent.codecs.actions, StepArrays(spec, envs.num_envs, spec.new_check()))
        player = _Player(internals.acting, envs, episodes, seed, keeps_steps)
        while player.waiting().any():
            if should_stop():
                return []
            player.step(explore, limit)
    count = envs.num_envs
    return [player.played[number % count][number // count] for number in range(episodes)]


class _Player:
    def __init__(
        self, acting: NumpyActor, envs: HostEnvs, episodes: int, seed: int, keeps_steps: bool
    ) -> None:
        self._acting, self._envs, self._seed = acting, envs, seed
        self._shares = [len(range(i, episodes, envs.num_envs)) for i in range(envs.num_envs)]
        self.played: list[list[Played]] = [[] for _ in self._shares]
        self._ticks, self._keeps_steps = 0, keeps_steps
        self._reset()

    def _reset(self) -> None:
        count = self._envs.num_envs
        *seeds, self._first_tick = env_seeds(count + 1, self._seed, _EVALUATION + self._ticks)
        self._envs.reset(seeds)
        self._inputs = {**self._envs.arrays.inputs(first=True), "prev_rewards": [np.zeros(count)]}
        self._state = [np.repeat(part[None], count, 0) for part in self._acting.initial_state]
        self._totals, self._lengths = np.zeros(count), np.zeros(count, int)
        self._steps: list[list[Any]] = [[] for _ in range(count)]

    def waiting(self) -> Any:
        """Which environments have not played their share."""
        return np.less(list(map(len, self.played)), self._shares)

    def step(self, explore: bool, limit: int) -> None:
        arrays, tick = self._envs.arrays, (self._first_tick + self._ticks) % 2**31
        columns = {**self._inputs, "state_in": self._state}
        actions, self._state, _ = self._acting.act(columns, explore, tick)
        self._envs.step(tree.flatten(actions))
        self._ticks += 1
        when = f"At step {self._ticks} of evaluation, the environment's"
        check_finite(arrays.rewards, f"{when} reward", batched=False)
        for leaf in arrays.views["new_obs"]:
            check_finite(leaf, f"{when} obs", batched=False)
        self._totals += arrays.rewards
        self._lengths += 1
        waiting = self.waiting()
        cut = waiting & (self._lengths >= limit) & (arrays.flags == 0)
        if self._keeps_steps:
            for index in np.flatnonzero(waiting).tolist():
                self._steps[index].append(self._row(index, actions, cut[index]))
        rewards = np.where(arrays.flags, 0.0, arrays.rewards)
        self._inputs = {**arrays.inputs(), "prev_rewards": [rewards]}
        for index in np.flatnonzero(arrays.flags | cut).tolist():
            if waiting[index] and arrays.flags[index] != FILLER:
                total, length = float(self._totals[index]), int(self._lengths[index])
                self.played[index].append(Played(total, length, self._steps[index]))
            self._steps[index] = []
            self._totals[index] = self._lengths[index] = 0
            for part, initial in zip(self._state, self._acting.initial_state, strict=True):
                part[index] = initial
        if cut.any():
            message = f"An evaluation episode had not ended after {limit:,} steps, and was cut."
            warn(message)
            self._reset()  # Not every VectorEnv can reset just one.

    def _row(self, index: int, actions: Any, cut: bool) -> dict[str, list[Any]]:
        """The step that one environment has just taken."""
        arrays = self._envs.arrays
        columns = {"actions": tree.flatten(actions), "rewards": [arrays.rewards]}
        for name in self._inputs.keys() - {"prev_rewards"}:
            columns.update({name: self._inputs[name], NEXT + name: arrays.views[NEXT + name]})
        row = {name: [np.array(x[index]) for x in leaves] for name, leaves in columns.items()}
        row["terminateds"] = [np.array(bool(arrays.flags[index] & TERMINATED))]
        row["truncateds"] = [np.array(bool(arrays.flags[index] & TRUNCATED or cut))]
        return row
