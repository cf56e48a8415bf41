"""Random numbers that are a hash of a seed, and so are the same compiled and eager.

TensorFlow's stateless ops give different streams under XLA and compile to many kernels. This is
SplitMix64 (Steele, Lea and Flood 2014), which fuses into one.
"""

import math
import zlib
from typing import Any

import numpy as np
import tensorflow as tf

from hookrl.core.ops.run_time import run_time_number

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def stream_of(name: str) -> int:
    return zlib.crc32(name.encode()) & 0x7FFFFFFF


def make_seed(stream: Any, counter: Any) -> tf.Tensor:
    """The int32 seed, of shape `[2]`, of one use of a stream, or of the stream of that name."""
    stream = stream_of(stream) if isinstance(stream, str) else stream
    return tf.stack([run_time_number(stream, tf.int32), tf.cast(counter, tf.int32)])


def fold_seed(seed: tf.Tensor, index: int) -> tf.Tensor:
    """A seed that is independent of `seed` and of every other `index`."""
    # Not linear in the index, or folding by 1 then 2 would equal folding by 2 then 1.
    mask = zlib.crc32(str(index).encode()) & 0x7FFFFFFF
    return tf.bitwise.bitwise_xor(seed * [747796405, 1], [mask, 0])


def _mix(bits: tf.Tensor) -> tf.Tensor:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, None)):
        bits = tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, np.uint64(shift)))
        if factor is not None:
            bits *= np.uint64(factor)
    return bits


def _bits(shape: Any, seed: tf.Tensor, count: int) -> tf.Tensor:
    """Non-negative int64 values of `count` random bits."""
    stream, counter = tf.unstack(tf.cast(tf.cast(seed, tf.int64), tf.uint64), 2)
    key = _mix(stream * np.uint64(1 << 32) + counter)
    static = tf.get_static_value(tf.convert_to_tensor(shape, tf.int32))
    if static is not None:
        steps = np.arange(1, math.prod(static) + 1, dtype=np.uint64).reshape(static) * _GOLDEN
    else:
        index = tf.range(1, tf.cast(tf.reduce_prod(shape), tf.int64) + 1)
        steps = tf.reshape(tf.cast(index, tf.uint64), shape) * _GOLDEN
    return tf.cast(tf.bitwise.right_shift(_mix(key + steps), np.uint64(64 - count)), tf.int64)


def random_uniform(shape: Any, seed: tf.Tensor) -> tf.Tensor:
    """Uniform float32 values strictly between 0 and 1, the same in every execution mode."""
    return (tf.cast(_bits(shape, seed, 23), tf.float32) + 0.5) * 2.0**-23


def random_normal(shape: Any, seed: tf.Tensor) -> tf.Tensor:
    """Standard normal float32 values, the same in every execution mode up to rounding."""
    return math.sqrt(2.0) * tf.math.erfinv(2.0 * random_uniform(shape, seed) - 1.0)


def random_index(shape: Any, seed: tf.Tensor, limit: Any) -> tf.Tensor:
    """Uniform int64 values from 0 up to, but not including, `limit`."""
    unit = tf.cast(_bits(shape, seed, 52), tf.float64) * 2.0**-52
    return tf.cast(unit * tf.cast(limit, tf.float64), tf.int64)


def random_permutations(count: int, size: int, seed: tf.Tensor) -> tf.Tensor:
    """`count` rows, each a shuffle of the int64 numbers below `size`."""
    keys = tf.cast(_bits([count, size], seed, 30), tf.int32)
    return tf.cast(tf.argsort(keys, stable=True), tf.int64)
