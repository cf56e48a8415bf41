"""Sampling in proportion to priorities, in O(log n)."""

import math

import tensorflow as tf

from hookrl.core.ops.random import random_uniform
from hookrl.core.ops.transforms import select

# A wide tree has few levels, and a node's children share a cache line.
_WIDTH = 16


class SumTree:
    """Priorities and their sums. Parents are recomputed, as adding float32 deltas would drift."""

    def __init__(self, size: int) -> None:
        self.levels: list[tf.Variable] = []
        while not self.levels or size > 1:
            size = math.ceil(size / _WIDTH)
            self.levels.append(tf.Variable(tf.zeros([size, _WIDTH]), trainable=False))

    def set(self, leaves: tf.Tensor, priorities: tf.Tensor) -> None:
        for level in self.levels:
            leaves, child = leaves // _WIDTH, leaves % _WIDTH
            level.scatter_nd_update(tf.stack([leaves, child], 1), priorities)
            priorities = tf.reduce_sum(tf.gather(level, leaves), 1)

    def get(self, leaves: tf.Tensor) -> tf.Tensor:
        return select(tf.gather(self.levels[0], leaves // _WIDTH), leaves % _WIDTH)

    def sample(self, count: int, seed: tf.Tensor) -> tf.Tensor:
        """Independent draws of leaves. One whose priority is 0 is never drawn."""
        # Exponential clocks: the child whose clock rings first wins with odds of its share.
        clocks = -tf.math.log(random_uniform([len(self.levels), count, _WIDTH], seed))
        nodes = tf.zeros([count], tf.int64)
        for level, clock in zip(reversed(self.levels), tf.unstack(clocks), strict=True):
            nodes = nodes * _WIDTH + tf.argmax(tf.gather(level, nodes) / clock, 1)
        return nodes
