"""`Timeline`: replay as the hook `relabel` can read it."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hookrl.core.replay.store import Span


class Timeline:
    """The stored steps, read-only, with the places of a batch's rows among them.

    Each environment's times count its steps from 0. Times and `envs` are int64, one for each row.

    Attributes:
        times: the step that each row of the batch holds.
        sampled_times: the step that the source picked for each row. In an n-step return, `times`
            moves on from it.
        envs: each row's environment.
        span: the times that each environment still has.
    """

    times: tf.Tensor
    sampled_times: tf.Tensor
    envs: tf.Tensor
    span: Span
    _read: Callable[[str, tf.Tensor, tf.Tensor], Any]
    _most_steps: int

    def read(self, name: str, times: tf.Tensor, envs: tf.Tensor | None = None) -> Any:
        """A raw column at some times, by default of the rows' own environments.

        A time outside `span` gives the nearest step inside it.
        """
        envs = self._envs(envs)
        first, end = tf.gather(self.span.first, envs), tf.gather(self.span.end, envs)
        return self._read(name, tf.clip_by_value(tf.cast(times, tf.int64), first, end - 1), envs)

    def episode_start(self, times: tf.Tensor, envs: tf.Tensor | None = None) -> tf.Tensor:
        """For each step, the time of its episode's first step that is still stored."""
        return tf.maximum(self._start(times, envs), tf.gather(self.span.first, self._envs(envs)))

    def episode_end(self, times: tf.Tensor, envs: tf.Tensor | None = None) -> tf.Tensor:
        """For each step, the time of its episode's last step; or its latest, if that is open."""
        last = tf.cast(times, tf.int64)
        start, end = self._start(last, envs), tf.gather(self.span.end, self._envs(envs))

        # A binary search, as an episode's steps are next to each other.
        def try_jump(last: tf.Tensor, jump: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            later = last + jump
            is_same = (later < end) & (self._start(later, envs) == start)
            return tf.where(is_same, later, last), jump // 2

        longest = tf.constant(2 ** (self._most_steps.bit_length() - 1), tf.int64)
        return tf.while_loop(lambda _, jump: jump > 0, try_jump, (last, longest))[0]

    def _start(self, times: tf.Tensor, envs: tf.Tensor | None) -> tf.Tensor:
        return tf.cast(times, tf.int64) - tf.cast(self.read("t", times, envs), tf.int64)

    def _envs(self, envs: tf.Tensor | None) -> tf.Tensor:
        return self.envs if envs is None else tf.cast(envs, tf.int64)


def timeline_at(
    times: tf.Tensor,
    sampled_times: tf.Tensor,
    envs: tf.Tensor,
    span: Span,
    read: Callable[[str, tf.Tensor, tf.Tensor], Any],
    most_steps: int,
) -> Timeline:
    """`read(name, times, envs)` gives a column, of which a lane has at most `most_steps`."""
    timeline = Timeline()
    vars(timeline).update(times=times, sampled_times=sampled_times, envs=envs, span=span)
    vars(timeline).update(_read=read, _most_steps=most_steps)
    return timeline
