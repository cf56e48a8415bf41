"""Steps that were taken elsewhere, as `[time, env, width]` matrices."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from hookrl.core.batch.packing import Packing
from hookrl.core.batch.schema import BOOL, Schema
from hookrl.core.loop.schedule import Step


class FragmentLayout(Packing):
    """The stored columns, and `live`, which is false where no step was taken."""

    def __init__(self, schema: Schema) -> None:
        super().__init__({**schema.stored_specs(), "live": BOOL})

    def zeros(self, length: int, num_envs: int) -> list[Any]:
        """NumPy matrices in which nothing is live."""
        return [x.reshape(length, num_envs, -1) for x in self.allocate(length * num_envs)]

    def step(self, matrices: Sequence[tf.Tensor], time: tf.Tensor) -> Step:
        """The step at one time."""
        columns = self.unpack([tf.gather(matrix, time) for matrix in matrices])
        live = columns.pop("live")
        return Step(columns, live)
