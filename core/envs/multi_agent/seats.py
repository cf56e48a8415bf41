"""Seats: where an agent of one copy leaves what it sees, and gets its actions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from hookrl.core.envs.step_arrays import ACTS, STARTS, StepArrays
from hookrl.core.spaces.action_codec import ActionCodec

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


class Seat:
    """Hears nothing. `columns` has the agent columns that it wants in each `info`."""

    columns: frozenset[str] = frozenset()

    def start(self, obs: Any, info: Any) -> None:
        """The agent's first observation of an episode."""

    def complete(self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
        """What its last action has led to."""

    def call_up(self) -> None:
        """It acts at the next step."""

    def action(self, obs: Any, info: Any) -> Any:
        raise NotImplementedError


class Bench:
    """The lanes of one policy. `actions` has the leaves of their latest actions."""

    def __init__(self, codec: ActionCodec, arrays: StepArrays) -> None:
        self.codec, self.arrays = codec, arrays
        self.is_discrete = isinstance(codec.reader.space, spaces.Discrete)
        self.actions: list[Any] = []


class LaneSeat(Seat):
    """An agent whose actions a policy chooses."""

    def __init__(self, bench: Bench, lane: int) -> None:
        self._bench, self._arrays, self._lane = bench, bench.arrays, lane
        self.columns = frozenset(bench.arrays.agent_columns)

    def start(self, obs: Any, info: Any) -> None:
        self._arrays.write_reset(self._lane, (obs, info), _no_method)
        self._arrays.flags[self._lane] |= STARTS

    def complete(self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
        self._arrays.write_step(self._lane, (obs, reward, terminated, truncated, info), _no_method)

    def call_up(self) -> None:
        self._arrays.flags[self._lane] |= ACTS

    def action(self, obs: Any, info: Any) -> Any:
        bench = self._bench
        if bench.is_discrete:
            return bench.actions[0].item(self._lane)
        return bench.codec.row(bench.actions, self._lane)


class RandomSeat(Seat):
    """An agent that takes any legal action with the same probability. It owns its `space`."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self._space = space

    def action(self, obs: Any, info: Any) -> Any:
        mask = action_mask(obs, info)
        if mask is not None and isinstance(self._space, spaces.Discrete):
            return int(self._space.sample(np.asarray(mask, bool).astype(np.int8)))
        return self._space.sample()


def _no_method(lane: int, name: str) -> None:
    """An environment's method cannot be asked about one agent."""
