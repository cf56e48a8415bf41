"""The catalog's own unrolling, against Keras's cell step by step."""

import numpy as np
import pytest
import tensorflow as tf

from hookrl.core.models import memory
from hookrl.core.xla.compiling import compile_by_running
from support import close, make

STARTS = np.array([[0, 1], [0, 0], [1, 0], [0, 0]], bool)


def by_keras(cell, features, state, starts):
    after = []
    for inputs, is_start in zip(tf.unstack(features), starts, strict=True):
        before = [tf.where(is_start[:, None], 0.0, part) for part in state]
        after.append(state := cell(inputs, before)[1])
    return state[0], [tf.stack(each) for each in zip(*after, strict=True)]


@pytest.mark.parametrize("order", [1, 2])
def test_states_and_their_gradients_are_those_of_keras(order):
    (cell,) = make({"model.use_lstm": True, "model.lstm_cell_size": 3}).model.cells
    rng = np.random.default_rng(0)
    given = [tf.constant(rng.normal(size=x), tf.float32) for x in ([4, 2, 8], [2, 3], [2, 3])]
    weights = rng.normal(size=[2, 4, 2, 3]).astype(np.float32)
    sources = [each.value for each in cell.weights]

    def gradients(unroll, inputs, order):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            if order == 1:
                states = unroll(cell, inputs[0], list(inputs[1:]), tf.constant(STARTS))[1]
                total = tf.reduce_sum(tf.stack(states) * weights)
            else:
                total = sum(tf.reduce_sum(x**2) for x in gradients(unroll, inputs, 1)[1:])
        return [total, *tape.gradient(total, [*inputs, *sources])]

    def ours(*inputs):
        return gradients(memory.unroll, inputs, order)

    found = compile_by_running(ours, given)[1] if order == 1 else ours(*given)
    for own, expected in zip(found, gradients(by_keras, given, order), strict=True):
        assert np.abs(expected).max() > 0.01
        close(own, expected, atol=1e-4)
