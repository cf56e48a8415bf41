"""Plays one copy of an environment, and tells each agent's seat what it brings.

A game runs in the learner's process or in one of its own, so this imports no TensorFlow.
"""

import collections
import contextlib
import copy
import functools
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import tree

from hookrl.core.base.errors import DataError

# The bits of a lane's flags. A filler is a step in which it completes no transition, as during an
# autoreset. The last three say that an episode begins, that the next step needs an action, and that
# the game goes on with other agents than have just acted.
TERMINATED, TRUNCATED, FILLER, STARTS, ACTS, RECAST = (2**bit for bit in range(6))
FLAGS = frozenset([bool, np.bool_])
# An episode that never ends must not grow without limit.
MAX_ACTIONS = 100_000
# Calls a method of the environment by its name. It gives `None` if there is none.
MethodCaller = Callable[[str], Any]


class Score(NamedTuple):
    """A finished episode: the return and last `info` of each agent in it, and its steps."""

    returns: dict[Any, float]
    infos: dict[Any, Any]
    length: int
    was_cut: bool


class Seat:
    """Where an agent of one copy leaves what it sees, and gets its actions. This one hears nothing.

    Attributes:
        columns: the agent columns that it wants in each `info`.
        methods: by a key of `info`, the environment's method to call where that is missing.
        may_wait: whether it can learn if an agent of a parallel game sits out a step.
    """

    columns: frozenset[str] = frozenset()
    methods: Mapping[str, str] = {}
    may_wait = True

    def start(self, obs: Any, info: Any, call: MethodCaller) -> None:
        """The agent's first observation of an episode."""

    def complete(
        self, obs: Any, reward: Any, ends: tuple[Any, Any], info: Any, call: MethodCaller
    ) -> None:
        """What its last action has led to. `ends` is its termination and its truncation."""

    def mark(self, flag: int) -> None:
        """`ACTS` or `RECAST`."""

    def action(self, obs: Any = None, info: Any = None) -> Any:
        raise NotImplementedError


class Game:
    """In training it resets itself, and remembers enough to get back into mid-episode.

    Attributes:
        attributes: what a `CallMethod` or a `SetAttribute` is given.
        length: the steps of the open episode.
        number: counts episodes, from the seed of the last seeded reset on.
        limit: the steps after which an episode is cut; `None` in training, which keeps no score.
        score: that of an episode which has ended under a `limit`. The game then waits for a reset.
    """

    def __init__(self, env: Any) -> None:
        self.env = self.attributes = env
        self.seats: dict[Any, Seat] = {}
        self.limit: float | None = None
        self.score: Score | None = None
        self.number = 0

    def reset(self, seed: int | None) -> None:
        self.number, self.score = (self.number + 1 if seed is None else seed) % 2**31, None
        self._origin = seed, self._random_state() if seed is None else None
        self.length, self._taken = 0, collections.defaultdict[Any, list[Any]](list)
        self._returns, self._infos = dict[Any, float](), dict[Any, Any]()
        self._begin(seed)

    def step(self, replayed: Mapping[Any, Iterator[Any]] | None = None) -> None:
        """Each agent's next action comes from its seat, or else from `replayed`."""
        raise NotImplementedError

    def _begin(self, seed: int | None) -> None:
        """Reset the environment, and tell the seats."""
        raise NotImplementedError

    def _random_state(self) -> Any:
        raise NotImplementedError

    def _set_random_state(self, state: Any) -> None:
        raise NotImplementedError

    def _finish(self, was_cut: bool) -> None:
        if self.limit is None:
            self.reset(None)
        else:
            self.score = Score(self._returns, self._infos, self.length, was_cut)

    def journal(self) -> tuple[dict[str, Any], Mapping[Any, list[Any]]]:
        """How the open episode began, as JSON, and each agent's actions since."""
        seed, state = self._origin
        state = tree.map_structure(lambda x: np.asarray(x).tolist(), state)
        steps = self.length if self.length <= MAX_ACTIONS else None
        began = {"seed": seed, "random_state": state, "steps": steps, "number": self.number}
        return began, self._taken if steps else {}

    def replay(
        self, began: Mapping[str, Any], taken: Mapping[Any, list[Any]], clear: Callable[[], None]
    ) -> bool:
        """Take what `journal` gave, with `clear()` before each step. False if the episode ends."""
        if began["random_state"] is not None:
            self._set_random_state(began["random_state"])
        self.number = began.get("number", 0) - 1
        clear()
        self.reset(began["seed"])
        waiting = {agent: iter(own) for agent, own in taken.items()}
        for _ in range(began["steps"]):
            clear()
            self.step(waiting)
        return bool(self.length == began["steps"])


class SoloGame(Game):
    """A gymnasium environment. Its one agent acts at every step."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._call = functools.partial(call_method, env)

    def _begin(self, seed: int | None) -> None:
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and is_mapping(result[1])):
            raise DataError("The environment's reset() must return (obs, info), as in gymnasium.")
        self.seats[None].start(result[0], result[1], self._call)

    def step(self, replayed: Mapping[Any, Iterator[Any]] | None = None) -> None:
        seat = self.seats[None]
        action = seat.action() if replayed is None else next(replayed[None])
        self.length += 1
        if self.length <= MAX_ACTIONS:
            self._taken[None].append(action if type(action) is int else copy_of_action(action))
        result = self.env.step(action)
        try:
            obs, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            raise DataError(
                "The environment's step() must return (obs, reward, terminated, truncated, "
                "info), as in gymnasium."
            ) from None
        # This runs at every step, so it looks closely only when a type is not the usual one.
        if type(terminated) not in FLAGS or type(truncated) not in FLAGS:
            terminated, truncated = read_ends(terminated, truncated)
        seat.complete(obs, reward, (terminated, truncated), info, self._call)
        if self.limit is not None:
            self._returns[None] = self._returns.get(None, 0.0) + as_float(reward)
        if terminated or truncated or self.length == self.limit:
            self._infos[None] = {} if self.limit is None else copy_of_info(info)
            self._finish(was_cut=not (terminated or truncated))
            if self.score:  # Its lane cannot wait, and so acts in vain on the first observation.
                seat.mark(STARTS)

    def _random_state(self) -> Any:
        generator = getattr(self.env.unwrapped.np_random, "bit_generator", None)
        return generator and generator.state

    def _set_random_state(self, state: Any) -> None:
        self.env.unwrapped.np_random.bit_generator.state = state


def call_method(env: gym.Env[Any, Any], name: str) -> Any:
    """The result of a method of the environment or its wrappers; `None` if they have none."""
    return env.get_wrapper_attr(name)() if env.has_wrapper_attr(name) else None


def is_mapping(value: Any) -> bool:
    """Python is slow to check an abstract class, so the usual types are told apart first."""
    return type(value) is dict or (type(value) is not np.ndarray and isinstance(value, Mapping))


def copy_of_action(action: Any) -> Any:
    """An environment may change an array that it is given."""
    return action.copy() if type(action) is np.ndarray else copy.deepcopy(action)


def copy_of_info(info: Any) -> dict[Any, Any]:
    """An environment may use its dict and its arrays again. Other objects are not copied."""
    copied = {}
    for key, value in info.items() if is_mapping(info) else ():
        if isinstance(value, np.ndarray | list):
            value = value.copy()
        elif isinstance(value, Mapping):
            value = dict(value)
        copied[key] = value
    return copied


def as_float(reward: Any) -> float:
    try:
        return float(reward if type(reward) is float else np.asarray(reward, float).item())
    except (TypeError, ValueError):
        raise DataError(f"The reward from step() must be one number, and is {reward!r}.") from None


def read_ends(terminated: Any, truncated: Any) -> tuple[bool, bool]:
    return read_flag(terminated, "terminated"), read_flag(truncated, "truncated")


def read_flag(value: Any, field: str) -> bool:
    """Python's own `bool` would make `[False]` and `"False"` true."""
    if type(value) in FLAGS or value is None:
        return bool(value)
    with contextlib.suppress(ValueError):
        item = np.asarray(value).item()
        if isinstance(item, int | np.bool_) or (isinstance(item, float) and item in (0, 1)):
            return bool(item)
    raise DataError(f"{field} from step() must be one bool, and is {reprlib.repr(value)}.")


def for_agent(agent: Any, error: DataError) -> DataError:
    return error if agent is None else DataError(f"For the agent {agent!r}: {error}")
