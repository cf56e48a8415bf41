"""The kit's tiny task, in any kind of action space."""

from typing import Any

import gymnasium as gym
import numpy as np
import tree
from gymnasium import spaces

from hookrl.core.base.errors import HookRLError, did_you_mean
from hookrl.core.ops.transforms import index_counts, space_structure
from hookrl.core.policy.policy import Policy
from hookrl.core.spaces.reader import leaf_spaces

EPISODE_LENGTH = 4
ACTION_SPACES: list[spaces.Space[Any]] = [
    spaces.Discrete(3, start=-1),
    spaces.Box(2, 10, (2,)),
    spaces.MultiDiscrete([2, 3]),
    spaces.MultiBinary(2),
    spaces.Dict(pick=spaces.Discrete(2), aim=spaces.Box(-1, 1, (1,))),
    spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]),
]
_SIGNS: dict[str, dict[str, Any]] = {
    "vector": {"sign": spaces.Box(-1, 1, (1,))},
    "image": {"image": spaces.Box(0, 255, (6, 6), np.uint8)},
    "goal": dict.fromkeys(("achieved_goal", "desired_goal"), spaces.Box(0, 1, (1,))),
}


class Follow(gym.Env[Any, Any]):
    """Shows a sign, and pays from 0 to 1 for acting at that end of the range. Chance earns 0.5.

    As `observation_type` says, the sign is a number, the brightness of an image, or the goal.
    """

    def __init__(self, action_space: spaces.Space[Any], observation_type: str = "vector") -> None:
        if observation_type not in _SIGNS:
            hint = did_you_mean(str(observation_type), _SIGNS)
            raise HookRLError(f"observation_type cannot be {observation_type!r}.{hint}")
        self.action_space, self._observation_type = action_space, observation_type
        self.observation_space = spaces.Dict(**_SIGNS[observation_type], t=spaces.Discrete(5))
        self._ranges = [_range(leaf) for leaf in leaf_spaces(action_space)]
        # So that a plugin which needs a mask finds one.
        self._mask = np.ones(spaces.flatdim(action_space), bool)

    def _observe(self) -> tuple[Any, dict[str, Any]]:
        if self._t == 0 or self._observation_type != "goal":
            self._high = int(self.np_random.integers(2))
        parts = {
            "sign": np.array([2 * self._high - 1], np.float32),
            "image": np.full((6, 6), 55 + 200 * self._high, np.uint8),
            "achieved_goal": np.array([self._height], np.float32),
            "desired_goal": np.array([self._high], np.float32),
        }
        obs = {**{name: parts[name] for name in _SIGNS[self._observation_type]}, "t": self._t}
        return obs, {"action_mask": self._mask, "cost": 1.0}

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return 1 - np.abs(achieved_goal - desired_goal)[..., 0]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._t, self._height = 0, 0.5
        return self._observe()

    def best_action(self) -> Any:
        leaves = zip(leaf_spaces(self.action_space), self._ranges, strict=True)
        ends = [np.full(leaf.shape, ends[self._high], leaf.dtype) for leaf, ends in leaves]
        return tree.unflatten_as(space_structure(self.action_space), ends)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}."
        pairs = zip(tree.flatten(action), self._ranges, strict=True)
        height = float(np.mean([np.mean((x - low) / (high - low)) for x, (low, high) in pairs]))
        reward = height if self._high else 1 - height
        self._t, self._height = self._t + 1, height
        obs, info = self._observe()
        return obs, reward, self._t == EPISODE_LENGTH, False, info


def _range(space: Any) -> tuple[Any, Any]:
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    return space.start, space.start + index_counts(space) - 1


def demonstrations(
    action_space: spaces.Space[Any], observation_type: str = "vector", episodes: int = 64
) -> dict[str, Any]:
    """A dataset of the best actions."""
    env, rows = Follow(action_space, observation_type), []
    for seed in range(episodes):
        (obs, info), terminated = env.reset(seed=seed), False
        while not terminated:
            row = {"obs": obs, "actions": env.best_action(), **info}
            obs, reward, terminated, _, info = env.step(row["actions"])
            row.update(new_obs=obs, **{f"new_{key}": value for key, value in info.items()})
            rows.append({**row, "rewards": reward, "terminateds": terminated})
    return dict(tree.map_structure(lambda *x: np.stack(x), *rows))


def observation_type_of(policy: Policy) -> str:
    keys = getattr(policy.observation_space, "spaces", {}).keys()
    return next(name for name, parts in _SIGNS.items() if parts.keys() <= keys)


def task_of(policy: Policy) -> Follow:
    """A new copy of the task that a policy was built for."""
    return Follow(policy.action_space, observation_type_of(policy))


def play(policy: Policy, steps: int = EPISODE_LENGTH) -> Any:
    """The first steps of an episode as a postprocessed batch, collected by hand as a user would."""
    env, rows = task_of(policy), []
    (obs, info), state, reward = env.reset(seed=0), None, 0.0
    for _ in range(steps):
        action, state, extra = policy.compute_single_action(
            obs, state, info=info, prev_reward=reward
        )
        row = {"obs": obs, "actions": action, **info, **extra}
        obs, reward, terminated, _, info = env.step(action)
        row.update(new_obs=obs, **{f"new_{key}": value for key, value in info.items()})
        rows.append({**row, "rewards": reward, "terminateds": terminated})
    return policy.postprocess_trajectory(tree.map_structure(lambda *x: np.stack(x), *rows))
