"""Makes the run-time numbers of one traced function the entries of one variable."""

import contextlib
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from hookrl.core.ops.context import holding
from hookrl.core.ops.run_time import AS_INPUT
from hookrl.core.xla.control_flow import is_part_of

_ROOM = 512  # Any more stay constants.


def new_table() -> tf.Variable:
    return tf.Variable(np.zeros(_ROOM), trainable=False)


@contextlib.contextmanager
def numbers_as_inputs(table: tf.Variable) -> Iterator[None]:
    """Enter it inside the function. Places go by order, so the graph is the same for any values."""
    whole = tf.compat.v1.get_default_graph()
    values: list[float] = []

    def as_input(value: float) -> tf.Tensor | None:
        if len(values) == _ROOM or not is_part_of(tf.compat.v1.get_default_graph(), whole):
            return None
        values.append(float(value))
        return table.sparse_read(len(values) - 1)

    with holding(AS_INPUT, as_input):
        yield
    with tf.init_scope():
        table.assign(np.pad(values, (0, _ROOM - len(values))))
