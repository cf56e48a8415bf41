"""Between a policy and an environment: the one place where actions change their units."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf
import tree
from gymnasium import spaces
from gymnasium.wrappers.utils import RunningMeanStd

from hookrl.core.base.errors import DataError
from hookrl.core.ops.nests import path_name
from hookrl.core.ops.transforms import index_counts, space_structure
from hookrl.core.spaces.padding import Limits, ObservationReader
from hookrl.core.spaces.reader import SpaceReader, leaf_spaces


class ActionCodec:
    """The policy's units are indices from 0 and, if `normalize`, ±1 for bounded `Box` elements."""

    def __init__(self, space: spaces.Space[Any], normalize: bool) -> None:
        self.reader = SpaceReader(space, "actions", lambda x: tf.TensorSpec(x.shape, x.dtype))
        self._leaves = [_Leaf(leaf, normalize) for leaf in leaf_spaces(space)]
        self._is_one_index = isinstance(space, spaces.Discrete)
        self.policy_space = tree.unflatten_as(
            space_structure(space), [leaf.policy_space for leaf in self._leaves]
        )
        self.specs = self.reader.nest([leaf.spec for leaf in self._leaves])

    def conform(self, actions: Any, name: str) -> Any:
        """What a hook returned, with the dtypes and shapes of the policy's units."""
        return self.reader.nest(
            [tf.cast(x, leaf.spec.dtype) for leaf, x in self._zip(actions, name)]
        )

    def indices_exist(self, actions: Any) -> tf.Tensor:
        """Whether every discrete action is in range; clipping one would hide a mistake."""
        fine = [
            tf.reduce_all(tf.cast(leaf.clip(leaf.to_env(x)), tf.int64) == leaf.to_env(x))
            for leaf, x in self._zip(actions)
            if x.dtype.is_integer
        ]
        return tf.reduce_all([True, *fine])

    def to_env(self, actions: Any) -> Any:
        """Policy actions, scaled and clipped to the space, in its dtypes."""
        return self.clip(self.reader.nest([leaf.to_env(x) for leaf, x in self._zip(actions)]))

    def clip(self, env_actions: Any, name: str = "actions") -> Any:
        """Actions in the environment's units, forced into the space."""
        return self.reader.nest([leaf.clip(x) for leaf, x in self._zip(env_actions, name)])

    def to_policy(self, env_actions: Any) -> Any:
        """The opposite of `to_env`, for tensors with any leading axes."""
        pairs = zip(self._leaves, tree.flatten_up_to(self.specs, env_actions), strict=True)
        return self.reader.nest([leaf.to_policy(tf.convert_to_tensor(x)) for leaf, x in pairs])

    def from_env(self, env_actions: Any, name: str = "actions") -> Any:
        """A user's batch of actions, checked against the space, as arrays in the policy's units."""
        wide = SpaceReader(self.reader.space, name, lambda x: tf.TensorSpec(x.shape, tf.float64))
        arrays = wide.arrays(env_actions, batched=True)
        for path, leaf, array in zip(wide.paths, self._leaves, arrays, strict=True):
            if (rows := np.argwhere(leaf.outside(array))).size:
                raise DataError(
                    f"{path_name(name, path)} is {array[rows[0][0]]} in row {rows[0][0]}, "
                    f"which is outside {leaf.space}."
                )
        return wide.nest([leaf.from_env(x) for leaf, x in zip(self._leaves, arrays, strict=True)])

    def row(self, leaves: list[Any], index: int) -> Any:
        """One action of a NumPy batch, as a value of the space that shares no memory with it."""
        if self._is_one_index:  # Environments check a Python int faster than a NumPy one.
            return leaves[0].item(index)
        if self.reader.paths == [()]:
            return self._leaves[0].value(leaves[0][index])
        pairs = zip(self._leaves, leaves, strict=True)
        return self.reader.nest([leaf.value(x[index]) for leaf, x in pairs])

    def value(self, action: Any) -> Any:
        """Like `row`, for one action that is a nest of NumPy values."""
        if self.reader.paths == [()]:
            return self._leaves[0].value(action)
        return self.row([x[None] for x in tree.flatten(action)], 0)

    def batch(self, leaves: list[Any]) -> Any:
        """Like `row`, for the whole batch."""
        pairs = zip(self._leaves, leaves, strict=True)
        return self.reader.nest([x.astype(leaf.space.dtype) for leaf, x in pairs])

    def _zip(self, actions: Any, name: str = "actions") -> list[tuple["_Leaf", tf.Tensor]]:
        try:
            parts = tree.flatten_up_to(self.specs, actions)
        except (TypeError, ValueError) as error:
            raise DataError(f"{name} must have the structure of {self.reader.space}.") from error
        pairs = list(zip(self._leaves, map(tf.convert_to_tensor, parts), strict=True))
        for leaf, x in pairs:
            if not x.shape.is_compatible_with([None, *leaf.spec.shape]):
                raise DataError(
                    f"{name} has shape {x.shape}, and {leaf.space} needs "
                    f"{('batch', *leaf.spec.shape)}."
                )
        return pairs


class _Leaf:
    def __init__(self, space: Any, normalize: bool) -> None:
        self.space = space
        self._continuous = isinstance(space, spaces.Box)
        self._single = isinstance(space, spaces.Discrete)
        self.spec = tf.TensorSpec(space.shape, tf.float32 if self._continuous else tf.int32)
        self._scale: Any = 1
        self.policy_space: Any = space
        if self._continuous:
            self._low, self._high = space.low, space.high
            low, high = space.low.astype(np.float64), space.high.astype(np.float64)
            # Bounds such as ±float32.max are how environments often spell "unbounded".
            bounded = (np.abs(low) < 1e18) & (np.abs(high) < 1e18)
            low, high = np.where(low > -1e18, low, -np.inf), np.where(high < 1e18, high, np.inf)
            scaled = bounded & normalize
            first, last = np.where(scaled, low, -1.0), np.where(scaled, high, 1.0)
            self._offset = (first + last) / 2
            self._scale = np.where(last > first, (last - first) / 2, 1.0)
            self.policy_space = spaces.Box(
                np.where(scaled, -1, low).astype(np.float32),
                np.where(scaled, 1, high).astype(np.float32),
            )
        elif isinstance(space, spaces.MultiBinary):
            self._offset, self._low, self._high = 0, 0, 1
        else:
            sizes = index_counts(space)
            self._offset = self._low = space.start
            self._high = space.start + (sizes - 1)
            self.policy_space = (spaces.Discrete if self._single else spaces.MultiDiscrete)(sizes)

    def value(self, x: Any) -> Any:
        return x if self._single else np.array(x, self.space.dtype)

    def to_env(self, x: tf.Tensor) -> tf.Tensor:
        if not self._continuous:
            return tf.cast(x, tf.int64) + np.asarray(self._offset, np.int64)
        return x * np.asarray(self._scale, np.float32) + np.asarray(self._offset, np.float32)

    def to_policy(self, x: tf.Tensor) -> tf.Tensor:
        offset, scale = (np.asarray(each, np.float64) for each in (self._offset, self._scale))
        return tf.cast((tf.cast(self.clip(x), tf.float64) - offset) / scale, self.spec.dtype)

    def clip(self, x: tf.Tensor) -> tf.Tensor:
        dtype = np.dtype(self.space.dtype)
        wide: Any = np.float64 if dtype == np.float64 else np.float32
        if dtype.kind != "f":
            if x.dtype.is_floating:
                x = tf.round(tf.minimum(tf.maximum(tf.cast(x, tf.float32), -1e18), 1e18))
            wide = np.int64
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(np.int64)
        low = np.maximum(np.asarray(self._low, object), limits.min)
        high = np.minimum(np.asarray(self._high, object), limits.max)
        low, high = np.asarray(low, wide), np.asarray(high, wide)
        if wide is np.float64 and x.dtype == tf.float32:
            # LiteRT cannot clip float64, so use float32 bounds that lie inside, if there are any.
            inner = _float32_towards(low, np.inf), _float32_towards(high, -np.inf)
            if (inner[0] <= inner[1]).all():
                low, high = inner
        x = tf.minimum(tf.maximum(tf.cast(x, low.dtype), low), high)
        return tf.cast(x, dtype)

    def outside(self, array: Any) -> Any:
        low, high = np.asarray(self._low, np.float64), np.asarray(self._high, np.float64)
        slack = 1e-6 * np.maximum(1.0, np.abs(array))
        outside = (array < low - slack) | (array > high + slack)
        return outside if self._continuous else outside | (array != np.round(array))

    def from_env(self, array: Any) -> Any:
        return ((array - self._offset) / self._scale).astype(self.spec.dtype.as_numpy_dtype)


def _float32_towards(bound: Any, direction: float) -> Any:
    """The nearest float32 that is not beyond a bound, on the side of `direction`."""
    limits = np.finfo(np.float32)
    near = np.clip(bound, limits.min, limits.max).astype(np.float32)
    beyond = near < bound if direction > 0 else near > bound
    with np.errstate(over="ignore"):
        return np.where(beyond, np.nextafter(near, np.float32(direction)), near)


class Codecs(NamedTuple):
    """Reads a policy's observations, and codes its actions.

    Attributes:
        statistics: those of the normalising wrappers that it was last trained under, by name.
    """

    observations: ObservationReader
    actions: ActionCodec
    statistics: dict[str, RunningMeanStd]

    @classmethod
    def of(cls, observation_space: Any, action_space: Any, config: Any = None) -> Self:
        limits = config and Limits.of(config.model, action_space)
        actions = ActionCodec(action_space, config is None or config.normalize_actions)
        return cls(ObservationReader(observation_space, limits), actions, {})

    @property
    def observation_space(self) -> spaces.Space[Any]:
        declared: spaces.Space[Any] = self.observations.declared
        return declared

    @property
    def action_space(self) -> spaces.Space[Any]:
        return self.actions.reader.space

    @property
    def spaces(self) -> tuple[Any, Any]:
        return self.observation_space, self.action_space

    def statistics_to_json(self) -> dict[str, Any]:
        return {
            name: {
                "mean": np.asarray(each.mean).tolist(),
                "var": np.asarray(each.var).tolist(),
                "count": float(each.count),
                "dtype": str(each.mean.dtype),
            }
            for name, each in self.statistics.items()
        }

    def restore_statistics(self, saved: Mapping[str, Any]) -> None:
        for name, data in saved.items():
            each = RunningMeanStd(data["count"])  # type: ignore[no-untyped-call]
            each.mean, each.var = (np.array(data[key], data["dtype"]) for key in ("mean", "var"))
            self.statistics[name] = each
