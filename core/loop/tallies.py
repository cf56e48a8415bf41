"""Episode returns and learner stats, summed inside the graph until Python asks for them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from hookrl.core.agent.learner import Update
from hookrl.core.batch.schema import BOOL, FLOAT, INT
from hookrl.core.loop.schedule import Step
from hookrl.core.ops.state_variables import zero_variable

_LOG_ROWS, _MOST_TICKS = 131_072, 16_384


@dataclasses.dataclass(frozen=True)
class Episode:
    """A finished training episode.

    Attributes:
        episode_return: the sum of the environment's own rewards.
        length: its steps.
        timestep: the policy's `global_timestep` when it ended.
        env_index: which copy of the environment it ran in.
        agent: whose episode it was, in a PettingZoo environment.
        info: the `info` of its last step. A `TensorEnv` has none.
    """

    episode_return: float
    length: int
    timestep: int
    env_index: int
    agent: Any = None
    info: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)


class EpisodeLog:
    """A row for each step of all lanes, of which it holds `ticks` between two `take`s.

    Attributes:
        returns: each lane's sum of rewards in its open episode.
    """

    READS: ClassVar = {"t": INT, "rewards": FLOAT, "terminateds": BOOL, "truncateds": BOOL}

    def __init__(self, num_lanes: int) -> None:
        self.ticks = min(max(64, _LOG_ROWS // num_lanes), _MOST_TICKS)
        self.returns = zero_variable([num_lanes], tf.float64)
        self._log = zero_variable([self.ticks, num_lanes, 3], tf.float64)
        self._written = zero_variable([], tf.int64)

    def add(self, step: Step, timestep: tf.Tensor) -> None:
        columns, live = step
        earlier = tf.where(columns["t"] == 0, tf.zeros_like(self.returns), self.returns)
        total = earlier + tf.cast(columns["rewards"], tf.float64)
        total = self.returns.assign(tf.where(live, total, self.returns))
        ended = live & (columns["terminateds"] | columns["truncateds"])
        length = tf.cast(tf.where(ended, columns["t"] + 1, 0), tf.float64)
        time = tf.fill(length.shape, tf.cast(timestep, tf.float64))
        place = (self._written.assign_add(1) - 1) % self.ticks
        self._log.scatter_nd_update([[place]], tf.stack([total, length, time], 1)[None])

    def take(
        self, agents: Sequence[Any] = (), take_info: Callable[[int], Any] = lambda lane: {}
    ) -> list[Episode]:
        """`agents` has the ids of each copy's lanes, if they have any."""
        log = self._log.numpy()[: int(self._written)]
        self._written.assign(0)
        ticks, lanes = np.nonzero(log[:, :, 1])
        episodes, ids = [], agents or [None]
        for (total, length, time), lane in zip(
            log[ticks, lanes].tolist(), lanes.tolist(), strict=True
        ):
            copy, place = divmod(lane, len(ids))
            info = take_info(lane)
            episodes.append(Episode(total, int(length), int(time), copy, ids[place], info))
        return episodes


class StatSums:
    """The means of the learner's stats. A skipped update is counted and otherwise left out."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self._sums = zero_variable([len(names) + 2], tf.float64)
        self._labels = [*(f"sum/{name}" for name in names), "updates", "skipped"]

    def add(self, update: Update) -> None:
        values = tf.stack([update.stats[name] for name in self.names] + [1.0])
        row = tf.concat([tf.where(update.skipped > 0, 0.0, values), [update.skipped]], 0)
        self._sums.assign_add(tf.cast(row, tf.float64))

    def take(self) -> dict[str, float]:
        *sums, count, skipped = self._sums.numpy().tolist()
        self._sums.assign(np.zeros(self._sums.shape))
        means = [total / count if count else float("nan") for total in sums]
        return {**dict(zip(self.names, means, strict=True)), "skipped_updates": int(skipped)}

    def values(self) -> dict[str, Any]:
        """The sums so far, by name."""
        return dict(zip(self._labels, self._sums.numpy(), strict=True))

    def restore(self, values: Mapping[str, Any]) -> None:
        """A stat that is new has no mean in the report that is under way."""
        unknown = np.nan if values.get("updates") else 0.0
        self._sums.assign(np.array([values.get(label, unknown) for label in self._labels], float))
