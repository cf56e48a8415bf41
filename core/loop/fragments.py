"""Steps that wait to be stored, as `[time, env, width]` matrices."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from hookrl.core.batch.packing import Packing
from hookrl.core.batch.schema import BOOL
from hookrl.core.loop.schedule import Step

# The column that is false where no step was taken. Its name leaves `live` free for a hook.
LIVE = "step/live"


class FragmentLayout(Packing):
    """The columns of some steps, and `LIVE`."""

    def __init__(self, specs: Mapping[str, Any]) -> None:
        super().__init__({**specs, LIVE: BOOL})

    def zeros(self, length: int, num_envs: int) -> list[Any]:
        """NumPy matrices in which nothing is live."""
        return [x.reshape(length, num_envs, -1) for x in self.allocate(length * num_envs)]

    def write(self, matrices: Sequence[tf.Variable], time: tf.Tensor, step: Step) -> None:
        rows = self.pack({**step.columns, LIVE: step.live})
        for matrix, row in zip(matrices, rows, strict=True):
            matrix.scatter_nd_update([[time]], row[None])

    def step(self, matrices: Sequence[Any], time: tf.Tensor) -> Step:
        """The step at one time."""
        columns = self.unpack([tf.gather(matrix, time) for matrix in matrices])
        live = columns.pop(LIVE)
        return Step(columns, live)
