"""Runs the layer from `make_memory`, on one step or on whole sequences."""

import contextlib
import contextvars
import inspect
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from hookrl.core.ops.context import holding
from hookrl.core.ops.nests import reshape_head, where_rows
from hookrl.core.ops.random import random_uniform
from hookrl.core.ops.transforms import dimensions
from hookrl.core.xla.recurrence import Cell, State, unrolled

_SEEDS = contextvars.ContextVar[Callable[[], tf.Tensor]](
    "memory_seeds", default=lambda: tf.zeros([2], tf.int32)
)


def drawing_from(seeds: Callable[[], tf.Tensor]) -> contextlib.AbstractContextManager[None]:
    """Meanwhile, each call of a memory that takes a seed gets a new one from there."""
    return holding(_SEEDS, seeds)


def state_shapes(memory: Any) -> list[list[int]]:
    sizes = memory.state_size
    sizes = [sizes] if isinstance(sizes, int) else sizes
    return [[size] if isinstance(size, int) else list(size) for size in sizes]


def first_state(memory: Any) -> State:
    return [tf.zeros(shape) for shape in state_shapes(memory)]


def _seed_for(method: Any) -> dict[str, tf.Tensor]:
    return {"seed": _SEEDS.get()()} if "seed" in inspect.signature(method).parameters else {}


def step(memory: Any, inputs: tf.Tensor, state: State, **seed: tf.Tensor) -> tuple[Any, State]:
    """Each row's output, and its state afterwards."""
    outputs, after = memory(inputs, list(state), **seed or _seed_for(memory.call))
    return outputs, [after] if tf.is_tensor(after) else list(after)


def unroll(memory: Any, inputs: tf.Tensor, state: State, starts: tf.Tensor) -> tuple[Any, State]:
    """`step` for `[time, sequence]` inputs. Each of `starts` begins from zeros."""
    if hasattr(memory, "unroll"):
        outputs, after = memory.unroll(inputs, list(state), starts, **_seed_for(memory.unroll))
        return outputs, list(after)
    if _is_usual(memory):
        rows = tf.matmul(reshape_head(inputs, 2, [-1]), memory.kernel)
        cell, rows = _USUAL[type(memory)](rows, memory.bias)
        kernel = tf.convert_to_tensor(memory.recurrent_kernel)
        after = unrolled(cell, reshape_head(rows, 1, dimensions(starts)), kernel, state, starts)
        return after[0], after
    seeds = {
        name: tf.cast(random_uniform([dimensions(starts)[0], 2], seed) * 2**23, tf.int32)
        for name, seed in _seed_for(memory.call).items()
    }

    def one(carried: Any, now: Any) -> Any:
        return step(memory, now[0], where_rows(~now[1], carried[1]), **now[2])

    like_outputs = step(memory, inputs[0], state)[0]
    return tuple(tf.scan(one, (inputs, starts, seeds), (like_outputs, list(state))))


def _is_usual(memory: Any) -> bool:
    """Whether it is one of Keras's cells as it comes, which `unrolled` is faster for."""
    return (
        type(memory) in _USUAL
        and memory.activation is keras.activations.tanh
        and memory.recurrent_activation is keras.activations.sigmoid
        and getattr(memory, "reset_after", True)
        and memory.use_bias
        and not (memory.dropout or memory.recurrent_dropout)
    )


def _lstm(products: tf.Tensor, bias: Any) -> tuple[Cell, tf.Tensor]:
    def cell(inputs: tf.Tensor, recurrent: tf.Tensor, state: State) -> State:
        write, keep, new, read = tf.split(inputs + recurrent, 4, 1)
        memory = tf.sigmoid(keep) * state[1] + tf.sigmoid(write) * tf.tanh(new)
        return [tf.sigmoid(read) * tf.tanh(memory), memory]

    return cell, products + bias


def _gru(products: tf.Tensor, bias: Any) -> tuple[Cell, tf.Tensor]:
    def cell(inputs: tf.Tensor, recurrent: tf.Tensor, state: State) -> State:
        own, recurrent_bias = tf.split(inputs, 2, 1)
        own, old = tf.split(own, 3, 1), tf.split(recurrent + recurrent_bias, 3, 1)
        keep, read = tf.sigmoid(own[0] + old[0]), tf.sigmoid(own[1] + old[1])
        return [keep * state[0] + (1 - keep) * tf.tanh(own[2] + read * old[2])]

    return cell, tf.concat([products + bias[0], tf.zeros_like(products) + bias[1]], 1)


# From the inputs' products and the bias: the rest of a step, and what it is given.
_USUAL = {keras.layers.LSTMCell: _lstm, keras.layers.GRUCell: _gru}
