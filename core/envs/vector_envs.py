"""Steps a gymnasium `VectorEnv`, and corrects the faults that those have."""

import contextlib
import functools
import multiprocessing.connection
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy as shallow_copy
from copy import deepcopy
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from hookrl.core.base.errors import DataError, HookRLError
from hookrl.core.base.interrupts import may_hang
from hookrl.core.batch.schema import InfoColumn
from hookrl.core.envs.env_worker import (
    copy_failed,
)
from hookrl.core.envs.games import (
    FILLER,
    STARTS,
    Score,
    as_float,
    call_method,
    copy_of_info,
    read_ends,
    read_flag,
)
from hookrl.core.envs.host_envs import HostEnvs
from hookrl.core.envs.wrappers import Attributes, SetAttribute, owner_of
from hookrl.core.spaces.agents import Agents


class VectorEnvs(HostEnvs):
    """With the `factory` that made it, it is owned, and is made anew if it loses a worker."""

    def __init__(self, env: Any, agents: Agents, factory: Callable[[], Any] | None) -> None:
        super().__init__([env], agents, env.num_envs, owned=factory is not None)
        self._env, self._factory, self._is_broken = env, factory, False
        self._calls = [functools.partial(self._call, index) for index in range(env.num_envs)]
        # Vector environments can share one metadata dict, so their own attribute comes first.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self._resetting = np.zeros(env.num_envs, bool)
        self._answers: dict[str, Any] = {}

    def _lost_copies(self) -> list[int]:
        """Those of an `AsyncVectorEnv` whose worker has raised or died."""
        root = self._env.unwrapped
        if not isinstance(root, gym.vector.AsyncVectorEnv):
            return []
        workers = enumerate(zip(root.parent_pipes, root.processes, strict=True))
        return [i for i, (pipe, process) in workers if pipe is None or not process.is_alive()]

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        root, columns, self._answers = self._env.unwrapped, self.lanes[0].info_columns, {}
        try:
            with _faithful_infos(root, columns), _faithful_steps(root, columns):
                yield
        except BaseException as error:
            # A call that was cut short leaves the pipes out of step.
            self._is_broken = isinstance(root, gym.vector.AsyncVectorEnv)
            if isinstance(error, EOFError | ConnectionError) and self._is_broken:
                multiprocessing.connection.wait([each.sentinel for each in root.processes], 1)
            if isinstance(error, Exception) and (lost := self._lost_copies()):
                raise copy_failed(lost[0], error) from error
            raise

    def _rows(self, obs: Any, info: Any) -> list[tuple[Any, Any]]:
        """Each copy's observation and info."""
        values = gym.vector.utils.iterate(self._env.observation_space, obs)
        return [(value, _own_info(info, index)) for index, value in enumerate(values)]

    def _call(self, index: int, name: str) -> Any:
        env: Any = self._env.unwrapped
        if name not in self._answers:
            has = hasattr(env, "call") and all(env.call("has_wrapper_attr", name))
            self._answers[name] = env.call(name) if has else [None] * self.num_envs
        return self._answers[name][index]

    def _reset(self, seeds: list[int]) -> None:
        if self._factory is not None and (self._is_broken or self._lost_copies()):
            self.close()
            self._env, self._is_broken = self._factory(), False
            self.local = [self._env]
        elif lost := self._lost_copies():
            raise HookRLError(
                f"The VectorEnv has lost the worker of copy {lost[0]}. Make a new one, or pass a "
                "function that makes it, so that it can be replaced."
            )
        seed = seeds[0]  # Not every VectorEnv takes a list. It gives its copies the next ones.
        self._resetting[:] = False
        self._totals, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        with self._guarded():
            for index, (obs, info) in enumerate(self._rows(*self._env.reset(seed=seed))):
                self.lanes[0].write_reset(index, obs, info, self._calls[index])

    @may_hang()
    def step(self) -> None:
        (arrays,) = self.lanes
        with self._guarded():
            ended = self._write(*self._env.step(arrays.spec.codecs.actions.batch(arrays.actions)))
        arrays.flags[ended] |= STARTS
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = ended & ~self._resetting
        elif self._mode is AutoresetMode.DISABLED and ended.any():
            with self._guarded():
                rows = self._rows(*self._env.reset(options={"reset_mask": ended}))
                for index in np.flatnonzero(ended).tolist():
                    arrays.write_reset(index, rows[index][0], rows[index][1], self._calls[index])

    def _write(self, obs: Any, rewards: Any, terminated: Any, truncated: Any, info: Any) -> Any:
        """Returns which copies' episodes ended."""
        (arrays,), rewards = self.lanes, self._for_each_copy(rewards)
        terminated = self._flags(self._for_each_copy(terminated), "terminated")
        truncated = self._flags(self._for_each_copy(truncated), "truncated")
        ended = terminated | truncated
        for index, (value, own_info) in enumerate(self._rows(obs, info)):
            call, ends = self._calls[index], (terminated[index], truncated[index])
            if self._resetting[index]:
                arrays.flags[index], arrays.rewards[index] = FILLER, 0
                arrays.write_reset(index, value, own_info, call)
                continue
            if ended[index] and self._mode is AutoresetMode.SAME_STEP:
                arrays.write_reset(index, value, own_info, call)
                value, own_info = own_info["final_obs"], own_info.get("final_info", {})
                if not terminated[index]:
                    self._refuse_late_methods(index, own_info)
            arrays.write_step(index, value, rewards[index], ends, own_info, call)
            if self.limit is not None:
                self._count(index, as_float(rewards[index]), ended[index], own_info)
        return ended

    def _count(self, index: int, reward: float, has_ended: bool, info: Any) -> None:
        self._totals[index] += reward
        self._lengths[index] += 1
        if has_ended or self._lengths[index] == self.limit:
            total, length = float(self._totals[index]), int(self._lengths[index])
            score = Score({None: total}, {None: copy_of_info(info)}, length, not has_ended)
            self.scores.setdefault(index, score)
            self._totals[index] = self._lengths[index] = 0

    def _refuse_late_methods(self, index: int, final_info: Any) -> None:
        """A copy that has been reset would answer for its next episode."""
        for key, column in self.lanes[0].info_columns.items():
            is_asked = column.method is not None and final_info.get(key) is None
            if is_asked and self._call(index, str(column.method)) is not None:
                raise DataError(
                    f"This VectorEnv resets a truncated copy before its {column.method}() can be "
                    f"called. Give the value as info[{key!r}], or use another autoreset mode."
                )

    def _flags(self, values: Any, field: str) -> Any:
        if values.dtype == bool and values.ndim == 1:
            return values
        if isinstance(self._env.unwrapped, gym.vector.AsyncVectorEnv) and values.ndim > 1:
            raise DataError(
                f"{field} from step() must be one bool for each copy, and is {values.tolist()}. "
                "An AsyncVectorEnv resets a copy that gives [False], so return a plain bool."
            )
        return np.array([read_flag(value, field) for value in values])

    def _for_each_copy(self, field: Any) -> Any:
        array = np.asarray(field)
        return np.repeat(array, self.num_envs) if array.size == 1 else array

    def ask(self, requests: list[Any]) -> Sequence[Any]:
        env, first = self._env.unwrapped, requests[0]
        owner = owner_of(self._env, first.name)
        if isinstance(owner, gym.vector.VectorWrapper) and not hasattr(env, first.name):
            return self._ask_wrapper(owner, requests)
        if not hasattr(env, "call"):
            raise HookRLError(f"{type(env).__name__} has no single copies to call or to change.")
        if isinstance(first, SetAttribute):
            env.set_attr(first.name, [request.value for request in requests])
            return []
        return list(env.call(first.name, *first.args, **first.kwargs))

    def _ask_wrapper(self, wrapper: Any, requests: list[Any]) -> Sequence[Any]:
        """It has one attribute for all copies."""
        first = requests[0]
        if isinstance(first, SetAttribute) and not all(
            np.array_equal(each.value, first.value) for each in requests
        ):
            raise DataError(
                f"{type(wrapper).__name__} has one {first.name} for all copies, so give set_attr "
                "one value."
            )
        return [first(Attributes(wrapper))] * self.num_envs

    def close(self) -> None:
        if self.owned and (self._is_broken or self._lost_copies()):
            for process in self._env.unwrapped.processes:
                process.kill()
            self._env.unwrapped.closed = True  # Closing would wait for their answers.
        elif self.owned:
            self._env.close()


def _own_info(info: Any, index: int) -> Any:
    """One copy's part of a list of infos, or of gymnasium's dict of arrays and masks."""
    if isinstance(info, list | tuple):
        return info[index]
    return _OwnInfo(info, index) if isinstance(info, Mapping) and info else {}


class _OwnInfo(Mapping[str, Any]):
    """Looks only at the keys that are asked for, as others need not have a value for each copy."""

    def __init__(self, info: Mapping[str, Any], index: int) -> None:
        self._info, self._index = info, index

    def __getitem__(self, name: str) -> Any:
        if f"_{name}" in self._info and not self._info[f"_{name}"][self._index]:
            raise KeyError(name)
        value = self._info[name]
        return _OwnInfo(value, self._index) if isinstance(value, Mapping) else value[self._index]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._info if not str(name).startswith("_") and self._has(name))

    def _has(self, name: str) -> bool:
        try:
            self[name]
        except (KeyError, IndexError, TypeError):
            return False
        return True

    def __len__(self) -> int:
        return sum(1 for _ in self)


@contextlib.contextmanager
def _faithful_infos(root: Any, keys: Iterable[str]) -> Iterator[None]:
    """Mend two faults of gymnasium's `_add_info`, through which every copy's info passes.

    It gives all copies the dtype of the first, so that a 0 turns a later 0.7 into 0. And it keeps
    the last observation by reference, which a reset overwrites if the environment reuses it.
    """
    add_info = root._add_info  # noqa: SLF001

    def add_faithfully(infos: Any, info: Any, index: int) -> Any:
        info = dict(info)
        for key in keys:
            if isinstance(info.get(key), int | np.number | np.bool_ | np.ndarray):
                info[key] = np.asarray(info[key], float)
        if "final_obs" in info:
            info["final_obs"] = deepcopy(info["final_obs"])
        return add_info(infos, info, index)

    vars(root)["_add_info"] = add_faithfully
    try:
        yield
    finally:
        del vars(root)["_add_info"]


@contextlib.contextmanager
def _faithful_steps(root: Any, columns: Mapping[str, InfoColumn]) -> Iterator[None]:
    """Meanwhile the copies of a `SyncVectorEnv` are stepped through `_FaithfulCopy`."""
    if not isinstance(root, gym.vector.SyncVectorEnv):
        yield
        return
    copies = root.envs
    root.envs = cast(Any, [_FaithfulCopy(env, columns) for env in copies])
    try:
        yield
    finally:
        root.envs = copies


class _FaithfulCopy:
    """gymnasium stores `[False]` as true, and may reset a copy before its methods are called."""

    def __init__(self, env: Any, columns: Mapping[str, InfoColumn]) -> None:
        self._env, self._columns = env, columns

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self._env.step(action)
        flags = read_ends(terminated, truncated)
        for key, column in self._columns.items() if flags[1] else ():
            if column.method is not None and info.get(key) is None:
                info = {**info, key: shallow_copy(call_method(self._env, column.method))}
        return obs, reward, *flags, info
