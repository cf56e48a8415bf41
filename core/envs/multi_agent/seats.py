"""Seats: where an agent of one copy leaves what it sees, and gets its actions."""

from typing import Any

from gymnasium import spaces

from hookrl.core.envs.multi_agent.masks import random_action
from hookrl.core.envs.step_arrays import ACTS, RECAST, STARTS, StepArrays
from hookrl.core.spaces.action_codec import ActionCodec


class Seat:
    """Hears nothing.

    Attributes:
        columns: the agent columns that it wants in each `info`.
        may_wait: whether it can learn if an agent of a parallel game sits out a step.
    """

    columns: frozenset[str] = frozenset()
    may_wait = True

    def start(self, obs: Any, info: Any) -> None:
        """The agent's first observation of an episode."""

    def complete(self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
        """What its last action has led to."""

    def call_up(self) -> None:
        """It acts at the next step."""

    def recast(self) -> None:
        """It has just acted, and the game goes on with other agents than did so."""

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
        self.may_wait = not bench.arrays.runs_teammates

    def start(self, obs: Any, info: Any) -> None:
        self._arrays.write_reset(self._lane, (obs, info), _no_method)
        self._arrays.flags[self._lane] |= STARTS

    def complete(self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
        self._arrays.write_step(self._lane, (obs, reward, terminated, truncated, info), _no_method)

    def call_up(self) -> None:
        self._arrays.flags[self._lane] |= ACTS

    def recast(self) -> None:
        self._arrays.flags[self._lane] |= RECAST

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
        return random_action(self._space, obs, info)


def _no_method(lane: int, name: str) -> None:
    """An environment's method cannot be asked about one agent."""
