"""`evaluate`: the returns of whole episodes."""

import dataclasses
from typing import Any

import numpy as np

from hookrl.core.policy.policy import Policy, check_policy
from hookrl.core.runs.player import MAX_EPISODE_STEPS, play


@dataclasses.dataclass(frozen=True)
class EvalResult:
    """For each episode that was played: the environment's own `returns`, and their `lengths`."""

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
    max_episode_steps: int = MAX_EPISODE_STEPS,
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
    played = play(policy, env, episodes, explore, seed, max_episode_steps)
    return EvalResult([each.total for each in played], [each.length for each in played])
