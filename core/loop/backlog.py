"""Steps that wait as `[time, lane, width]` matrices: to be stored later, or somewhere else."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from hookrl.core.batch.packing import Packing
from hookrl.core.batch.schema import BOOL
from hookrl.core.loop.loop import Loop
from hookrl.core.loop.schedule import COLLECT, HALT, Clock, Compile, Piece, Step
from hookrl.core.ops.variables import zero_variable
from hookrl.core.xla.control_flow import repeat

# The column that is false where no step was taken. Its name leaves `live` free for a hook.
LIVE = "step/live"
# What waits is a second copy of the steps, so a long or wide fragment is kept in several parts.
_MOST_BYTES, _MOST_STEPS = 4 * 2**20, 128


class FragmentLayout(Packing):
    """The columns of some steps, and `LIVE`."""

    def __init__(self, specs: Mapping[str, Any]) -> None:
        super().__init__({**specs, LIVE: BOOL})

    def variables(self, length: int, lanes: int) -> list[Any]:
        return [zero_variable([length, lanes, *each.shape], each.dtype) for each in self.matrices]

    def zeros(self, length: int, num_envs: int) -> list[Any]:
        """NumPy matrices in which nothing is live."""
        return [x.reshape(length, num_envs, -1) for x in self.allocate(length * num_envs)]

    def write(self, matrices: Sequence[tf.Variable], time: tf.Tensor, step: Step) -> None:
        rows = self.pack({**step.columns, LIVE: step.live})
        for matrix, row in zip(matrices, rows, strict=True):
            matrix.scatter_nd_update([[time]], row[None])

    def step(self, matrices: Sequence[Any], time: tf.Tensor) -> Step:
        """The step at one time."""
        columns = self.unpack([tf.gather(matrix, time) for matrix in matrices])
        live = columns.pop(LIVE)
        return Step(columns, live)


def steps_that_fit(specs: Sequence[Mapping[str, Any]], lanes: Sequence[int]) -> int:
    """How many steps of some groups may wait at a time."""
    size = sum(FragmentLayout(x).row_bytes * n for x, n in zip(specs, lanes, strict=True))
    return max(1, min(_MOST_BYTES // size, _MOST_STEPS))


class Backlog:
    """A loop as a sink that only counts each step, so that its call touches few variables.

    One more piece hands the steps over to the groups. It is due before any other, and before a
    halt, so nothing ever sees steps missing.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop, self._keeping, self.clock = loop, loop.num_pieces + 1, loop.clock
        specs, lanes = [x.step_specs for x in loop.groups], [x.num_lanes for x in loop.groups]
        self._length = length = steps_that_fit(specs, lanes)
        self._waiting = [
            (group, x, x.variables(length, group.num_lanes), zero_variable([length], tf.int64))
            for group, x in zip(loop.groups, map(FragmentLayout, specs), strict=True)
        ]
        self._count = zero_variable([], tf.int64)

    def start(self, until: tf.Tensor, max_updates: tf.Tensor) -> tf.Tensor:
        due = self._loop.start(until, max_updates)
        # Steps are left over only if an exception has ended the last call.
        return tf.where(self._count > 0, tf.constant(self._keeping, tf.int64), due)

    def record(self, steps: Sequence[Step], stop: Any = False) -> tf.Tensor:
        due, place = self._loop.count(steps, stop), self._count.read_value()
        for (group, layout, matrices, timesteps), step in zip(self._waiting, steps, strict=True):
            timesteps.scatter_nd_update([[place]], group.counters.timestep[None])
            layout.write(matrices, place, step)
        has_room = self._count.assign_add(1) < self._length
        return tf.where(has_room & (due == COLLECT), due, self._keeping)

    def cut_episodes(self, which: Sequence[tf.Tensor]) -> None:
        self._loop.cut_episodes(which)

    def pieces(self, compiled: Compile, compiled_learner: Compile) -> list[Piece]:
        return [*self._loop.pieces(compiled, compiled_learner), compiled(self._keep)]

    def _keep(self) -> tf.Tensor:
        def keep_one(place: tf.Tensor) -> tf.Tensor:
            for group, layout, matrices, timesteps in self._waiting:
                group.keep(layout.step(matrices, place), timesteps.sparse_read(place))
            return place + 1

        count = self._count.read_value()
        repeat(lambda place: place < count, keep_one, tf.zeros([], tf.int64))
        self._count.assign(0)
        return self._loop.due()


class Recorder:
    """A sink that only writes down up to `length` steps, in a runner or in an evaluation.

    `specs` and `lanes` have an entry for each group. The variables in `counts` count its steps.

    Attributes:
        restarted: whether episodes have been cut.
    """

    def __init__(
        self,
        clock: Clock,
        specs: Sequence[Mapping[str, Any]],
        lanes: Sequence[int],
        length: int,
        counts: Sequence[tf.Variable] = (),
    ) -> None:
        self.clock, self._counts, self.restarted = clock, counts, False
        self.layouts = list(map(FragmentLayout, specs))
        self._matrices = [x.variables(length, n) for x, n in zip(self.layouts, lanes, strict=True)]
        self._time, self._end = zero_variable([], tf.int64), zero_variable([], tf.int64)

    def start(self, until: Any, max_updates: Any = 0) -> tf.Tensor:
        """Start over, with room for `until` steps."""
        self._time.assign(0)
        self._end.assign(until)
        return self._due(False)

    def _due(self, stop: Any) -> tf.Tensor:
        goes_on = self.clock.is_sound() & (self._time < self._end) & tf.logical_not(stop)
        return tf.cast(tf.where(goes_on, COLLECT, HALT), tf.int64)

    def record(self, steps: Sequence[Step], stop: Any = False) -> tf.Tensor:
        for layout, matrices, step in zip(self.layouts, self._matrices, steps, strict=True):
            layout.write(matrices, self._time.read_value(), step)
        for count, step in zip(self._counts, steps, strict=False):
            count.assign_add(tf.reduce_sum(tf.cast(step.live, tf.int64)))
        self._time.assign_add(1)
        self.clock.count_step(steps)
        return self._due(stop)

    def take(self) -> list[list[Any]]:
        """Each group's matrices, as far as they are written."""
        length = int(self._time)
        return [[matrix.numpy()[:length] for matrix in own] for own in self._matrices]

    def cut_episodes(self, which: Sequence[tf.Tensor]) -> None:
        self.restarted = True

    def pieces(self, compiled: Compile, compiled_learner: Compile) -> list[Piece]:
        return []
