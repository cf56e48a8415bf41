"""Runs a function of the same NumPy arrays again and again, in a third of the usual time.

This skips Python layers of TensorFlow through names that it does not promise, so the usual call
stands in wherever one is missing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hookrl.core.ops.devices import current_device, is_on_cpu, placed_on
from hookrl.core.xla.compiling import Compiled
from hookrl.core.xla.programs.freeing import note_thread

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
        caller_of = functools.partial(_caller_of, self.arrays)
        self._compiled = Compiled(
            function, eager, jit=True, needs_xla=needs_xla, caller_of=caller_of
        )
        self._device = current_device()

    def __call__(self) -> Sequence[tf.Tensor]:
        if self._device is None:
            return self._call()
        with placed_on(self._device):
            return self._call()

    def _call(self) -> Sequence[tf.Tensor]:
        if type(self._compiled.run) is _Shortcut:
            note_thread()
            return self._compiled.run.execute()
        return self._compiled(*(tf.constant(array.copy()) for array in self.arrays))

    def values(self) -> list[Any]:
        """Call it, and give its results as NumPy values that must not be changed."""
        return [result._numpy() for result in self()]  # noqa: SLF001


def _caller_of(arrays: Sequence[Any], graph: Any) -> Any:
    """The first call goes the same way as the rest, as XLA would compile once for each way."""
    if not is_on_cpu():
        return graph  # A GPU would keep its first copy of each array.
    try:
        return _Shortcut(graph, arrays)
    except (ImportError, AttributeError):
        return graph


class _Shortcut:
    """Runs a graph on the memory of some arrays, whatever it is called with."""

    def __init__(self, graph: Any, arrays: Sequence[Any]) -> None:
        from tensorflow.python.eager.context import context
        from tensorflow.python.eager.execute import quick_execute

        self.graph = graph  # TensorFlow forgets its name once it is freed.
        shared = [tf.experimental.dlpack.from_dlpack(x.__dlpack__()) for x in arrays]
        inputs = [*shared, *graph.captured_inputs]
        self.execute = functools.partial(
            quick_execute, graph.inference_fn.name, len(graph.outputs), inputs, None, context()
        )

    def __call__(self, *_: tf.Tensor) -> Any:
        return self.execute()


def _aligned(like: Any) -> Any:
    memory = np.zeros(like.nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + like.nbytes].view(like.dtype).reshape(like.shape)
