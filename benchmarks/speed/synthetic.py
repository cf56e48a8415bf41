"""Environments that cost next to nothing, with each kind of observation. Imports no library."""

import time
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

ACTIONS = 6
SPACES: dict[str, spaces.Space[Any]] = {
    "vector": spaces.Box(-1, 1, (17,)),
    "wide": spaces.Box(-1, 1, (2835,)),
    "dict": spaces.Dict(
        state=spaces.Box(-1, 1, (25,)), goal=spaces.Box(-1, 1, (3,)), mode=spaces.Discrete(8)
    ),
    "10x10x4": spaces.Box(0, 255, (10, 10, 4), np.uint8),
    "84x84x4": spaces.Box(0, 255, (84, 84, 4), np.uint8),
    "128x128x3": spaces.Box(0, 255, (128, 128, 3), np.uint8),
}
_SHOWN: dict[str, list[Any]] = {}


class Synthetic(gym.Env[Any, Any]):
    """Shows 64 random observations in turn. Each step waits `seconds`."""

    def __init__(self, kind: str, is_discrete: bool, seconds: float = 0) -> None:
        self.observation_space = space = SPACES[kind]
        self.action_space = (
            spaces.Discrete(ACTIONS) if is_discrete else spaces.Box(-1, 1, (ACTIONS,))
        )
        if kind not in _SHOWN:
            space.seed(0)
            _SHOWN[kind] = [space.sample() for _ in range(64)]
        self._shown, self._seconds = _SHOWN[kind], seconds

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._left = int(self.np_random.integers(100, 300))
        return self._shown[self._left % 64], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._seconds:
            time.sleep(self._seconds)
        self._left -= 1
        return self._shown[self._left % 64], float(self._left % 3), self._left == 0, False, {}


def synthetic_id(kind: str, is_discrete: bool, seconds: float = 0) -> str:
    name = f"Synthetic/{kind}-{'discrete' if is_discrete else 'box'}-{seconds}s-v0"
    if name not in gym.registry:
        gym.register(name, lambda: Synthetic(kind, is_discrete, seconds), order_enforce=False)
    return name
