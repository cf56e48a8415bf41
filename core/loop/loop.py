"""Runs a list of groups by one clock."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hookrl.core.loop.group import END, FrozenGroup, Group
from hookrl.core.loop.schedule import COLLECT, HALT, Clock, Compile, Piece, Step

# A group has a piece for each of its phases but COLLECT.
_PIECES_OF_A_GROUP = END


class Loop:
    """All groups take each step together. Then each whose fragment is full learns, in turn."""

    def __init__(self, clock: Clock, groups: Sequence[Group | FrozenGroup]) -> None:
        self.clock, self.groups = clock, list(groups)
        self.learners = [group for group in groups if isinstance(group, Group)]
        self.num_pieces = _PIECES_OF_A_GROUP * len(self.learners)

    @property
    def between_steps(self) -> bool:
        """Whether no update is owed for the steps so far."""
        return all(int(group.phase) == COLLECT for group in self.learners)

    def start(self, until: tf.Tensor, max_updates: tf.Tensor) -> tf.Tensor:
        self.clock.allow(until, max_updates)
        return self.due()

    def record(self, steps: Sequence[Step], stop: Any = False, copies: Any = None) -> tf.Tensor:
        due = self.count(steps, stop, copies)
        for group, step in zip(self.groups, steps, strict=True):
            group.keep(step, group.counters.timestep.read_value())
        return due

    def count(self, steps: Sequence[Step], stop: Any, copies: Any = None) -> tf.Tensor:
        """The part of `record` on which the next action and the next piece depend."""
        for group, step in zip(self.groups, steps, strict=True):
            group.count(step)
        self.clock.count_step(steps, copies)
        self.clock.stop_if(stop)
        return self.due()

    def tick(self) -> tf.Tensor:
        """In place of `record`, where there is nothing to collect."""
        for group in self.learners:
            group.tick()
        return self.due()

    def cut_episodes(self, which: Sequence[tf.Tensor]) -> None:
        for group, lanes in zip(self.groups, which, strict=True):
            if group.store is not None:
                group.store.cut_episodes(lanes)

    def pieces(self, compiled: Compile, compiled_learner: Compile) -> list[Piece]:
        pieces = []
        for group in self.learners:
            pieces += self._pieces_of(group, compiled, compiled_learner)
        return pieces

    def _pieces_of(self, group: Group, compiled: Compile, compiled_learner: Compile) -> list[Piece]:
        @compiled
        def begin() -> tf.Tensor:
            group.begin()
            return self.due()

        @compiled_learner
        def learn(shared: Any, own: Any) -> tf.Tensor:
            # From the iteration's first step, so that the last one still has a rate.
            behind = group.experience.fragment_length * (self.clock.copies or group.num_lanes)
            group.learn(shared, own, self.clock.share_left(behind))
            self.clock.count_update()
            return self.due()

        @compiled
        def end() -> tf.Tensor:
            group.end()
            return self.due()

        sample = compiled(group.sample)
        return [begin, lambda: learn(*sample()), end]

    def due(self) -> tf.Tensor:
        """The piece of the first group that owes work; else the next step, if there may be one."""
        due = tf.where(self.clock.may_collect(), np.int64(COLLECT), HALT)
        for index in reversed(range(len(self.learners))):
            phase = self.learners[index].phase.read_value()
            due = tf.where(phase != COLLECT, phase + index * _PIECES_OF_A_GROUP, due)
        return tf.where(self.clock.may_work(), due, HALT)
