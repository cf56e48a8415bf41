"""Environments that are written as tensor functions, and so run inside the compiled loop."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import tensorflow as tf
import tree

from hookrl.core.xla.compiling import Compiled


class TensorEnv:
    """Many copies of an environment as pure functions of tensors. Pass an instance to `train`.

    A state is a nest of tensors with one row for each copy. hookrl keeps it, resets the copies
    whose episodes end, and applies the time limit. `num_envs` sets the number of copies.

    Attributes:
        observation_space: the space of one copy's observation.
        action_space: the space of one copy's action.
        max_episode_steps: episodes are truncated at this length; `None` for never.
    """

    observation_space: gym.spaces.Space[Any]
    action_space: gym.spaces.Space[Any]
    max_episode_steps: int | None = None

    def reset(self, count: int, seed: tf.Tensor) -> Any:
        """The first states of `count` episodes, drawn from a stateless seed."""
        raise NotImplementedError

    def observe(self, state: Any) -> Any:
        """The states' observations. By default they are the states."""
        return state

    def step(self, state: Any, actions: Any, seed: tf.Tensor) -> tuple[Any, tf.Tensor, tf.Tensor]:
        """`(state, rewards, terminateds)` after actions in the action space's units and dtype."""
        raise NotImplementedError


def gymnasium_factory(env: TensorEnv) -> Callable[[], gym.Env[Any, Any]]:
    """Makes single copies that are stepped from Python, for evaluation."""

    def reset(seed: tf.Tensor) -> Any:
        state = env.reset(1, seed)
        return state, env.observe(state)

    def step(state: Any, actions: Any, seed: tf.Tensor) -> Any:
        state, rewards, terminateds = env.step(state, actions, seed)
        return state, (env.observe(state), rewards, terminateds)

    functions = [Compiled(function, eager=False, jit=True) for function in (reset, step)]

    def make() -> gym.Env[Any, Any]:
        one, limit = _OneCopy(env, *functions), env.max_episode_steps
        return gym.wrappers.TimeLimit(one, int(limit)) if limit else one

    return make


class _OneCopy(gym.Env[Any, Any]):
    def __init__(self, env: TensorEnv, reset: Compiled, step: Compiled) -> None:
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._reset, self._step = reset, step

    def _seed(self) -> tf.Tensor:
        return tf.constant(self.np_random.integers(2**31, size=2, dtype=np.int32))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, obs = self._reset(self._seed())
        return tree.map_structure(lambda x: x.numpy()[0], obs), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = tree.map_structure(lambda x: tf.constant(np.asarray(x)[None]), action)
        self._state, returned = self._step(self._state, actions, self._seed())
        obs, reward, terminated = tree.map_structure(lambda x: x.numpy()[0], returned)
        return obs, float(reward), bool(terminated), False, {}
