"""Encodings of observations, actions and values."""

import math
from typing import Any

import numpy as np
import tensorflow as tf
import tree
from gymnasium import spaces

from hookrl.core.base.errors import SpaceError
from hookrl.core.config.values import Schedule, course_of
from hookrl.core.ops.run_time import run_time_number


def select(values: Any, indices: Any) -> tf.Tensor:
    """Each row's element at that row's index along the last axis.

    `indices` has the shape of `values` without that axis, or broadcasts to it. So for values of
    the shape `[rows, networks, actions]`, pass `actions[:, None]`.
    """
    values = tf.convert_to_tensor(values)
    chosen = tf.cast(indices, tf.int32)[..., None] == tf.range(tf.shape(values)[-1])
    return tf.reduce_sum(tf.where(chosen, values, tf.zeros_like(values)), -1)


def reshape_tail(x: tf.Tensor, rank: int, shape: Any) -> tf.Tensor:
    """`x` with its last `rank` axes reshaped to `shape`."""
    kept = x.shape.rank - rank
    if x.shape[kept:] == tuple(shape):
        return x
    return tf.reshape(x, [*dimensions(x)[:kept], *shape])


def dimensions(x: tf.Tensor) -> list[Any]:
    """The shape of `x`, with a Python int for each axis whose length is known."""
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]


def index_counts(space: Any) -> Any:
    """How many values each element of a `Discrete` or `MultiDiscrete` space can take."""
    return space.n if isinstance(space, spaces.Discrete) else space.nvec


def one_hot(x: Any, space: spaces.Space[Any]) -> tf.Tensor:
    """Values of a `Discrete` or `MultiDiscrete` space, one-hot and joined along the last axis."""
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        raise SpaceError(f"one_hot needs a Discrete or MultiDiscrete space, got {space}.")
    sizes = np.ravel(index_counts(space))
    index = tf.cast(x, tf.int32) - np.asarray(space.start, np.int32)
    parts = tf.unstack(reshape_tail(index, len(space.shape or ()), [len(sizes)]), axis=-1)
    return tf.concat([tf.one_hot(part, int(n)) for part, n in zip(parts, sizes, strict=True)], -1)


def space_structure(space: Any) -> Any:
    """A space as plain dicts and tuples of its leaf spaces."""
    if isinstance(space, spaces.Dict | dict):
        return {key: space_structure(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple | tuple | list):
        return tuple(space_structure(part) for part in space)
    return space


def flatten_inputs_to_1d_tensor(
    inputs: Any, spaces_struct: Any = None, time_axis: bool = False
) -> tf.Tensor:
    """A nest of `[batch, ...]` tensors as one float32 `[batch, n]`, with dict keys sorted.

    With `spaces_struct` (a space or a nest of them), discrete parts are one-hot. With `time_axis`
    the shapes are `[batch, time, ...]` and `[batch, time, n]`.
    """
    leaves = tree.flatten(inputs)
    known = tree.flatten(space_structure(spaces_struct)) if spaces_struct is not None else None
    parts = []
    for leaf, space in zip(leaves, known or [None] * len(leaves), strict=True):
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            leaf = one_hot(leaf, space)
        leaf = tf.cast(leaf, tf.float32)
        tail = leaf.shape[2 if time_axis else 1 :]
        parts.append(reshape_tail(leaf, len(tail), [math.prod(tail)]))
    return tf.concat(parts, -1)


def symlog(x: Any) -> tf.Tensor:
    """`sign(x) · log(1 + |x|)` (Hafner et al. 2023), with gradient 1 at 0."""
    sign, size = _sign_and_size(x)
    return sign * tf.math.log1p(size)


def inverse_symlog(y: Any) -> tf.Tensor:
    """`sign(y) · (exp(|y|) − 1)`, with gradient 1 at 0."""
    sign, size = _sign_and_size(y)
    return sign * tf.math.expm1(size)


def _sign_and_size(x: Any) -> tuple[tf.Tensor, tf.Tensor]:
    x = tf.convert_to_tensor(x, dtype_hint=tf.float32)
    # tf.sign and tf.abs would each zero the gradient at 0.
    sign = tf.where(x < 0, -tf.ones_like(x), tf.ones_like(x))
    return sign, sign * x


def two_hot(
    value: Any, num_buckets: int = 255, lower_bound: float = -20.0, upper_bound: float = 20.0
) -> tf.Tensor:
    """Weights on evenly spaced buckets, along a new last axis, whose mean is the clipped value."""
    scale = (num_buckets - 1) / (upper_bound - lower_bound)
    position = (tf.cast(value, tf.float32) - lower_bound) * scale
    position = tf.clip_by_value(position, 0.0, num_buckets - 1.0)
    return tf.nn.relu(1.0 - tf.abs(position[..., None] - tf.range(num_buckets, dtype=tf.float32)))


def zero_logps_from_actions(actions: Any) -> tf.Tensor:
    """A float32 zero for each row of a nest of actions: the log-probability of a sure choice."""
    return tf.zeros(dimensions(tf.convert_to_tensor(tree.flatten(actions)[0]))[:1])


def schedule_value(schedule: Schedule, timestep: Any) -> tf.Tensor:
    """A schedule's float32 value at a timestep."""
    points, exponential = course_of(schedule)
    times = [run_time_number(time, tf.int64) for time, _ in points]
    levels = [run_time_number(math.log(level) if exponential else level) for _, level in points]
    timestep, value = tf.cast(timestep, tf.int64), levels[0]
    for start, end, level in zip(times, times[1:], levels[1:], strict=False):
        share = tf.cast(timestep - start, tf.float32) / tf.cast(end - start, tf.float32)
        share = tf.clip_by_value(share, 0.0, 1.0)
        # A select, so that a final value of 0 is exactly 0 whatever the rounding.
        value = tf.where(timestep >= end, level, value + share * (level - value))
    return tf.exp(value) if exponential else value
