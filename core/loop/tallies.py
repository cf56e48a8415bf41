"""Episode returns and learner stats, summed inside the graph until Python asks for them."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from hookrl.core.agent.engine import Engine
from hookrl.core.agent.learner import Update

_LOG_ROWS, _MOST_TICKS = 131_072, 16_384


@dataclasses.dataclass(frozen=True)
class Episode:
    """A finished training episode.

    Attributes:
        episode_return: the sum of the environment's own rewards.
        length: its steps.
        timestep: the policy's `global_timestep` when it ended.
        env_index: which copy of the environment it ran in.
    """

    episode_return: float
    length: int
    timestep: int
    env_index: int


def _variable(shape: list[int], dtype: tf.DType) -> tf.Variable:
    return tf.Variable(tf.zeros(shape, dtype), trainable=False)


class EpisodeLog:
    """A row for each step of all environments, of which it holds `ticks` between two `take`s."""

    def __init__(self, engine: Engine, num_envs: int) -> None:
        self._engine = engine
        self.ticks = min(max(64, _LOG_ROWS // num_envs), _MOST_TICKS)
        self._returns = _variable([num_envs], tf.float64)
        self._discounted = _variable([num_envs], tf.float32)
        self._log = _variable([self.ticks, num_envs, 3], tf.float64)
        self._written = _variable([], tf.int64)
        self.variables = {"returns": self._returns, "discounted": self._discounted}

    def add(self, step: dict[str, Any], live: tf.Tensor) -> None:
        engine, first = self._engine, step["t"] == 0
        total = tf.where(first, tf.zeros_like(self._returns), self._returns)
        total = self._returns.assign(
            tf.where(live, total + tf.cast(step["rewards"], tf.float64), self._returns)
        )
        ended = live & (step["terminateds"] | step["truncateds"])
        length = tf.cast(tf.where(ended, step["t"] + 1, 0), tf.float64)
        timestep = tf.fill(length.shape, tf.cast(engine.timestep, tf.float64))
        place = (self._written.assign_add(1) - 1) % self.ticks
        self._log.scatter_nd_update([[place]], tf.stack([total, length, timestep], 1)[None])
        if engine.reward_filter.variables:
            carried = tf.where(first, 0.0, engine.config.gamma * self._discounted)
            discounted = carried + engine.reward_filter.clipped(step["rewards"])
            engine.reward_filter.observe(discounted, live)
            self._discounted.assign(tf.where(live, discounted, self._discounted))

    def take(self) -> list[Episode]:
        log = self._log.numpy()[: int(self._written)]
        self._written.assign(0)
        ticks, envs = np.nonzero(log[:, :, 1])
        rows = zip(log[ticks, envs].tolist(), envs.tolist(), strict=True)
        return [Episode(total, int(length), int(time), env) for (total, length, time), env in rows]


class StatSums:
    """The means of the learner's stats. A skipped update is counted and otherwise left out."""

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._sums = _variable([len(names) + 2], tf.float64)
        self.variables = {"sums": self._sums}

    def add(self, update: Update) -> None:
        values = tf.stack([update.stats[name] for name in self._names] + [1.0])
        row = tf.concat([tf.where(update.skipped > 0, 0.0, values), [update.skipped]], 0)
        self._sums.assign_add(tf.cast(row, tf.float64))

    def take(self) -> dict[str, float]:
        *sums, count, skipped = self._sums.numpy().tolist()
        self._sums.assign(np.zeros(self._sums.shape))
        means = [total / count if count else float("nan") for total in sums]
        return {**dict(zip(self._names, means, strict=True)), "skipped_updates": int(skipped)}
