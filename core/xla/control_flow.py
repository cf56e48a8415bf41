"""Branches and loops that XLA runs without copying the variables that they change."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def when(condition: tf.Tensor, action: Callable[[], Any]) -> None:
    """Run `action`, for its effect on variables, if a scalar tensor is true.

    It is a loop of at most one turn: XLA would run both sides of a `tf.cond`, on copies.
    """

    def run() -> list[tf.Tensor]:
        action()
        return []

    results_when(condition, run, [])


def results_when(
    condition: tf.Tensor, action: Callable[[], list[tf.Tensor]], otherwise: list[tf.Tensor]
) -> list[tf.Tensor]:
    """`when`, for an action that returns tensors like those in `otherwise`."""

    def run(*_: tf.Tensor) -> list[tf.Tensor]:
        return [tf.constant(False), *action()]

    before = [condition, *otherwise]
    _, *results = tf.while_loop(lambda due, *_: due, run, before, parallel_iterations=1)
    return results


def repeat(condition: Callable[..., Any], body: Callable[..., Any], due: Any) -> Any:
    """`due = body(due)` while `condition(due)`."""
    if not tf.executing_eagerly():
        return tf.while_loop(condition, lambda due: [body(due)], [due], parallel_iterations=1)[0]
    while condition(due := int(due)):
        due = body(due)
    return due


def is_part_of(graph: Any, whole: Any) -> bool:
    """Whether a graph is `whole`, or one of its loops and branches.

    A hook's own `tf.function` is not: it is traced once, and may serve other programs too.
    """
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph is whole
