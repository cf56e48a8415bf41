"""`evaluate`: plays whole episodes, and leaves the policy as it was."""

import dataclasses
import itertools
from typing import Any

import numpy as np
import tree

from hookrl.core.base.coerce import whole_number
from hookrl.core.data.spaces import check_finite
from hookrl.core.graph.state import preserved
from hookrl.core.policy.policy import Policy
from hookrl.core.training.host_envs import FILLER, HostEnvs, StepArrays
from hookrl.core.training.opening import env_seeds, open_envs
from hookrl.core.training.train import check_policy

_MAX_COPIES = 16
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
    policy: Policy, env: Any, episodes: int = 10, *, explore: bool = False, seed: int | None = None
) -> EvalResult:
    """Play `episodes` episodes. Nothing in the policy changes.

    Each copy of the environment plays a share that is fixed beforehand, so that episodes which end
    early are not favoured.

    Args:
        policy: the policy to play.
        env: an id, an `Env`, a `VectorEnv`, or a function that makes one.
        episodes: how many.
        explore: whether to explore as in training.
        seed: seeds the episodes. Default: the policy's seed.
    """
    check_policy(policy)
    engine = policy._idle()
    episodes = whole_number(episodes, "episodes", 1)
    seed = whole_number(policy.config.seed if seed is None else seed, "seed", 0)
    envs = open_envs(engine, env, min(episodes, _MAX_COPIES))
    try:
        envs.bind(engine, StepArrays(engine, envs.num_envs))
        with preserved(engine.state.variables()):
            return _play(policy, envs, episodes, explore, seed)
    finally:
        envs.close()


def _play(policy: Policy, envs: HostEnvs, episodes: int, explore: bool, seed: int) -> EvalResult:
    count, arrays, acting = envs.num_envs, envs.arrays, policy._acting
    *seeds, first_tick = env_seeds(count + 1, seed, _EVALUATION)
    envs.reset(seeds)
    shares = [len(range(index, episodes, count)) for index in range(count)]
    played: list[list[tuple[float, int]]] = [[] for _ in range(count)]
    totals, lengths, rewards = np.zeros(count), np.zeros(count, int), np.zeros(count)
    state = [np.repeat(part[None], count, 0) for part in acting.initial_state]
    for tick in itertools.count():
        columns = {**arrays.inputs(first=tick == 0), "state_in": state, "prev_rewards": [rewards]}
        actions, state, _ = acting.act(columns, explore, (first_tick + tick) % 2**31)
        envs.step(tree.flatten(actions))
        for name, leaf in [
            ("reward", arrays.rewards),
            *(("obs", x) for x in arrays.views["new_obs"]),
        ]:
            if leaf.dtype.kind == "f":
                check_finite(
                    leaf, f"At step {tick + 1} of evaluation, the environment's {name}", False
                )
        totals += arrays.rewards
        lengths += 1
        rewards = np.where(arrays.flags, 0.0, arrays.rewards)
        for index in np.flatnonzero(arrays.flags):
            if arrays.flags[index] != FILLER and len(played[index]) < shares[index]:
                played[index].append((float(totals[index]), int(lengths[index])))
            totals[index] = lengths[index] = 0
            for part, initial in zip(state, acting.initial_state, strict=True):
                part[index] = initial
        if sum(map(len, played)) == episodes:
            break
    ordered = [played[number % count][number // count] for number in range(episodes)]
    return EvalResult([total for total, _ in ordered], [length for _, length in ordered])
