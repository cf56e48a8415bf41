"""Branches and loops that XLA runs without copying the variables that they change."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def when(condition: tf.Tensor, action: Callable[[], Any]) -> None:
    """Run `action`, for its effect on variables, if a scalar tensor is true.

    It is a loop of at most one turn: XLA would run both sides of a `tf.cond`, on copies.
    """

    def run(_: tf.Tensor) -> list[tf.Tensor]:
        action()
        return [tf.constant(False)]

    tf.while_loop(lambda due: due, run, [condition], parallel_iterations=1)


def repeat(condition: Callable[..., Any], body: Callable[..., Any], due: Any) -> Any:
    """`due = body(due)` while `condition(due)`."""
    if not tf.executing_eagerly():
        return tf.while_loop(condition, lambda due: [body(due)], [due], parallel_iterations=1)[0]
    while condition(due := int(due)):
        due = body(due)
    return due
