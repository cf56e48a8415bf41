"""Feeds a loop from runners. Each runner's environments have their own places in the store."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from hookrl.core.agent.engine import Engine
from hookrl.core.agent.state import read_values
from hookrl.core.loop.feeds import Feed
from hookrl.core.loop.fragments import FragmentLayout
from hookrl.core.loop.loop import COLLECT, HALT, Compile, Loop, Piece
from hookrl.core.runners.pool import RunnerPool
from hookrl.core.runners.runner import Order
from hookrl.core.xla.control_flow import repeat


class RunnerFeed(Feed):
    """An iteration takes a fragment from every runner, or with `async_env_runners` those ready."""

    unfusable = "the learner waits for its runners in Python"

    def __init__(self, engine: Engine, loop: Loop, pool: RunnerPool) -> None:
        super().__init__(engine)
        self._loop, self.pool = loop, pool
        self._own(pool.close)
        self._layout, self._weights = FragmentLayout(engine.schema), engine.state.weights()
        self._episodes = tf.Variable(tf.range(loop.num_envs) - loop.num_envs, trainable=False)
        self.variables = {"runners/episodes": self._episodes}
        self._should_stop: Callable[[], bool] = lambda: False
        self._received: list[tf.Tensor] = []
        self._has_heard_all = False
        self._doubts: dict[int, dict[Any, str]] = {}

    def prepare(self, should_stop: Callable[[], bool]) -> None:
        self._should_stop = should_stop

    def doubts(self) -> dict[Any, str]:
        """Those that every runner has."""
        each = list(self._doubts.values())
        first = each[0] if each else {}
        return {topic: doubt for topic, doubt in first.items() if all(topic in x for x in each)}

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
        engine = self._engine
        counters = int(engine.timestep), int(engine.num_grad_updates)
        self.pool.order(lambda: Order(read_values(self._weights), *counters, first))

    def _receive(self) -> list[tf.Tensor]:
        loop, pool, runs_ahead = self._loop, self.pool, self._engine.config.async_env_runners
        self._order(int(loop.position))
        # Padding repeats stored steps, so the first iteration needs some from every runner.
        enough = 1 if runs_ahead and self._has_heard_all else pool.count
        fragments = pool.gather(enough, self._should_stop)
        if not fragments:
            return []
        self._has_heard_all = True
        if runs_ahead:
            self._order(0)
        matrices = self._layout.zeros(loop.fragment_length, loop.num_envs)
        restarted, width = np.zeros(loop.num_envs, bool), loop.num_envs // pool.count
        for index, fragment in fragments.items():
            own = slice(index * width, (index + 1) * width)
            restarted[own], self._doubts[index] = fragment.restarted, fragment.doubts
            for message in fragment.warnings:
                self._engine.warn_once(message)
            for matrix, part in zip(matrices, fragment.matrices, strict=True):
                matrix[:, own] = part
        if restarted.any():
            loop.cut_episodes(tf.constant(restarted))
        return [tf.constant(matrix) for matrix in matrices]

    def _record(self, *matrices: tf.Tensor) -> tf.Tensor:
        loop = self._loop

        def record_one(_: Any) -> tf.Tensor:
            step, live = self._layout.step(matrices, loop.position.read_value())
            new = tf.where(live & (step["t"] == 0), loop.num_envs, 0)
            return loop.record({**step, "eps_id": self._episodes.assign_add(new)}, live)

        return repeat(lambda due: due == COLLECT, record_one, tf.constant(COLLECT, tf.int64))
