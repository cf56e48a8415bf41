"""Steps in the order of time, to be read: a store's, or the rows of a user's batch."""

from typing import Any, Protocol

import tensorflow as tf
import tree


class RowSource(Protocol):
    """Each lane has its own times, which count its steps from 0."""

    def ends(self, envs: tf.Tensor) -> tf.Tensor:
        """For each of some lanes, the time after its last step."""

    def rows(self, times: tf.Tensor, envs: tf.Tensor) -> Any:
        """Some steps, as an object whose `column(name)` gives their values."""


class ArrayRows:
    """The rows of a user's columns as the steps of one lane."""

    def __init__(self, columns: dict[str, Any], times: tf.Tensor | None = None) -> None:
        self._columns, self._times = columns, times

    def ends(self, envs: tf.Tensor) -> tf.Tensor:
        return tf.zeros_like(envs) + tf.shape(self._columns["t"], tf.int64)[0]

    def rows(self, times: tf.Tensor, envs: tf.Tensor) -> "ArrayRows":
        return ArrayRows(self._columns, times)

    def column(self, name: str) -> Any:
        return tree.map_structure(lambda x: tf.gather(x, self._times), self._columns[name])
