"""The standard preprocessing of MiniGrid, whose own observations hold text."""

from typing import Any

import gymnasium as gym
from gymnasium import spaces

PREFIXES = ("MiniGrid-", "BabyAI-")
# An image holds the numbers of objects, colours and states, though it is declared up to 255.
_HIGHEST = 10


def _has_mission(env: Any) -> bool:
    space = env.observation_space
    return isinstance(space, spaces.Dict) and {"image", "mission"} <= space.keys()


def with_true_range(env: Any) -> Any:
    if not _has_mission(env):
        return env
    image = env.observation_space["image"]
    narrow = spaces.Box(0, _HIGHEST, image.shape, image.dtype)
    space = spaces.Dict({**env.observation_space.spaces, "image": narrow})
    return gym.wrappers.TransformObservation(env, lambda obs: obs, space)


def without_mission(env: Any) -> Any:
    """Only the image, unless a wrapper has dealt with the text."""
    if not _has_mission(env) or env.observation_space["mission"].shape is not None:
        return env
    space = env.observation_space["image"]
    return gym.wrappers.TransformObservation(env, lambda obs: obs["image"], space)
