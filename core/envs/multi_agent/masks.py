"""The action masks that PettingZoo's games give their agents."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from hookrl.core.base.errors import DataError
from hookrl.core.ops.transforms import index_counts

_MASK = "action_mask"


def is_mapping(value: Any) -> bool:
    """Python is slow to check an abstract class, so the usual types are told apart first."""
    return type(value) is dict or (type(value) is not np.ndarray and isinstance(value, Mapping))


def action_mask(obs: Any, info: Any) -> Any:
    """An agent's mask, in either of the places where PettingZoo's games put it; else `None`."""
    for place in (obs, info):
        if is_mapping(place) and place.get(_MASK) is not None:
            return place[_MASK]
    return None


def _parts(space: Any, obs: Any, info: Any) -> list[Any]:
    """The mask of each index of an action; none unless there is a mask that fits the space."""
    mask = action_mask(obs, info)
    if mask is None or not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return []
    mask = np.hstack(mask) if isinstance(mask, tuple) else np.ravel(mask)
    if isinstance(space, spaces.Discrete):
        return [mask] if len(mask) == space.n else []
    ends = np.cumsum(index_counts(space))
    return np.split(mask, ends[:-1]) if len(mask) == ends[-1] else []


def must_wait(space: Any, obs: Any, info: Any) -> bool:
    """Whether a mask allows nothing, as in a parallel game when it is another's turn."""
    parts = _parts(space, obs, info)
    return bool(parts) and not any(map(np.count_nonzero, parts))


def idle_action(space: Any) -> Any:
    """For an agent that must wait, as `step` may want an action of each."""
    return int(space.start) if isinstance(space, spaces.Discrete) else space.start.copy()


def random_action(space: Any, obs: Any, info: Any) -> Any:
    parts = [(part != 0).astype(np.int8) for part in _parts(space, obs, info)]
    if parts and isinstance(space, spaces.Discrete):
        return int(space.sample(parts[0]))
    return space.sample(tuple(parts) if parts and len(space.shape) == 1 else None)


def refuse_forbidden(agent: Any, action: Any, space: Any, obs: Any, info: Any) -> None:
    parts = _parts(space, obs, info)
    for part, index in zip(parts, np.ravel(action - space.start) if parts else (), strict=True):
        if not part[index] and part.any():
            raise DataError(
                f"The policy of {agent!r} chose an action that its action_mask forbids. Give the "
                "policy hooks=['action_mask'], when you build it or in hookrl.load."
            )
