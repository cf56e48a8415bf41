"""Numbers that a program gets as inputs, so that it needn't be compiled anew for other values."""

import contextvars
from collections.abc import Callable
from typing import Any

import tensorflow as tf

# An input of a program, and a function that gives it another value.
Input = tuple[tf.Tensor, Callable[[float], None]]
# While a program is traced, this gives the input that will hold a number, or `None`.
AS_INPUT: contextvars.ContextVar[Callable[[float], Input | None]] = contextvars.ContextVar(
    "as_input", default=lambda value: None
)


def run_time_number(value: Any, dtype: tf.DType = tf.float32) -> tf.Tensor:
    """`tf.constant`, for a scalar that often differs between runs, and sets no shape."""
    if not isinstance(value, int | float):  # A hook may give a tensor where a number is expected.
        return tf.cast(value, dtype)
    given = AS_INPUT.get()(value) if float(value) == value else None
    return tf.constant(value, dtype) if given is None else tf.cast(given[0], dtype)
