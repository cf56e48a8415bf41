"""Runs a function of the same NumPy arrays again and again, in a third of the usual time.

This skips Python layers of TensorFlow through names that it does not promise, so the usual call
stands in wherever one is missing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hookrl.core.ops.devices import current_device, is_on_cpu, placed_on
from hookrl.core.xla.compiling import Compiled

_ALIGNMENT = 64  # TensorFlow's kernels need it of memory that they are lent.


class DirectCall:
    """Write into `arrays`, then call. `function` takes their tensors and returns a list."""

    def __init__(
        self,
        function: Callable[..., Any],
        like: Sequence[Any],
        eager: bool,
        needs_xla: bool = False,
    ) -> None:
        self.arrays = [_aligned(array) for array in like]
        self._compiled = Compiled(function, eager, jit=True, needs_xla=needs_xla)
        self._device = current_device()
        self._quick: Callable[[], Any] | None = None

    def __call__(self) -> Sequence[tf.Tensor]:
        if self._device is None:
            return (self._quick or self._usual_call)()
        with placed_on(self._device):
            return (self._quick or self._usual_call)()

    def _usual_call(self) -> Sequence[tf.Tensor]:
        results = self._compiled(*(tf.constant(array.copy()) for array in self.arrays))
        self._quick = self._shortcut(self._compiled.run)
        return results

    def values(self) -> list[Any]:
        """Call it, and give its results as NumPy values that must not be changed."""
        return [result._numpy() for result in self()]  # noqa: SLF001

    def _shortcut(self, graph: Any) -> Callable[[], Any] | None:
        if not is_on_cpu():
            return None  # It would keep its first copy of each array.
        try:
            from tensorflow.python.eager.context import context
            from tensorflow.python.eager.execute import quick_execute

            name, results, runtime = graph.inference_fn.name, len(graph.outputs), context()
            shared = [tf.experimental.dlpack.from_dlpack(x.__dlpack__()) for x in self.arrays]
        except (ImportError, AttributeError):
            return None
        inputs = [*shared, *graph.captured_inputs]
        return lambda: quick_execute(name, results, inputs, None, runtime)


def _aligned(like: Any) -> Any:
    memory = np.zeros(like.nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + like.nbytes].view(like.dtype).reshape(like.shape)
