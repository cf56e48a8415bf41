"""Tells whether variables have been written to, while tracing and while running eagerly."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

_READS = ("ReadVariableOp", "ResourceGather", "VariableShape", "Identity")


def write_marks(variables: Iterable[Any]) -> list[Any]:
    """A value for each variable, which is another one after a write to it in the same graph."""
    if tf.executing_eagerly():
        return [np.asarray(variable.numpy()).tobytes() for variable in variables]
    captured = {id(outer): inner for outer, inner in tf.compat.v1.get_default_graph().captures}
    return [_count_writes(captured.get(id(variable.handle))) for variable in variables]


def _count_writes(handle: tf.Tensor | None) -> int:
    return 0 if handle is None else sum(_may_write(op, handle) for op in handle.consumers())


def _may_write(op: tf.Operation, handle: tf.Tensor) -> bool:
    if op.type.startswith(_READS):
        return False
    try:
        # TensorFlow notes this on loops, branches and calls.
        only_read = op.get_attr("_read_only_resource_inputs")
    except ValueError:
        return True
    return any(given is handle and i not in only_read for i, given in enumerate(op.inputs))
