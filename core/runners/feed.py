"""Feeds a loop from runners. Each runner's environments have their own places in the store."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.base.errors import ConfigError
from hookrl.core.envs.lanes import Seating
from hookrl.core.envs.step_arrays import FinalInfos
from hookrl.core.envs.wrappers import TrainingEnvs
from hookrl.core.loop.backlog import FragmentLayout
from hookrl.core.loop.feeds import Feed
from hookrl.core.loop.loop import Loop
from hookrl.core.loop.schedule import COLLECT, HALT, Compile, Piece, Step
from hookrl.core.loop.wiring import Members, quoted
from hookrl.core.ops.variables import read_values, state_variable, zero_variable
from hookrl.core.runners.pool import RunnerPool
from hookrl.core.runners.runner import Assignment, Order
from hookrl.core.xla.control_flow import repeat


class RunnerFeed(Feed):
    """Takes as many steps from every runner as no group can overrun; or from those that are ready.

    The latter is for runners that run ahead, as they act on while the learner learns.
    """

    unfusable = "the learner waits for its runners in Python"

    def __init__(self, members: Members, seating: Seating, loop: Loop, pool: RunnerPool) -> None:
        super().__init__(loop.clock)
        self._own(pool.close)
        self._loop, self.pool, self._copies = loop, pool, seating.copies
        self._warn_once = next(iter(members.values())).warn_once
        self._weights = [parts.acting_variables() for parts in members.values()]
        self._runs_ahead = any(parts.config.async_env_runners for parts in members.values())
        if self._runs_ahead and any(group.experience.others for group in loop.learners):
            raise ConfigError(
                "A hook reads other agents' steps, which needs runners that keep one time. Leave "
                "async_env_runners off.",
                "async_env_runners",
            )
        specs = [dict(group.step_specs) for group in loop.groups]
        self._layouts = list(map(FragmentLayout, specs))
        length = min(group.experience.fragment_length for group in loop.learners)
        self._assignment = Assignment(seating, specs, length)
        self._episodes = [state_variable(tf.range(x.num_lanes) - x.num_lanes) for x in loop.groups]
        for name, episodes in zip(members, self._episodes, strict=True):
            self.variables[f"{quoted(name)}/eps_id" if seating.are_named else "eps_id"] = episodes
        self.final_infos = [FinalInfos(collections.deque) for _ in loop.groups]
        self._should_stop: Callable[[], bool] = lambda: False
        self._received: list[Any] = []
        self._time, self._has_heard_all = zero_variable([], tf.int64), False
        self._doubts: dict[int, dict[Any, str]] = {}
        pool.ask_all("take_on", self._assignment)

    def prepare(self, should_stop: Callable[[], bool]) -> None:
        self._should_stop = should_stop

    def training_envs(self) -> TrainingEnvs | None:
        return TrainingEnvs(self._copies, self.pool.ask_envs)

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
            if self._time == self._received[0]:
                self._received = []
            return due

        return collect

    def _order(self, steps: int) -> None:
        def make() -> Order:
            counters = [group.counters for group in self._loop.groups]
            counts = [(int(each.timestep), int(each.num_grad_updates)) for each in counters]
            weights = list(map(read_values, self._weights))
            return Order(self._assignment, weights, counts, int(self.clock.timestep), steps)

        self.pool.order(make)

    def _receive(self) -> list[Any]:
        """How many steps have come, from how many copies, and each group's matrices."""
        groups, pool, length = self._loop.groups, self.pool, self._assignment.length
        self._order(
            min(x.experience.fragment_length - int(x.position) for x in self._loop.learners)
        )
        # Padding repeats stored steps, so the first iteration needs some from every runner.
        enough = 1 if self._runs_ahead and self._has_heard_all else pool.count
        fragments = pool.gather(enough, self._should_stop)
        if not fragments:
            return []
        self._has_heard_all = True
        if self._runs_ahead:
            self._order(length)
        matrices = [
            x.zeros(length, g.num_lanes) for x, g in zip(self._layouts, groups, strict=True)
        ]
        restarted = np.zeros(pool.count, bool)
        for index, fragment in fragments.items():
            restarted[index], self._doubts[index] = fragment.restarted, fragment.doubts
            for message in fragment.warnings:
                self._warn_once(message)
            for place, own in enumerate(fragment.matrices):
                steps, width = own[0].shape[:2]
                for lane, info in fragment.final_infos[place] if fragment.final_infos else ():
                    self.final_infos[place][index * width + lane].append(info)
                for matrix, part in zip(matrices[place], own, strict=True):
                    matrix[:steps, index * width : (index + 1) * width] = part
        if restarted.any():
            self._loop.cut_episodes(
                [np.repeat(restarted, x.num_lanes // pool.count) for x in groups]
            )
        self._time.assign(0)
        steps = max(len(each.matrices[0][0]) for each in fragments.values())
        sizes = np.int64(steps), np.int64(len(fragments) * self._copies // pool.count)
        return list(tree.map_structure(tf.constant, [*sizes, *matrices]))

    def _record(self, steps: tf.Tensor, copies: tf.Tensor, *matrices: Any) -> tf.Tensor:
        def record_one(_: Any) -> tf.Tensor:
            time, taken = self._time.assign_add(1) - 1, list[Step]()
            for layout, own, episodes in zip(self._layouts, matrices, self._episodes, strict=True):
                taken.append(step := layout.step(own, time))
                new = tf.where(step.live & (step.columns["t"] == 0), step.live.shape[0], 0)
                step.columns["eps_id"] = episodes.read_value() + new
                episodes.assign(step.columns["eps_id"])
            return self._loop.record(taken, copies=copies)

        first = tf.constant(COLLECT, tf.int64)
        return repeat(lambda due: (self._time < steps) & (due == COLLECT), record_one, first)
