"""Environments that are written as tensor functions, and so run inside the compiled loop."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import tensorflow as tf
import tree

from hookrl.core.base.errors import DataError, HookRLError
from hookrl.core.envs.lanes import Lanes, Outcome
from hookrl.core.envs.step_arrays import LaneSpec, LeafCheck
from hookrl.core.ops.nests import batch_specs, by_path, path_name, where_rows
from hookrl.core.ops.random import fold_seed
from hookrl.core.ops.variables import state_variable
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


class _Extremes:
    """The lowest, the highest and the least whole values of a leaf stand for all in its check."""

    def __init__(self, check: LeafCheck) -> None:
        self._check = check
        start = np.reshape([np.inf, -np.inf, np.nan], [3, *[1] * len(check.shape)])
        self._values = tf.Variable(start * np.ones(check.shape), trainable=False)
        self._dtype: Any = None

    def add(self, rows: tf.Tensor, terminateds: tf.Tensor) -> None:
        """Nothing is chosen after a termination, so those rows may leave their space."""
        if np.dtype(rows.dtype.as_numpy_dtype) in self._check.trusted:
            return
        self._dtype, rows = rows.dtype.as_numpy_dtype, tf.cast(rows, tf.float64)
        lowest, highest, fraction = tf.unstack(self._values)
        lowest = tf.minimum(lowest, tf.reduce_min(where_rows(terminateds, lowest[None], rows), 0))
        highest = tf.maximum(
            highest, tf.reduce_max(where_rows(terminateds, highest[None], rows), 0)
        )
        found = tf.reduce_min(tf.where(rows == tf.round(rows), tf.float64.max, rows), 0)
        fraction = tf.where(found < tf.float64.max, found, fraction)
        self._values.assign(tf.stack([lowest, highest, fraction]))

    def look(self) -> None:
        if self._dtype is not None:
            lowest, highest, fraction = self._values.numpy()
            if np.isfinite(lowest).all():
                rows = [lowest, highest, np.where(np.isnan(fraction), lowest, fraction)]
                self._check.look(np.array(rows, self._dtype))


class TensorLanes(Lanes):
    """`step_seed()` gives the seed of the step that is being taken."""

    def __init__(self, spec: LaneSpec, env: TensorEnv, step_seed: Callable[[], tf.Tensor]) -> None:
        if spec.schema.info:
            raise HookRLError(
                f"A hook needs info[{next(iter(spec.schema.info))!r}], and a TensorEnv has no "
                "info. Put it in the observation."
            )
        super().__init__(spec)
        self._env, self._step_seed = env, step_seed
        self._extremes = [_Extremes(check) for check in self.check.leaves]
        first = self._first(tf.zeros([2], tf.int32))
        self._kept = tree.map_structure(state_variable, first)
        state, steps = self._kept
        self.variables = {**by_path("state", state), "steps": steps}

    def _first(self, seed: tf.Tensor) -> tuple[Any, tf.Tensor]:
        return self._env.reset(self.count, seed), tf.zeros([self.count], tf.int32)

    def _keep(self, values: tuple[Any, tf.Tensor]) -> None:
        tree.map_structure(lambda variable, value: variable.assign(value), self._kept, values)

    def _checked(self, name: str, values: Any, specs: Any) -> Any:
        def check(path: Any, spec: tf.TensorSpec, value: Any) -> tf.Tensor:
            if (value := tf.cast(value, spec.dtype)).shape != spec.shape:
                where = f"{type(self._env).__name__}'s {path_name(name, path)}"
                raise DataError(f"{where} has shape {value.shape}, and must have {spec.shape}.")
            return value

        specs = batch_specs(specs, self.count)
        return tree.map_structure_with_path_up_to(specs, check, specs, values)

    def _observe(self, state: Any, terminateds: Any = False) -> Any:
        obs, specs = self._env.observe(state), self.spec.codecs.observations.specs
        checked = self._checked("obs", obs, specs)
        leaves = tree.flatten_up_to(specs, obs, check_types=False)
        for extremes, leaf in zip(self._extremes, leaves, strict=True):
            extremes.add(tf.convert_to_tensor(leaf), tf.broadcast_to(terminateds, [self.count]))
        return checked

    def look(self) -> None:
        for extremes in self._extremes:
            extremes.look()

    def reset(self, seeds: list[int]) -> dict[str, list[Any]]:
        first = self._first(tf.constant([seeds[0], 0]))
        self._keep(first)
        return {"obs": tree.flatten(self._observe(first[0]))}

    def receive(self, actions: Any) -> Outcome:
        seed, limit = self._step_seed(), self._env.max_episode_steps
        state, steps = tree.map_structure(tf.convert_to_tensor, self._kept)
        state, rewards, terminateds = self._env.step(state, actions, fold_seed(seed, 0))
        first = self._first(fold_seed(seed, 1))
        terminateds = self._checked("terminateds", terminateds, tf.TensorSpec([], tf.bool))
        columns = {
            "obs": self._observe(first[0]),
            "new_obs": self._observe(state, terminateds),
            "rewards": self._checked("rewards", rewards, tf.TensorSpec([])),
            "terminateds": terminateds,
            "truncateds": steps + 1 >= limit if limit else tf.zeros([self.count], tf.bool),
        }
        ended = columns["terminateds"] | columns["truncateds"]
        self._keep(where_rows(ended, first, (state, steps + 1)))
        return Outcome(columns, tf.ones([self.count], tf.bool), ended, tf.constant(False))
