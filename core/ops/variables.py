"""Makes the variables that hold the state of training, and reads and writes values by name."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.base.errors import DataError, did_you_mean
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


def read_values(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Copies of some variables' values."""
    return {name: np.array(variable.numpy()) for name, variable in variables.items()}


def assign_values(variables: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    """Give each variable the value of exactly its name; on any mismatch, change none."""
    for name in values:
        if name not in variables:
            raise DataError(f"There is no variable {name!r}.{did_you_mean(name, variables)}")
    for name, variable in variables.items():
        if name not in values:
            raise DataError(f"There is no value for the variable {name!r}.")
        if np.shape(values[name]) != tuple(variable.shape):
            raise DataError(
                f"The variable {name!r} has shape {tuple(variable.shape)}, and its value has "
                f"{np.shape(values[name])}."
            )
    for name, variable in variables.items():
        variable.assign(np.asarray(values[name], tf.as_dtype(variable.dtype).as_numpy_dtype))


@contextlib.contextmanager
def preserved(variables: Mapping[str, Any]) -> Iterator[None]:
    """Put some variables' values back afterwards."""
    values = read_values(variables)
    try:
        yield
    finally:
        assign_values(variables, values)


def prefixed(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + name: value for name, value in values.items()}


def under(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """The opposite of `prefixed`. Names without the prefix are left out."""
    return {n.removeprefix(prefix): value for n, value in values.items() if n.startswith(prefix)}


def read_nest(variables: Any) -> Any:
    return tree.map_structure(tf.convert_to_tensor, variables)


def assign_nest(variables: Any, values: Any) -> None:
    for variable, value in zip(tree.flatten(variables), tree.flatten(values), strict=True):
        variable.assign(value)
