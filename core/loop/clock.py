"""How far one call of a program may run."""

from typing import Any

import tensorflow as tf

from hookrl.core.ops.nests import zero_variable
from hookrl.core.xla.faults import Faults


class Clock:
    """Stops collecting when `timestep` reaches a limit, and all work after some updates."""

    def __init__(self, timestep: tf.Variable, faults: Faults) -> None:
        self.timestep, self._faults = timestep, faults
        self._until = zero_variable([], tf.int64)
        self._updates_left = zero_variable([], tf.int64)

    def allow(self, until: tf.Tensor, max_updates: tf.Tensor) -> None:
        self._until.assign(until)
        self._updates_left.assign(max_updates)

    def count_update(self) -> None:
        self._updates_left.assign_sub(1)

    def stop_if(self, stop: Any) -> None:
        self._updates_left.assign(tf.where(stop, tf.zeros([], tf.int64), self._updates_left))

    def may_work(self) -> tf.Tensor:
        return (self._updates_left > 0) & self._faults.are_none()

    def may_collect(self) -> tf.Tensor:
        return self.timestep < self._until
