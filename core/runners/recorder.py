"""Stands in a runner where a `Loop` would, and only writes the steps down."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from hookrl.core.loop.fragments import FragmentLayout
from hookrl.core.loop.schedule import COLLECT, HALT, Compile, Piece, Step
from hookrl.core.ops.state_variables import state_variable
from hookrl.core.xla.faults import Faults


class Recorder:
    """Fills `matrices` with `length` steps of one group's lanes, from the row `time` on."""

    def __init__(
        self,
        layout: FragmentLayout,
        length: int,
        num_lanes: int,
        timestep: tf.Variable,
        faults: Faults,
    ) -> None:
        self._layout, self.length = layout, length
        self._timestep, self._faults = timestep, faults
        zeros = layout.zeros(length, num_lanes)
        self.matrices = [state_variable(matrix) for matrix in zeros]
        self.time = tf.Variable(self.length, trainable=False, dtype=tf.int64)
        self.restarted = False

    def start(self, until: tf.Tensor, max_updates: tf.Tensor) -> tf.Tensor:
        return self._due()

    def _due(self) -> tf.Tensor:
        fine = self._faults.are_none()
        return tf.cast(tf.where(fine & (self.time < self.length), COLLECT, HALT), tf.int64)

    def record(self, steps: Sequence[Step], stop: Any = False) -> tf.Tensor:
        (step,) = steps
        self._layout.write(self.matrices, self.time.read_value(), step)
        self.time.assign_add(1)
        self._timestep.assign_add(tf.reduce_sum(tf.cast(step.live, tf.int64)))
        return self._due()

    def cut_episodes(self, which: Sequence[tf.Tensor]) -> None:
        self.restarted = True

    def pieces(self, compiled: Compile, compiled_learner: Compile) -> list[Piece]:
        return []
