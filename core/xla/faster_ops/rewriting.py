"""Swaps ops as they are traced, in any model or hook, for ones that XLA runs faster on a CPU."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.record import stop_recording
from tensorflow.python.framework import op_callbacks

from hookrl.core.xla.control_flow import is_part_of
from hookrl.core.xla.faster_ops import convolutions, products

# Each takes an op, and gives a tensor in place of its output, or `None` to leave it.
_REWRITES: dict[str, Callable[[tf.Operation], tf.Tensor | None]] = {
    "Conv2D": convolutions.forward,
    "Conv2DBackpropFilter": convolutions.kernel_gradient,
    "Conv2DBackpropInput": convolutions.image_gradient,
    "MatMul": products.product,
}


@contextlib.contextmanager
def ops_rewritten() -> Iterator[None]:
    """Enter it inside a function that only XLA will run.

    A tape still sees the usual op, so its gradients are the usual ops, and are swapped too.
    """
    whole = tf.compat.v1.get_default_graph()

    def swap(
        op_type: str, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> Any:
        if op_type not in _REWRITES or not is_part_of(graph, whole):
            return outputs
        with stop_recording():
            faster = _REWRITES[op_type](outputs[0].op)
        return outputs if faster is None else [faster]

    op_callbacks.add_op_callback(swap)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(swap)
