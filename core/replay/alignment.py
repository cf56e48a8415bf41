"""Finds the steps that a lane took at given times of the environment's clock."""

from typing import NamedTuple

import tensorflow as tf

from hookrl.core.batch.schema import CLOCK
from hookrl.core.replay.store import Store


class Found(NamedTuple):
    """`times` is that of a nearby step where the lane didn't act, or where it `is_forgotten`."""

    times: tf.Tensor
    has_acted: tf.Tensor
    is_forgotten: tf.Tensor


def clock_at(store: Store, times: tf.Tensor, lanes: tf.Tensor) -> tf.Tensor:
    times = tf.maximum(tf.minimum(times, store.ends(lanes) - 1), 0)
    return tf.cast(store.rows(times, lanes).column(CLOCK), tf.int64)


def find_steps(store: Store, lanes: tf.Tensor, clock: tf.Tensor) -> Found:
    """A binary search, which takes no turn at all for a lane that acts at every step."""
    every_lane = tf.range(store.num_envs, dtype=tf.int64)
    firsts, lasts = store.span().first, store.count - 1
    oldest, newest = (tf.gather(clock_at(store, x, every_lane), lanes) for x in (firsts, lasts))
    first, last = tf.gather(firsts, lanes), tf.gather(lasts, lanes)
    # The clock moves on by at least one with each step.
    low = tf.maximum(tf.minimum(last - (newest - clock), last), first)
    high = tf.minimum(first + (clock - oldest), last)

    def halve(low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        middle = (low + high) // 2
        is_later = (low < high) & (clock_at(store, middle, lanes) < clock)
        return tf.where(is_later, middle + 1, low), tf.where(is_later, high, middle)

    times, _ = tf.while_loop(lambda low, high: tf.reduce_any(low < high), halve, (low, high))
    has_acted = (last >= 0) & (clock_at(store, times, lanes) == clock)
    return Found(times, has_acted, (first > 0) & (clock < oldest))
