"""Finds the steps that a lane took at given times of the environment's clock."""

from typing import Any, NamedTuple

import tensorflow as tf

from hookrl.core.batch.schema import CLOCK
from hookrl.core.replay.store import Store


class Found(NamedTuple):
    """Where the lane didn't act, `times` is that of its next step, or else of its last."""

    times: tf.Tensor
    has_acted: tf.Tensor
    is_forgotten: tf.Tensor


class Stretch(NamedTuple):
    """How many `steps` the same agents take together, and whether others then carry on."""

    steps: tf.Tensor
    is_recast: tf.Tensor


def marked_clock(clock: tf.Tensor, recast: tf.Tensor) -> tf.Tensor:
    """As it is stored: below 0 at a step after which an agent joins or leaves a running game."""
    return tf.where(recast, -1 - clock, clock)


def is_recast(rows: Any) -> tf.Tensor:
    """Whether some stored steps have that mark."""
    return rows.column(CLOCK) < 0


def _rows(store: Store, times: tf.Tensor, lanes: tf.Tensor) -> Any:
    return store.rows(tf.maximum(tf.minimum(times, store.ends(lanes) - 1), 0), lanes)


def clock_at(store: Store, times: tf.Tensor, lanes: tf.Tensor) -> tf.Tensor:
    marked = _rows(store, times, lanes).column(CLOCK)
    return tf.cast(tf.maximum(marked, -1 - marked), tf.int64)


def latest_clock(store: Store) -> tf.Tensor:
    """That of the newest step in any lane."""
    lanes = tf.range(store.num_envs, dtype=tf.int64)
    return tf.reduce_max(clock_at(store, store.count - 1, lanes))


def stretch_from(store: Store, times: tf.Tensor, lanes: tf.Tensor, most: int) -> Stretch:
    """From some steps on, within their episodes, and for at most that many steps."""
    first = _rows(store, times, lanes)
    steps, stops = tf.ones_like(first.column("t")), is_recast(first)
    for shift in range(1, most):
        later = _rows(store, times + shift, lanes)
        goes_on = ~stops & (later.column("t") == first.column("t") + shift)
        steps += tf.cast(goes_on, tf.int32)
        stops |= goes_on & is_recast(later)
    return Stretch(steps, stops)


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
