"""Datasets in the stores of a loop: to learn from alone, or beside an environment's steps."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.base.errors import DataError
from hookrl.core.datasets.columns import GAME
from hookrl.core.envs.lanes import Seating
from hookrl.core.loop.backlog import LIVE, FragmentLayout
from hookrl.core.loop.feeds import Feed
from hookrl.core.loop.group import FrozenGroup, Group, LoggedShare
from hookrl.core.loop.loop import Loop
from hookrl.core.loop.schedule import Compile, Piece
from hookrl.core.ops.variables import zero_variable
from hookrl.core.replay.sources import Replay
from hookrl.core.xla.compiling import Compiled
from hookrl.core.xla.control_flow import repeat

_CHUNK_ROWS = 4096
# Of a dataset that comes in parts, this many are in the store at a time.
PARTS_HELD = 16
# For each group, the columns of each of its lanes.
Lanes = Sequence[Sequence[dict[str, Any]]]


@dataclasses.dataclass(eq=False)
class LoggedSteps:
    """A loop whose lanes each have room for `rows` steps of a dataset.

    Attributes:
        fingerprint: that of the dataset.
        saved_as: the file that holds its stored steps, if they have not changed since.
    """

    loop: Loop
    seating: Seating
    rows: int
    fingerprint: str
    saved_as: dict[str, Any] | None = None

    @property
    def groups(self) -> dict[str, Group | FrozenGroup]:
        return dict(zip(self.seating.ids, self.loop.groups, strict=True))

    def share_of(self, name: str, group: Group, seating: Seating, fraction: float) -> Any:
        """What the group of that name takes from these for each minibatch, if anything."""
        own, source = self.groups.get(name), group.experience.source
        if not (isinstance(own, Group) and isinstance(source, Replay) and fraction):
            return None
        if (own.experience.others or group.experience.others) and self.seating.ids != seating.ids:
            raise DataError(
                f"A hook reads other agents, so the logs need the environment's agents, "
                f"{list(seating.order)}. They have {list(self.seating.order)}. To train without "
                "them, pass demonstrations=False."
            )
        total = source.batch_size // source.sequence_length
        if fraction < 1 and total == 1:
            raise DataError(
                "A minibatch of one step or sequence cannot be shared with the logs. Raise "
                "train_batch_size, or pass demonstrations=False."
            )
        count = total if fraction == 1 else min(max(1, round(fraction * total)), total - 1)
        return LoggedShare(own.experience, count, total - count)


class DatasetFeed(Feed):
    """Each update counts as one timestep, which moves schedules and target networks."""

    has_own_loop = True

    def __init__(self, logged: LoggedSteps) -> None:
        super().__init__(logged.loop.clock)
        self.logged = logged

    def piece(self, compiled: Compile) -> Piece:
        return compiled(self.logged.loop.tick)


class PartsFeed(DatasetFeed):
    """The next of a dataset's parts replaces the oldest once as many rows have been sampled.

    `read(number)` gives the lanes of one part. Each pass over the parts has an order of its own.
    """

    def __init__(
        self, logged: LoggedSteps, read: Callable[[int], Lanes], count: int, seed: int, eager: bool
    ) -> None:
        super().__init__(logged)
        self._read, self._count, self._seed = read, count, seed
        self._filler = Filler(logged.loop, eager)
        self._taken, self._next_at = zero_variable([], tf.int64), zero_variable([], tf.int64)
        self.variables = {"parts_taken": self._taken, "next_part_at": self._next_at}

    def supply(self, until: int) -> int:
        loop, timestep = self.logged.loop, int(self.clock.timestep)
        if timestep >= self._next_at and timestep < until and loop.between_steps:
            rows = self._take_next()
            while int(self._taken) < min(PARTS_HELD, self._count):
                self._take_next()
            batch_size = loop.learners[0].experience.source.batch_size
            self._next_at.assign(timestep + max(1, rows // batch_size))
        return min(until, int(self._next_at))

    def _take_next(self) -> int:
        taken = int(self._taken)
        passes, place = divmod(taken, self._count)
        order = np.random.default_rng([self._seed, passes]).permutation(self._count)
        lanes = self._read(int(order[place]))
        self.logged.saved_as = None
        self._filler.store(lanes, first_episode=taken * self.logged.rows // PARTS_HELD % 2**30)
        self._taken.assign(taken + 1)
        return len(lanes[0][0]["t"])


class Filler:
    """Keeps and postprocesses the steps of datasets, a few thousand at a time."""

    def __init__(self, loop: Loop, eager: bool) -> None:
        self._loop, self._eager, self._length = loop, eager, 0
        self._groups = [group for group in loop.groups if group.store]

    def store(self, steps: Lanes, first_episode: int = 0) -> None:
        loop = self._loop
        steps = [own for group, own in zip(loop.groups, steps, strict=True) if group.store]
        lanes = [columns for own in steps for columns in own]
        marks: list[Any] = [np.arange(len(each["t"])) for each in lanes]
        if any(group.postprocesses for group in loop.learners):  # The hook gets whole episodes.
            marks = [each.get(GAME, each["eps_id"]) for each in lanes]
        places = np.arange(max(each[-1] for each in marks) + 2)
        # For each lane, how many of its rows lie before each place at which a chunk may stop.
        ends = np.stack([np.searchsorted(each, places) for each in marks])
        length = int(min(ends.max(), max(_CHUNK_ROWS, np.diff(ends).max())))
        if length > self._length:
            self._compile(max(length, 2 * self._length))
        for chunk in map(iter, _chunks(ends, self._length)):
            for keep, own in zip(self._keepers, steps, strict=True):
                keep([(columns, next(chunk)) for columns in own], first_episode)
            self._postprocess()

    def _compile(self, length: int) -> None:
        learners = self._loop.learners

        def postprocess() -> None:
            for group in learners:
                group.finish_steps(length)
                group.store.end_fragment()

        self._length, self._keepers = length, [_keeper(group, length) for group in self._groups]
        self._postprocess = Compiled(postprocess, self._eager, jit=False)


def _keeper(group: Group | FrozenGroup, length: int) -> Any:
    """A function that stores some rows of each lane's columns."""
    layout = FragmentLayout(group.step_specs)

    def keep_all(*matrices: tf.Tensor) -> None:
        def keep_one(time: tf.Tensor) -> tf.Tensor:
            group.store_step(layout.step(matrices, time))
            return time + 1

        repeat(lambda time: time < length, keep_one, 0)

    def keep(chunk: list[tuple[Mapping[str, Any], slice]], first_episode: int) -> None:
        matrices = layout.zeros(length, len(chunk))
        for lane, (columns, rows) in enumerate(chunk):
            views = layout.views([matrix[: rows.stop - rows.start, lane] for matrix in matrices])
            views.pop(LIVE)[0][:] = True
            for name, own in views.items():
                for view, leaf in zip(own, tree.flatten(columns[name]), strict=True):
                    view[:] = leaf[rows]
            views["eps_id"][0][:] = first_episode + columns["eps_id"][rows] * len(chunk) + lane
        compiled(*map(tf.constant, matrices))

    compiled = Compiled(keep_all, eager=False, jit=True)
    return keep


def _chunks(ends: Any, length: int) -> Iterator[list[slice]]:
    """For each lane, runs of at most `length` rows, which stop at the same place of `ends`."""
    first = 0
    while first < ends.shape[1] - 1:
        stop = min(int(np.searchsorted(own, own[first] + length, "right")) - 1 for own in ends)
        yield [slice(own[first], own[stop]) for own in ends]
        first = stop
