"""The one schedule that orders the pieces of training.

All state is in variables, so the schedule can stop between any two pieces and go on later, and
what it computes does not depend on where it stopped.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from hookrl.core.xla.control_flow import repeat

# Each piece returns the number of the piece that is due next. Piece 0 collects one step.
COLLECT, HALT = 0, -1
Piece = Callable[[], tf.Tensor | int]
Compile = Callable[[Callable[..., Any]], Callable[..., Any]]


class Step(NamedTuple):
    """One step of some lanes: its columns, and which of the lanes really took it."""

    columns: dict[str, Any]
    live: tf.Tensor


class Sink(Protocol):
    """What takes a feed's steps: a `Loop`, or a runner's recorder. Lists have an entry a group."""

    def start(self, until: tf.Tensor, max_updates: tf.Tensor) -> tf.Tensor:
        """Allow steps up to the timestep `until`, and that many updates. Returns the piece due."""

    def record(self, steps: Sequence[Step], stop: Any = False) -> tf.Tensor:
        """The second half of collecting. Returns the piece that is due."""

    def cut_episodes(self, which: Sequence[tf.Tensor]) -> None:
        """Note that the next steps of some lanes don't go on from their last ones."""

    def pieces(self, compiled: Compile, compiled_learner: Compile) -> list[Piece]:
        """The pieces from number 1 on."""


def run_schedule(due: Any, pieces: Sequence[Piece], first: int = COLLECT) -> Any:
    """Call whichever piece is due until none is: in Python, or as loops of a graph.

    The pieces are numbered from `first` on. Returns the number that is then due.
    """

    def while_due(number: int, due: Any) -> Any:
        return repeat(lambda due: due == number, lambda _: pieces[number - first](), due)

    def iteration(due: Any) -> Any:
        for number in range(first, first + len(pieces)):
            due = while_due(number, due)
        return due

    return repeat(lambda due: due >= first, iteration, due)
