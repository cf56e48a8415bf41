"""Variables for the state of training, which XLA can read on any device."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from hookrl.core.ops.devices import is_on_cpu


def state_variable(value: Any) -> Any:
    """A variable that is never trained."""
    value = tf.convert_to_tensor(value)
    if value.dtype == tf.int32 and not is_on_cpu():
        return Int32Variable(value)
    return tf.Variable(value, trainable=False)


def zero_variable(shape: Sequence[int], dtype: tf.DType) -> Any:
    return state_variable(tf.zeros(shape, dtype))


class Int32Variable:
    """Keeps its bits as float32. TensorFlow leaves int32 on the host, where a GPU cannot read."""

    dtype = tf.int32

    def __init__(self, value: tf.Tensor) -> None:
        self._bits = tf.Variable(self._as_bits(value), trainable=False)
        self.shape = self._bits.shape

    def _as_bits(self, value: Any) -> tf.Tensor:
        return tf.bitcast(tf.convert_to_tensor(value, tf.int32), tf.float32)

    def read_value(self) -> tf.Tensor:
        return tf.bitcast(self._bits.read_value(), tf.int32)

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        return tf.bitcast(self._bits.sparse_read(indices, name), tf.int32)

    def numpy(self) -> Any:
        return self.read_value().numpy()

    def assign(self, value: Any) -> None:
        self._bits.assign(self._as_bits(value))

    def scatter_nd_update(self, indices: Any, rows: Any) -> None:
        self._bits.scatter_nd_update(indices, self._as_bits(rows))

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.read_value(), dtype)
