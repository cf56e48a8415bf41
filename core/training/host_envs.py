"""Steps gymnasium environments, and writes what they return into arrays that the graph reads."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from hookrl.core.base.errors import DataError
from hookrl.core.data.batch import NEXT
from hookrl.core.graph.engine import Engine
from hookrl.core.training.journal import Journal
from hookrl.core.training.step_arrays import FILLER, TERMINATED, TRUNCATED, StepArrays


class HostEnvs:
    """Some copies of an environment that reset themselves, and write into `StepArrays`."""

    # The objects under any wrappers.
    roots: list[Any]

    def __init__(
        self, num_envs: int, observation_space: Any, action_space: Any, owned: bool
    ) -> None:
        self.num_envs, self.owned = num_envs, owned
        self.observation_space, self.action_space = observation_space, action_space

    def bind(self, engine: Engine, arrays: StepArrays) -> None:
        self._engine, self.arrays = engine, arrays

    def reset(self, seeds: list[int]) -> None:
        raise NotImplementedError

    def step(self, actions: list[Any]) -> None:
        """Take the leaves of a batch of actions, whose memory the caller will use again."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class EnvList(HostEnvs):
    """Plain environments, stepped in turn."""

    def __init__(self, envs: list[gym.Env[Any, Any]], owned: bool) -> None:
        super().__init__(len(envs), envs[0].observation_space, envs[0].action_space, owned)
        self.envs = envs
        self.roots = [env.unwrapped for env in envs]
        self.journals = [Journal(None, None, None) for _ in envs]
        self._discrete = isinstance(self.action_space, gym.spaces.Discrete)

    def reset(self, seeds: list[int]) -> None:
        for index, seed in enumerate(seeds):
            self._reset(index, seed)

    def _reset(self, index: int, seed: int | None = None) -> None:
        self.journals[index] = Journal.before_reset(self.envs[index], seed)
        result = self.envs[index].reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise DataError("The environment's reset() must return (obs, info), as in gymnasium.")
        self.arrays.write_first(index, *result, self._caller(index))

    def _caller(self, index: int) -> Callable[[str], Any]:
        env = self.envs[index]
        return lambda name: env.get_wrapper_attr(name)() if env.has_wrapper_attr(name) else None

    def action(self, leaves: list[Any], row: int) -> Any:
        """One action of a batch. Environments check a Python int faster than a NumPy one."""
        return leaves[0].item(row) if self._discrete else self._engine.actions.row(leaves, row)

    def step(self, actions: list[Any]) -> None:
        arrays = self.arrays
        for index, env in enumerate(self.envs):
            action = self.action(actions, index)
            # The environment may change an array that it is given.
            self.journals[index].add(action if self._discrete else self.action(actions, index))
            result = env.step(action)
            if len(result) != 5:
                raise DataError(
                    "The environment's step() must return (obs, reward, terminated, truncated, "
                    "info), as in gymnasium."
                )
            obs, arrays.rewards[index], terminated, truncated, info = result
            arrays.write_new_obs(index, obs)
            ended = (TERMINATED if terminated else 0) | (TRUNCATED if truncated else 0)
            arrays.flags[index] = ended
            if arrays.reads_info:
                arrays.write_info(NEXT, index, info, self._caller(index))
            if ended:
                self._reset(index)

    def close(self) -> None:
        for env in self.envs if self.owned else ():
            env.close()


class VectorEnvs(HostEnvs):
    """A gymnasium `VectorEnv` in any of its autoreset modes."""

    def __init__(self, env: gym.vector.VectorEnv[Any, Any, Any], owned: bool) -> None:
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space, owned)
        self._env, self.roots = env, [env.unwrapped]
        modes = gym.vector.AutoresetMode
        # Vector environments can share one metadata dict, so their own attribute comes first.
        declared = env.metadata.get("autoreset_mode", modes.NEXT_STEP)
        self._mode = modes(getattr(env.unwrapped, "autoreset_mode", declared))
        self._resetting = np.zeros(env.num_envs, bool)

    def _rows(self, obs: Any, info: Mapping[str, Any]) -> list[tuple[Any, dict[str, Any], Any]]:
        """Each environment's observation, info, and a way to call its methods."""
        answers: dict[str, Any] = {}

        def row(index: int, value: Any) -> Any:
            def call(name: str) -> Any:
                env: Any = self._env.unwrapped
                if name not in answers:
                    has = hasattr(env, "call") and all(env.call("has_wrapper_attr", name))
                    answers[name] = env.call(name) if has else [None] * self.num_envs
                return answers[name][index]

            return value, self._info(info, index), call

        values = gym.vector.utils.iterate(self._env.observation_space, obs)
        return [row(index, value) for index, value in enumerate(values)]

    def _info(self, info: Mapping[str, Any], index: int) -> dict[str, Any]:
        present = [name for name in self._engine.schema.info if name in info]
        return {n: info[n][index] for n in present if f"_{n}" not in info or info[f"_{n}"][index]}

    def reset(self, seeds: list[int]) -> None:
        self._resetting[:] = False
        # One seed, as not every VectorEnv takes a list.
        for index, row in enumerate(self._rows(*self._env.reset(seed=seeds[0]))):
            self.arrays.write_first(index, *row)

    def step(self, actions: list[Any]) -> None:
        arrays, modes = self.arrays, gym.vector.AutoresetMode
        batch = self._engine.actions.batch(actions)
        obs, arrays.rewards[:], terminated, truncated, info = self._env.step(batch)
        ended = np.logical_or(terminated, truncated)
        arrays.flags[:] = np.where(terminated, TERMINATED, 0) | np.where(truncated, TRUNCATED, 0)
        for index, (value, own_info, call) in enumerate(self._rows(obs, info)):
            if self._resetting[index]:
                arrays.flags[index] = FILLER
                arrays.write_first(index, value, own_info, call)
                continue
            if ended[index] and self._mode is modes.SAME_STEP:
                arrays.write_first(index, value, own_info, call)
                value = info["final_obs"][index]
                own_info = self._info(info.get("final_info", {}), index)
            arrays.write_new_obs(index, value)
            arrays.write_info(NEXT, index, own_info, call)
        if self._mode is modes.NEXT_STEP:
            self._resetting = ended & ~self._resetting
        elif self._mode is modes.DISABLED and ended.any():
            rows = self._rows(*self._env.reset(options={"reset_mask": ended}))
            for index in np.flatnonzero(ended).tolist():
                arrays.write_first(index, *rows[index])

    def close(self) -> None:
        if self.owned:
            self._env.close()
