"""How far one call of a program may run."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from hookrl.core.ops.state_variables import zero_variable
from hookrl.core.xla.faults import Faults

_LONGEST_SHORT_CALL = 10_000


class Clock:
    """Stops collecting when `timestep` reaches a limit, and all work after some updates.

    With one agent `timestep` is its policy's, which counts the steps. With more, the clock counts
    them itself, `copies` at a time. `faults` has those of each policy.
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

    def count_step(self, live: Sequence[tf.Tensor]) -> None:
        """`live` says which lanes of each group have stored it. No two steps get one time."""
        if self.copies:
            was_taken = self._is_sound() | tf.reduce_any(tf.concat(live, 0))
            self.timestep.assign_add(self.copies * tf.cast(was_taken, tf.int64))

    def ticks(self) -> tf.Tensor:
        """The steps of one copy so far."""
        return tf.cast(self.timestep // self.copies, tf.int32)

    def count_update(self) -> None:
        self._updates_left.assign_sub(1)

    def stop_if(self, stop: Any) -> None:
        self._updates_left.assign(tf.where(stop, tf.zeros([], tf.int64), self._updates_left))

    def _is_sound(self) -> tf.Tensor:
        return functools.reduce(tf.logical_and, [each.are_none() for each in self.faults])

    def may_work(self) -> tf.Tensor:
        return (self._updates_left > 0) & self._is_sound()

    def may_collect(self) -> tf.Tensor:
        return self.timestep < self._until
