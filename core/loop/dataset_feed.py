"""Feeds a loop from a dataset: all its steps are stored at first, and then only time passes."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.agent.engine import Engine
from hookrl.core.base.errors import HookRLError
from hookrl.core.loop.feeds import Feed
from hookrl.core.loop.fragments import FragmentLayout
from hookrl.core.loop.loop import Compile, Loop, Piece
from hookrl.core.replay.sources import Source
from hookrl.core.xla.compiling import Compiled

_CHUNK_ROWS = 4096


def source_for(engine: Engine, rows: int) -> Source:
    """The algorithm's source, sized for a dataset, with one update in each iteration."""
    config = engine.config.replace(
        {"replay_buffer_config.capacity": rows},
        updates_per_iteration=1,
        num_steps_sampled_before_learning_starts=0,
    )
    source: Source = engine.algorithm.source(config, 1, engine.sequence_length)
    return source


def refuse_on_policy(engine: Engine) -> None:
    if not engine.algorithm.source._replayed:
        raise HookRLError(
            f"{engine.policy._origin[0]} learns from its own latest steps, so it cannot train on a "
            "dataset. Use an algorithm with replay."
        )


def fingerprint(columns: dict[str, Any]) -> str:
    digest = hashlib.sha256()
    for leaf in tree.flatten(columns):
        digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()


def _chunks(ends: Any, length: int) -> Iterator[slice]:
    """Runs of at most `length` rows, each of which stops at one of `ends`."""
    first = 0
    while first < ends[-1]:
        stop = int(ends[np.searchsorted(ends, first + length, side="right") - 1])
        yield slice(first, stop)
        first = stop


class DatasetFeed(Feed):
    """Each update counts as one timestep, which moves schedules and target networks."""

    def __init__(self, engine: Engine, loop: Loop, columns: dict[str, Any]) -> None:
        super().__init__(engine)
        self._loop, self._layout = loop, FragmentLayout(engine.schema)
        self.fingerprint = fingerprint(columns)
        rows, eager = len(columns["t"]), engine.config.execution == "eager"
        ends = np.arange(1, rows + 1)
        if engine.hooks.implementations("postprocess_trajectory"):
            ends = np.r_[np.flatnonzero(columns["t"][1:] == 0) + 1, rows]  # It gets whole episodes.
        length = min(rows, max(_CHUNK_ROWS, int(np.diff(ends, prepend=0).max())))
        keep = Compiled(self._keep, eager=False, jit=True)
        postprocess = Compiled(lambda: self._postprocess(length), eager, jit=False)
        columns = {**columns, "live": np.ones(rows, bool)}
        for chunk in _chunks(ends, length):
            matrices = self._layout.allocate(length)
            for name, views in self._layout.views(matrices).items():
                for view, leaf in zip(views, tree.flatten(columns[name]), strict=True):
                    view[: chunk.stop - chunk.start] = leaf[chunk]
            keep(*(tf.constant(matrix[:, None]) for matrix in matrices))
            postprocess()
        loop.episodes.take()  # They are not the policy's own.
        self.raise_fault()

    def _keep(self, *matrices: tf.Tensor) -> None:
        def keep_one(time: tf.Tensor) -> list[tf.Tensor]:
            self._loop.keep(*self._layout.step(matrices, time))
            return [time + 1]

        length = matrices[0].shape[0]
        tf.while_loop(lambda time: time < length, keep_one, [0], parallel_iterations=1)

    def _postprocess(self, length: int) -> None:
        self._engine.observation_filter.commit()
        self._engine.reward_filter.commit()
        self._loop.postprocess(length)
        self._loop.store.end_fragment()

    def piece(self, compiled: Compile) -> Piece:
        return compiled(self._loop.tick)
