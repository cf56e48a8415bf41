"""Unrolls a recurrent cell so that its loop holds one product, both forwards and backwards.

TensorFlow's own gradient of such a loop adds to the gradient of the whole kernel at every step.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.record import could_possibly_record, record_operation, stop_recording

from hookrl.core.ops.nests import reshape_head, where_rows

State = list[tf.Tensor]
# From one step's inputs, the product of its first state with the kernel, and its state.
Cell = Callable[[tf.Tensor, tf.Tensor, State], State]


def unrolled(
    cell: Cell, inputs: tf.Tensor, kernel: tf.Tensor, state: State, starts: tf.Tensor
) -> State:
    """The state after each `[time, sequence]` step. Each of `starts` begins from zeros."""

    def scan() -> Any:
        def step(carried: Any, now: Any) -> Any:
            before = where_rows(~now[1], carried[0])
            product = tf.matmul(before[0], kernel)
            return cell(now[0], product, before), product

        return tf.scan(step, (inputs, starts), (state, tf.matmul(state[0], kernel)))

    def backward(*by_after: tf.Tensor) -> list[tf.Tensor]:
        if could_possibly_record():  # For a gradient of this gradient, all must be on the tape.
            with tf.GradientTape() as tape:
                tape.watch(sources)
                again = scan()[0]
            return list(tape.gradient(again, sources, list(by_after)))
        transposed = tf.transpose(kernel)

        def step(carried: Any, now: Any) -> Any:
            *given, is_start, from_outside = now
            with tf.GradientTape() as tape:
                tape.watch(given)
                following = cell(*given)
            by_following = [x + y for x, y in zip(carried[0], from_outside, strict=True)]
            by_input, by_product, by_state = tape.gradient(following, given, by_following, "zero")
            by_state[0] += tf.matmul(by_product, transposed)
            return where_rows(~is_start, by_state), by_input, by_product

        steps = inputs, products, before, starts, list(by_after)
        last = [tf.zeros_like(x) for x in state], inputs[0], products[0]
        by_state, by_inputs, by_products = tf.scan(step, steps, last, reverse=True)
        rows = reshape_head((before[0], by_products), 2, [-1])
        return [by_inputs, tf.matmul(*rows, transpose_a=True), *(x[0] for x in by_state)]

    sources = [inputs, kernel, *state]
    with stop_recording():
        after, products = scan()
    record_operation("unrolled", after, sources, backward)
    before = states_before(state, after, starts)
    return list(after)


def states_before(first: State, after: State, starts: tf.Tensor) -> State:
    shifted = [tf.concat([x[None], y[:-1]], 0) for x, y in zip(first, after, strict=True)]
    return list(where_rows(~starts, shifted))
