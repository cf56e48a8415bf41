"""The ops that write to a variable, or draw from TensorFlow's hidden random state."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks, random_seed

_WRITES = (
    "AssignVariableOp",
    "AssignAddVariableOp",
    "AssignSubVariableOp",
    "ResourceScatter",
    "ResourceStridedSliceAssign",
    "ResourceApply",
    "RngReadAndSkip",
)


@contextlib.contextmanager
def watching_ops(on_write: Callable[[Any], None], on_draw: Callable[[], None]) -> Iterator[None]:
    """`on_write` gets the variable's handle. Ops count whether they are traced or run."""

    def watch(kind: str | bytes, inputs: Any, attributes: Any, *_: Any, **__: Any) -> None:
        if tf.compat.as_str(kind).startswith(_WRITES):
            on_write(_uncaptured(inputs[0]))
        elif "seed2" in (attributes or ())[::2]:  # Only the stateful random ops have it.
            on_draw()

    op_callbacks.add_op_callback(watch)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(watch)


def _uncaptured(handle: Any) -> Any:
    for outer, inner in handle.graph.captures if tf.is_symbolic_tensor(handle) else ():
        if inner is handle:
            return _uncaptured(outer)
    return handle


@contextlib.contextmanager
def seeded_draws(seed: int | None) -> Iterator[None]:
    """Seeds `tf.random`, unless the user has. That empties caches, so it waits for a draw."""
    get_seed = random_seed.get_seed

    def seeding(op_seed: int | None) -> Any:
        if op_seed is None and context.global_seed() is None:
            tf.random.set_seed(seed)
            stack.callback(tf.random.set_seed, None)
        return get_seed(op_seed)

    with contextlib.ExitStack() as stack, mock.patch.object(random_seed, "get_seed", seeding):
        yield
