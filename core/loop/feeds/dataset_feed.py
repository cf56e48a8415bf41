"""Feeds a loop from a dataset: all its steps are stored at first, and then only time passes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.loop.feeds.feed import Feed
from hookrl.core.loop.fragments import LIVE, FragmentLayout
from hookrl.core.loop.group import Group
from hookrl.core.loop.loop import Loop
from hookrl.core.loop.schedule import Compile, Piece
from hookrl.core.xla.compiling import Compiled
from hookrl.core.xla.control_flow import repeat

_CHUNK_ROWS = 4096


class DatasetFeed(Feed):
    """Each update counts as one timestep, which moves schedules and target networks.

    Attributes:
        fingerprint: that of the dataset's columns.
        saved_as: the file that holds its stored steps. They never change, so one is enough.
    """

    def __init__(self, loop: Loop, fingerprint: str) -> None:
        super().__init__(loop.clock.timestep, loop.clock.faults)
        self._loop, self.fingerprint = loop, fingerprint
        self.saved_as: dict[str, Any] | None = None

    def piece(self, compiled: Compile) -> Piece:
        return compiled(self._loop.tick)


def store_dataset(group: Group, columns: dict[str, Any], eager: bool) -> None:
    """Keep and postprocess all its steps, a few thousand at a time."""
    experience, rows = group.experience, len(columns["t"])
    layout = FragmentLayout(experience.schema.stored_specs())
    ends = np.arange(1, rows + 1)
    if group.postprocesses:  # The hook gets whole episodes.
        ends = np.r_[np.flatnonzero(columns["t"][1:] == 0) + 1, rows]
    length = min(rows, max(_CHUNK_ROWS, int(np.diff(ends, prepend=0).max())))

    def keep(*matrices: tf.Tensor) -> None:
        def keep_one(time: tf.Tensor) -> tf.Tensor:
            experience.keep(layout.step(matrices, time))
            return time + 1

        repeat(lambda time: time < length, keep_one, 0)

    def postprocess() -> None:
        group.finish_steps(length)
        experience.store.end_fragment()

    keep_chunk = Compiled(keep, eager=False, jit=True)
    postprocess_chunk = Compiled(postprocess, eager, jit=False)
    columns = {**columns, LIVE: np.ones(rows, bool)}
    for chunk in _chunks(ends, length):
        matrices = layout.allocate(length)
        for name, views in layout.views(matrices).items():
            for view, leaf in zip(views, tree.flatten(columns[name]), strict=True):
                view[: chunk.stop - chunk.start] = leaf[chunk]
        keep_chunk(*(tf.constant(matrix[:, None]) for matrix in matrices))
        postprocess_chunk()


def _chunks(ends: Any, length: int) -> Iterator[slice]:
    """Runs of at most `length` rows, each of which stops at one of `ends`."""
    first = 0
    while first < ends[-1]:
        stop = int(ends[np.searchsorted(ends, first + length, side="right") - 1])
        yield slice(first, stop)
        first = stop
