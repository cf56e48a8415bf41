"""Lets a loop's steps wait, so that the call which takes one touches few variables."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from hookrl.core.loop.fragments import FragmentLayout
from hookrl.core.loop.group import FrozenGroup, Group
from hookrl.core.loop.loop import Loop
from hookrl.core.loop.schedule import COLLECT, Compile, Piece, Step
from hookrl.core.ops.state_variables import zero_variable
from hookrl.core.xla.control_flow import repeat

# What waits is a second copy of the steps, so a long or wide fragment is kept in several parts.
_MOST_BYTES, _MOST_STEPS = 4 * 2**20, 128


class _Waiting:
    """The steps of one group that are counted, and not yet kept."""

    def __init__(self, group: Group | FrozenGroup) -> None:
        self.group = group
        self._layout = FragmentLayout(group.step_specs)
        self.step_bytes = self._layout.row_bytes * group.num_lanes

    def allocate(self, length: int) -> None:
        self._timesteps = zero_variable([length], tf.int64)
        self._matrices = [
            zero_variable([length, self.group.num_lanes, *spec.shape], spec.dtype)
            for spec in self._layout.matrices
        ]

    def add(self, place: tf.Tensor, step: Step) -> None:
        self._timesteps.scatter_nd_update([[place]], self.group.counters.timestep[None])
        self._layout.write(self._matrices, place, step)

    def keep(self, place: tf.Tensor) -> None:
        step = self._layout.step(self._matrices, place)
        self.group.keep(step, self._timesteps.sparse_read(place))


class Backlog:
    """A loop as a sink that only counts each step. One more piece hands them over to the groups.

    That piece is due before any other, and before a halt, so nothing ever sees steps missing.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop, self._keeping = loop, loop.num_pieces + 1
        self._groups = [_Waiting(group) for group in loop.groups]
        fitting = _MOST_BYTES // sum(each.step_bytes for each in self._groups)
        self._length = max(1, min(fitting, _MOST_STEPS))
        for each in self._groups:
            each.allocate(self._length)
        self._count = zero_variable([], tf.int64)

    def start(self, until: tf.Tensor, max_updates: tf.Tensor) -> tf.Tensor:
        due = self._loop.start(until, max_updates)
        # Steps are left over only if an exception has ended the last call.
        return tf.where(self._count > 0, tf.constant(self._keeping, tf.int64), due)

    def record(self, steps: Sequence[Step], stop: Any = False) -> tf.Tensor:
        due, place = self._loop.count(steps, stop), self._count.read_value()
        for waiting, step in zip(self._groups, steps, strict=True):
            waiting.add(place, step)
        has_room = self._count.assign_add(1) < self._length
        return tf.where(has_room & (due == COLLECT), due, self._keeping)

    def cut_episodes(self, which: Sequence[tf.Tensor]) -> None:
        self._loop.cut_episodes(which)

    def pieces(self, compiled: Compile, compiled_learner: Compile) -> list[Piece]:
        return [*self._loop.pieces(compiled, compiled_learner), compiled(self._keep)]

    def _keep(self) -> tf.Tensor:
        def keep_one(place: tf.Tensor) -> tf.Tensor:
            for waiting in self._groups:
                waiting.keep(place)
            return place + 1

        count = self._count.read_value()
        repeat(lambda place: place < count, keep_one, tf.zeros([], tf.int64))
        self._count.assign(0)
        return self._loop.due()
