"""Keeps the latest steps of each lane in variables."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hookrl.core.base.errors import DataError
from hookrl.core.base.npz_files import Rows
from hookrl.core.batch.packing import Packing
from hookrl.core.batch.schema import INT, Schema
from hookrl.core.ops.nests import where_rows
from hookrl.core.ops.state_variables import zero_variable
from hookrl.core.replay.memory_limit import refuse_if_too_large
from hookrl.core.replay.ring import Ring

# Large observations are kept once when a second copy would take more than this.
_SHARE_FRAMES_ABOVE = 64 * 2**20
_LARGE_OBSERVATION = 1024
# Room for episodes' first frames, as a share of the steps. Shorter episodes are dropped early.
_FIRST_FRAMES = 1 / 8
_SMALL_REGION = 64 * 2**20
_ROWS_AT_ONCE = 4096


class Span(NamedTuple):
    """The steps of each environment that a `Source` may pick, as int64 `[num_envs]` times.

    Times count an environment's steps from 0. They run from `first` up to, but not including,
    `end`; those from `fresh` on were collected in this iteration.
    """

    first: tf.Tensor
    fresh: tf.Tensor
    end: tf.Tensor


class Store:
    """A ring of the stored columns, in which each lane has its own write position.

    Positions differ only where lanes sit steps out: for an autoreset, or as agents that don't act.
    Steps that are `replayed` can wait for their views of the future, and can share their frames:
    `obs` is then read from the previous step's `new_obs`.
    """

    def __init__(
        self,
        schema: Schema,
        num_envs: int,
        capacity: int,
        history: int,
        key: str,
        replayed: bool,
        lent: Collection[str] = (),
    ) -> None:
        """`lent` has the columns that other agents' hooks read."""
        self.num_envs, self.capacity = num_envs, capacity
        self._ahead = schema.reach()[1] if replayed else 0
        specs, length = schema.stored_specs(lent), capacity + history + schema.reach(lent)[0] + 1
        self.specs = dict(specs)
        self._first_frames: Ring | None = None
        frame = Packing({"obs": schema.inputs["obs"]}).row_bytes
        if (
            {"obs", "new_obs"} <= set(specs)
            and frame >= _LARGE_OBSERVATION
            and frame * length * num_envs > _SHARE_FRAMES_ABOVE
            and replayed
        ):
            first = {"obs": specs.pop("obs"), "time": tf.TensorSpec([], tf.int64)}
            self._first_frames = Ring(first, math.ceil(length * _FIRST_FRAMES), num_envs)
            specs["episode"] = INT
        self._steps = Ring(specs, length, num_envs)
        self._postprocessed = Ring(schema.postprocessed, length, num_envs)
        self.rings = rings = {"steps": self._steps}
        if schema.postprocessed:
            rings["postprocessed"] = self._postprocessed
        if self._first_frames is not None:
            rings["first_frames"] = self._first_frames
        self.bytes = sum(ring.bytes for ring in rings.values())
        refuse_if_too_large(self.bytes, key)
        if self.bytes > _SMALL_REGION:
            # oneDNN's pool never gives a region back, and makes each as large as the one before.
            # Without this one, a small tensor would open a second large region for later stores.
            tf.raw_ops.Empty(shape=[_SMALL_REGION // 4], dtype=tf.float32)
        self.count = zero_variable([num_envs], tf.int64)
        self._fresh = zero_variable([num_envs], tf.int64)
        self._episodes = zero_variable([num_envs], tf.int64)
        self.variables = {"count": self.count, "fresh": self._fresh, "episodes": self._episodes}
        for ring in rings.values():
            ring.allocate()

    def _envs(self) -> tf.Tensor:
        return tf.range(self.num_envs, dtype=tf.int64)

    def add(self, step: dict[str, Any], live: tf.Tensor) -> None:
        """Append one step of each lane that is `live`."""
        count = self.count.read_value()
        if self._first_frames is not None:
            starts = live & (step["t"] == 0)
            episode = self._episodes.assign_add(tf.cast(starts, tf.int64)) - 1
            frames = {"obs": step["obs"], "time": count}
            self._first_frames.write(episode, self._envs(), frames, starts)
            step = {**step, "episode": tf.cast(episode, tf.int32)}
        self._steps.write(count, self._envs(), step, live)
        self.count.assign(count + tf.cast(live, tf.int64))

    def cut_episodes(self, which: tf.Tensor) -> None:
        """Mark the last step of some lanes as truncated: their next one starts anew."""
        last = tf.maximum(self.count - 1, 0)
        step = self._steps.read(last, self._envs()).columns()
        step["truncateds"] |= ~step["terminateds"]
        self._steps.write(last, self._envs(), step, which & (self.count > 0))

    def add_postprocessed(self, times: Any, envs: Any, columns: Any, wanted: tf.Tensor) -> None:
        self._postprocessed.write(times, envs, columns, wanted)

    def end_fragment(self) -> None:
        self._fresh.assign(self.count)

    def fresh_steps(self) -> tf.Tensor:
        """How many steps each lane has stored in this iteration."""
        return self.count - self._fresh

    def span(self, capacity: int | None = None) -> Span:
        """The steps that can be learnt from, by a source that has that capacity."""
        end = self.count.read_value()
        first = tf.maximum(end - (capacity or self.capacity), 0)
        if self._first_frames is not None:
            oldest = tf.maximum(self._episodes - self._first_frames.length, 0)
            first = tf.maximum(first, self._first_frames.read(oldest, self._envs()).column("time"))
        if self._ahead:
            end = tf.maximum(end - self._ahead, tf.minimum(first + 1, end))
        return Span(first, self._fresh.read_value(), end)

    def tables(self) -> dict[str, Rows]:
        """What each ring holds so far. The rows are read only when they are asked for."""
        return {name: ring.table(self._written(ring)) for name, ring in self.rings.items()}

    def _written(self, ring: Ring) -> int:
        """How many rows the busiest lane has written to a ring."""
        return int(tf.reduce_max(self._episodes if ring is self._first_frames else self.count))

    def fill(self, tables: Mapping[str, Rows]) -> None:
        """Take what `tables` gave, after `variables` have got their values."""
        for name, ring in self.rings.items():
            if name not in tables:
                raise DataError(f"They have no table {name!r}.")
            # Once a ring has wrapped around, its rows mean something else in a longer one.
            if tables[name].shape[0] < min(self._written(ring), ring.length) * self.num_envs:
                raise DataError("They were kept in a smaller buffer, which was full.")
            ring.fill(tables[name])

    def steps_into_episodes(self, lane: int, first: int, end: int) -> Any:
        """The column `t` of a lane, read in parts as it may be packed with wide columns."""
        parts = np.split(np.arange(first, end), range(_ROWS_AT_ONCE, end - first, _ROWS_AT_ONCE))
        rows = (self.rows(tf.constant(part), tf.constant(lane, tf.int64)) for part in parts)
        return np.concatenate([each.column("t") for each in rows])

    def ends(self, envs: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.count, envs)

    def rows(self, times: tf.Tensor, envs: tf.Tensor) -> "StoredRows":
        return StoredRows(self.rings, times, envs)


class StoredRows:
    """The steps at some times of some lanes."""

    def __init__(self, rings: Mapping[str, Ring], times: tf.Tensor, envs: tf.Tensor) -> None:
        self._rings, self._times, self._envs = rings, times, envs
        self._steps = rings["steps"].read(times, envs)

    def column(self, name: str) -> Any:
        if name != "obs" or "first_frames" not in self._rings:
            return self._steps.column(name)
        episode = tf.cast(self._steps.column("episode"), tf.int64)
        first = self._rings["first_frames"].read(episode, self._envs).column("obs")
        later = self._rings["steps"].read(self._times - 1, self._envs).column("new_obs")
        return where_rows(self._steps.column("t") == 0, first, later)

    def postprocessed(self, name: str) -> Any:
        return self._rings["postprocessed"].read(self._times, self._envs).column(name)
