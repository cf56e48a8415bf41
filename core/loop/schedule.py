"""The one schedule that orders the pieces of training, and the clock that stops it.

All state is in variables, so the schedule can stop between any two pieces and go on later, and
what it computes does not depend on where it stopped.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from hookrl.core.ops.variables import zero_variable
from hookrl.core.xla.control_flow import repeat
from hookrl.core.xla.faults import Faults

_LONGEST_SHORT_CALL = 10_000
# Each piece returns the number of the piece that is due next. Piece 0 collects one step.
COLLECT, HALT = 0, -1
Piece = Callable[[], tf.Tensor | int]
Compile = Callable[[Callable[..., Any]], Callable[..., Any]]


class Step(NamedTuple):
    """One step of some lanes: its columns, and which of the lanes really took it."""

    columns: dict[str, Any]
    live: tf.Tensor


class Clock:
    """Stops collecting when `timestep` reaches a limit, and all work after some updates.

    It counts the steps itself, `copies` at a time, unless `timestep` is a policy's own count.
    `faults` has those of each policy.
    """

    def __init__(
        self, timestep: tf.Variable, faults: Sequence[Faults], copies: int | None = None
    ) -> None:
        self.timestep, self.faults, self.copies = timestep, faults, copies
        self._until = zero_variable([], tf.int64)
        self._updates_left = zero_variable([], tf.int64)
        self._call = zero_variable([2], tf.int64)

    def begin_call(self, since: int, until: int) -> None:
        """Note the timesteps between which a call of `train` runs."""
        self._call.assign([until, until - since if until - since > _LONGEST_SHORT_CALL else 0])

    def share_left(self, behind: int) -> tf.Tensor:
        """Of a long call, as it was so many steps ago; of a short one, always all."""
        until, length = tf.unstack(self._call)
        left = tf.cast(until - self.timestep + behind, tf.float32)
        return tf.where(length > 0, tf.maximum(left, 0.0) / tf.cast(length, tf.float32), 1.0)

    def allow(self, until: tf.Tensor, max_updates: tf.Tensor) -> None:
        self._until.assign(until)
        self._updates_left.assign(max_updates)

    def count_step(self, steps: Sequence[Step], copies: Any = None) -> None:
        """A step of those `copies`, by default all. No two that are stored get one time."""
        if self.copies:
            was_taken = self.is_sound() | tf.reduce_any(tf.concat([x.live for x in steps], 0))
            copies = self.copies if copies is None else copies
            self.timestep.assign_add(copies * tf.cast(was_taken, tf.int64))

    def ticks(self) -> tf.Tensor:
        """The steps of one copy so far."""
        return tf.cast(self.timestep // self.copies, tf.int32)

    def count_update(self) -> None:
        self._updates_left.assign_sub(1)

    def stop_if(self, stop: Any) -> None:
        self._updates_left.assign(tf.where(stop, tf.zeros([], tf.int64), self._updates_left))

    def is_sound(self) -> tf.Tensor:
        return functools.reduce(tf.logical_and, [each.are_none() for each in self.faults])

    def may_work(self) -> tf.Tensor:
        return (self._updates_left > 0) & self.is_sound()

    def may_collect(self) -> tf.Tensor:
        return self.timestep < self._until


class Sink(Protocol):
    """What takes a feed's steps: a `Loop` or a `Recorder`. Lists have an entry for each group."""

    clock: Clock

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
