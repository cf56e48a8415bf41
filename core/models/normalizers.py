"""Running statistics that standardise observations and scale rewards.

Steps are stored raw and normalised when they are read. New steps change the statistics only at
`commit`, so that a rollout is learnt from with the statistics that it was collected with.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tree
from gymnasium import spaces

from hookrl.core.ops.nests import where_rows
from hookrl.core.spaces.reader import leaf_spaces, observation_spec

_CLIP = 10.0


class RunningMoments:
    """Mean and variance, merged batch by batch in float64 (Chan et al. 1979)."""

    def __init__(self, shape: Sequence[int]) -> None:
        def variable(name: str, value: tf.Tensor) -> tf.Variable:
            return tf.Variable(value, trainable=False, name=name)

        self._count = variable("count", tf.zeros([], tf.float64))
        self._mean = variable("running_mean", tf.zeros(shape, tf.float64))
        self._squares = variable("squares", tf.zeros(shape, tf.float64))
        self.mean = variable("mean", tf.zeros(shape))
        self.std = variable("std", tf.ones(shape))
        self.variables = [self._count, self._mean, self._squares, self.mean, self.std]

    def observe(self, rows: tf.Tensor, live: tf.Tensor) -> None:
        shifted = where_rows(live, tf.cast(rows, tf.float64) - self._mean)
        count = self._count.assign_add(tf.reduce_sum(tf.cast(live, tf.float64)))
        total = tf.reduce_sum(shifted, 0)
        step = total / tf.maximum(count, 1.0)
        self._squares.assign_add(tf.reduce_sum(tf.square(shifted), 0) - total * step)
        self._mean.assign_add(step)

    def commit(self) -> None:
        variance = tf.maximum(self._squares / tf.maximum(self._count, 1.0), 0.0)
        self.mean.assign(tf.cast(self._mean, tf.float32))
        # What has not varied yet is left unscaled, rather than blown up when it first does.
        self.std.assign(tf.cast(tf.where(variance > 1e-12, tf.sqrt(variance), 1.0), tf.float32))


class ObservationNormalizer:
    """Standardises each `Box`, but for uint8 ones and those within [0, 1], such as masks.

    With `every_box`, it spares only what may be a mask: a part of the observation within [0, 1].
    """

    def __init__(
        self, space: spaces.Space[Any], enabled: bool, integers: bool, every_box: bool
    ) -> None:
        self._moments: dict[int, RunningMoments] = {}
        self._integers: list[int] = []
        leaves = leaf_spaces(space) if enabled else []
        for i, leaf in enumerate(leaves):
            if not isinstance(leaf, spaces.Box):
                continue
            if leaf.low.min() >= 0 and leaf.high.max() <= 1 and not (every_box and leaf is space):
                continue
            dtype = observation_spec(leaf).dtype
            if dtype == tf.int32 and integers:
                self._integers.append(i)
            if dtype == tf.float32 or i in self._integers or every_box:
                self._moments[i] = RunningMoments(leaf.shape)
        self.variables = self._all_variables()

    def _all_variables(self) -> list[tf.Variable]:
        return [each for part in self._moments.values() for each in part.variables]

    @property
    def changes_integers(self) -> bool:
        return bool(self._integers)

    def spare_integers(self) -> None:
        """From now on, leave integers as they are."""
        while self._integers:
            del self._moments[self._integers.pop()]
        self.variables[:] = self._all_variables()

    def observe(self, observations: Any, live: tf.Tensor) -> None:
        leaves = tree.flatten(observations)
        for i, moments in self._moments.items():
            moments.observe(leaves[i], live)

    def commit(self) -> None:
        for moments in self._moments.values():
            moments.commit()

    def __call__(self, observations: Any) -> Any:
        leaves = tree.flatten(observations)
        for i, moments in self._moments.items():
            leaves[i] = _clip((tf.cast(leaves[i], tf.float32) - moments.mean) / moments.std)
        return tree.unflatten_as(observations, leaves)


class RewardNormalizer:
    """Divides rewards by the standard deviation of the discounted return so far."""

    def __init__(self, enabled: bool, limit: bool | float) -> None:
        """`limit` is the config's `clip_rewards`."""
        self._limit = limit
        self._moments = RunningMoments([]) if enabled else None
        self.variables = self._moments.variables if self._moments else []

    def clipped(self, rewards: tf.Tensor) -> tf.Tensor:
        if self._limit is True:
            return tf.sign(rewards)
        return _clip(rewards, self._limit) if self._limit else rewards

    def observe(self, discounted_returns: tf.Tensor, live: tf.Tensor) -> None:
        if self._moments:
            self._moments.observe(discounted_returns, live)

    def commit(self) -> None:
        if self._moments:
            self._moments.commit()

    def __call__(self, rewards: tf.Tensor) -> tf.Tensor:
        rewards = self.clipped(rewards)
        return _clip(rewards / self._moments.std) if self._moments else rewards


def _clip(x: tf.Tensor, limit: float = _CLIP) -> tf.Tensor:
    return tf.minimum(tf.maximum(x, -limit), limit)
