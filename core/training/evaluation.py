"""`evaluate`: plays whole episodes, and leaves the policy as it was."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import tree

from hookrl.core.base.coerce import whole_number
from hookrl.core.data.spaces import check_finite
from hookrl.core.graph.state import preserved
from hookrl.core.policy.policy import Policy, check_policy
from hookrl.core.training.host_envs import FILLER, HostEnvs, StepArrays
from hookrl.core.training.opening import env_seeds, open_envs

_MAX_COPIES = 16
# A greedy policy can walk in circles for ever. Atari's own limit is 27,000.
_MAX_EPISODE_STEPS = 30_000
# Keeps evaluation's seeds apart from training's, which come from the seed and a timestep.
_EVALUATION = 2**63


@dataclasses.dataclass(frozen=True)
class EvalResult:
    """The environment's own return and the length of each episode that was played."""

    returns: list[float]
    lengths: list[int]

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return float(np.mean(self.returns))


def evaluate(
    policy: Policy,
    env: Any,
    episodes: int = 10,
    *,
    explore: bool = False,
    seed: int | None = None,
    max_episode_steps: int = _MAX_EPISODE_STEPS,
) -> EvalResult:
    """Play `episodes` episodes. Nothing in the policy changes.

    Each copy of the environment plays a share that is fixed beforehand, so that episodes which end
    early are not favoured.

    Args:
        policy: the policy to play.
        env: an id, an `Env`, a `VectorEnv`, a `TensorEnv`, or a function that makes one.
        episodes: how many.
        explore: whether to explore as in training.
        seed: seeds the episodes. Default: the policy's seed.
        max_episode_steps: an episode that has not ended by then is cut, with a warning.
    """
    check_policy(policy)
    episodes = whole_number(episodes, "episodes", 1)
    seed = whole_number(policy.config.seed if seed is None else seed, "seed", 0)
    limit = whole_number(max_episode_steps, "max_episode_steps", 1)
    result = play(policy, env, episodes, explore, seed, lambda: False, limit)
    assert result is not None
    return result


def play(
    policy: Policy,
    env: Any,
    episodes: int,
    explore: bool,
    seed: int,
    should_stop: Callable[[], bool],
    limit: int = _MAX_EPISODE_STEPS,
) -> EvalResult | None:
    """`evaluate` with checked arguments, which gives `None` if it is stopped."""
    engine = policy._idle()
    envs = open_envs(engine, env, min(episodes, _MAX_COPIES))
    if policy._training is not None:
        policy._training.lend(envs)
    with contextlib.closing(envs), preserved(engine.state.variables()):
        envs.bind(engine, StepArrays(engine, envs.num_envs))
        player = _Player(policy, envs, episodes, seed)
        while player.waiting().any():
            if should_stop():
                return None
            player.step(explore, limit)
    count = envs.num_envs
    ordered = [player.played[number % count][number // count] for number in range(episodes)]
    return EvalResult([total for total, _ in ordered], [length for _, length in ordered])


class _Player:
    def __init__(self, policy: Policy, envs: HostEnvs, episodes: int, seed: int) -> None:
        self._acting, self._envs, self._seed = policy._acting, envs, seed
        self._shares = [len(range(i, episodes, envs.num_envs)) for i in range(envs.num_envs)]
        self.played: list[list[tuple[float, int]]] = [[] for _ in self._shares]
        self._ticks = 0
        self._reset()

    def _reset(self) -> None:
        count = self._envs.num_envs
        *seeds, self._first_tick = env_seeds(count + 1, self._seed, _EVALUATION + self._ticks)
        self._envs.reset(seeds)
        self._inputs = {**self._envs.arrays.inputs(first=True), "prev_rewards": [np.zeros(count)]}
        self._state = [np.repeat(part[None], count, 0) for part in self._acting.initial_state]
        self._totals, self._lengths = np.zeros(count), np.zeros(count, int)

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
        rewards = np.where(arrays.flags, 0.0, arrays.rewards)
        self._inputs = {**arrays.inputs(), "prev_rewards": [rewards]}
        waiting = self.waiting()
        cut = waiting & (self._lengths >= limit) & (arrays.flags == 0)
        for index in np.flatnonzero(arrays.flags | cut):
            if waiting[index] and arrays.flags[index] != FILLER:
                self.played[index].append((float(self._totals[index]), int(self._lengths[index])))
            self._totals[index] = self._lengths[index] = 0
            for part, initial in zip(self._state, self._acting.initial_state, strict=True):
                part[index] = initial
        if cut.any():
            message = f"An evaluation episode had not ended after {limit:,} steps, and was cut."
            warnings.warn(message, RuntimeWarning, stacklevel=4)
            self._reset()  # Not every VectorEnv can reset just one.
