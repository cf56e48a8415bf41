"""Feeds a loop from runners. Each runner's environments have their own places in the store."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from hookrl.core.base.errors import WarnOnce
from hookrl.core.envs.final_infos import FinalInfos
from hookrl.core.envs.training_envs import TrainingEnvs
from hookrl.core.loop.feeds.feed import Feed
from hookrl.core.loop.fragments import FragmentLayout
from hookrl.core.loop.loop import Loop
from hookrl.core.loop.schedule import COLLECT, HALT, Compile, Piece, Step
from hookrl.core.ops.state_variables import state_variable
from hookrl.core.ops.values import read_values
from hookrl.core.runners.messages import Order
from hookrl.core.runners.pool import RunnerPool
from hookrl.core.xla.control_flow import repeat


class RunnerFeed(Feed):
    """An iteration takes a fragment from every runner; or, if they run ahead, from those ready.

    `weights` are the variables whose values the runners act with.
    """

    unfusable = "the learner waits for its runners in Python"

    def __init__(
        self,
        loop: Loop,
        pool: RunnerPool,
        weights: Mapping[str, Any],
        warn_once: WarnOnce,
        runs_ahead: bool,
    ) -> None:
        super().__init__(loop.clock.timestep, loop.clock.faults)
        self._loop, self.pool, self._weights = loop, pool, weights
        self._warn_once, self._runs_ahead = warn_once, runs_ahead
        (self._group,) = loop.learners
        self._own(pool.close)
        self._layout = FragmentLayout(self._group.experience.schema.stored_specs())
        lanes = self._group.num_lanes
        self._episodes = state_variable(tf.range(lanes) - lanes)
        self.variables = {"eps_id": self._episodes}
        self._should_stop: Callable[[], bool] = lambda: False
        self._received: list[tf.Tensor] = []
        self._has_heard_all = False
        self._final_infos = FinalInfos()
        self._doubts: dict[int, dict[Any, str]] = {}

    def prepare(self, should_stop: Callable[[], bool]) -> None:
        self._should_stop = should_stop

    def training_envs(self) -> TrainingEnvs | None:
        return TrainingEnvs(self._group.num_lanes, self.pool.ask_envs)

    def final_infos(self, group: int) -> FinalInfos:
        return self._final_infos

    def doubts(self) -> dict[Any, str]:
        """Those that every runner has."""
        each = list(self._doubts.values())
        first = each[0] if each else {}
        return {topic: doubt for topic, doubt in first.items() if all(topic in x for x in each)}

    def reopen_episodes(self, episodes: list[Any] | None, arrays: dict[str, Any]) -> str | None:
        return "the episodes of runners cannot be replayed"

    def piece(self, compiled: Compile) -> Piece:
        record = compiled(self._record)

        def collect() -> Any:
            self._received = self._received or self._receive()
            if not self._received:
                return HALT
            due = record(*self._received)
            if not self._loop.between_steps:
                self._received = []
            return due

        return collect

    def _order(self, first: int) -> None:
        timestep, updates = int(self._timestep), int(self._group.counters.num_grad_updates)
        self.pool.order(lambda: Order(read_values(self._weights), timestep, updates, first))

    def _receive(self) -> list[tf.Tensor]:
        group, pool, runs_ahead = self._group, self.pool, self._runs_ahead
        self._order(int(group.position))
        # Padding repeats stored steps, so the first iteration needs some from every runner.
        enough = 1 if runs_ahead and self._has_heard_all else pool.count
        fragments = pool.gather(enough, self._should_stop)
        if not fragments:
            return []
        self._has_heard_all = True
        if runs_ahead:
            self._order(0)
        matrices = self._layout.zeros(group.experience.fragment_length, group.num_lanes)
        restarted, width = np.zeros(group.num_lanes, bool), group.num_lanes // pool.count
        for index, fragment in fragments.items():
            own = slice(index * width, (index + 1) * width)
            restarted[own], self._doubts[index] = fragment.restarted, fragment.doubts
            for message in fragment.warnings:
                self._warn_once(message)
            for lane, info in fragment.final_infos:
                self._final_infos.add(own.start + lane, info)
            for matrix, part in zip(matrices, fragment.matrices, strict=True):
                matrix[:, own] = part
        if restarted.any():
            self._loop.cut_episodes([tf.constant(restarted)])
        return [tf.constant(matrix) for matrix in matrices]

    def _record(self, *matrices: tf.Tensor) -> tf.Tensor:
        group = self._group

        def record_one(_: Any) -> tf.Tensor:
            columns, live = self._layout.step(matrices, group.position.read_value())
            new = tf.where(live & (columns["t"] == 0), group.num_lanes, 0)
            columns["eps_id"] = self._episodes.read_value() + new
            self._episodes.assign(columns["eps_id"])
            return self._loop.record([Step(columns, live)])

        return repeat(lambda due: due == COLLECT, record_one, tf.constant(COLLECT, tf.int64))
