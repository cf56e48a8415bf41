"""Keeps the latest steps of each environment in variables."""

import math
from typing import Any, NamedTuple

import tensorflow as tf
import tree

from hookrl.core.batch.packing import Packing
from hookrl.core.batch.schema import INT, Schema
from hookrl.core.ops.nests import where_rows
from hookrl.core.replay.memory_limit import refuse_if_too_large

# Large observations are kept once when a second copy would take more than this.
_SHARE_FRAMES_ABOVE = 64 * 2**20
_LARGE_OBSERVATION = 1024
# Room for episodes' first frames, as a share of the steps. Shorter episodes are dropped early.
_FIRST_FRAMES = 1 / 8
_SMALL_REGION = 64 * 2**20


class Span(NamedTuple):
    """The steps of each environment that a `Source` may pick, as int64 `[num_envs]` times.

    Times count an environment's steps from 0. They run from `first` up to, but not including,
    `end`; those from `fresh` on were collected in this iteration.
    """

    first: tf.Tensor
    fresh: tf.Tensor
    end: tf.Tensor


class _Ring:
    """Packed columns for `length` steps of each environment, and a last row for unwanted writes."""

    def __init__(self, specs: dict[str, Any], length: int, num_envs: int) -> None:
        self.packing = Packing(specs)
        self.length, self.num_envs = length, num_envs
        self.bytes = self.packing.row_bytes * length * num_envs
        self.variables: list[tf.Variable] = []

    def allocate(self) -> None:
        for spec in self.packing.matrices:
            shape = [self.length * self.num_envs + 1, *spec.shape]
            self.variables.append(tf.Variable(tf.zeros(shape, spec.dtype), trainable=False))

    def _index(self, times: tf.Tensor, envs: tf.Tensor) -> tf.Tensor:
        return times % self.length * self.num_envs + envs

    def write(self, times: tf.Tensor, envs: tf.Tensor, columns: Any, wanted: tf.Tensor) -> None:
        unwanted = tf.constant(self.length * self.num_envs, tf.int64)
        index = tf.where(wanted, self._index(times, envs), unwanted)[:, None]
        for variable, rows in zip(self.variables, self.packing.pack(columns), strict=True):
            variable.scatter_nd_update(index, rows)

    def read(self, times: tf.Tensor, envs: tf.Tensor) -> "_Gathered":
        return _Gathered(self, self._index(times, envs))


class _Gathered(dict[int, tf.Tensor]):
    """Rows of a ring. Each matrix is gathered when a column first needs it."""

    def __init__(self, ring: _Ring, index: tf.Tensor) -> None:
        self._ring, self._index = ring, index

    def __missing__(self, matrix: int) -> tf.Tensor:
        self[matrix] = tf.gather(self._ring.variables[matrix], self._index)
        return self[matrix]

    def column(self, name: str) -> Any:
        return self._ring.packing.column(name, self)


class Store:
    """A ring of the stored columns, in which each environment has its own write position.

    Positions differ only where an environment spends steps on autoresets, which are not stored.
    Steps that are `replayed` can wait for their views of the future, and can share their frames:
    `obs` is then read from the previous step's `new_obs`.
    """

    def __init__(
        self, schema: Schema, num_envs: int, capacity: int, history: int, key: str, replayed: bool
    ) -> None:
        self.num_envs, self.capacity = num_envs, capacity
        self._ahead = schema.reach()[1] if replayed else 0
        specs, length = schema.stored_specs(), capacity + history + schema.reach()[0] + 1
        self._first_frames: _Ring | None = None
        frame = Packing({"obs": schema.inputs["obs"]}).row_bytes
        if (
            {"obs", "new_obs"} <= set(specs)
            and frame >= _LARGE_OBSERVATION
            and frame * length * num_envs > _SHARE_FRAMES_ABOVE
            and replayed
        ):
            first = {"obs": specs.pop("obs"), "time": tf.TensorSpec([], tf.int64)}
            self._first_frames = _Ring(first, math.ceil(length * _FIRST_FRAMES), num_envs)
            specs["episode"] = INT
        self._steps = _Ring(specs, length, num_envs)
        self._postprocessed = _Ring(schema.postprocessed, length, num_envs)
        self._rings = rings = {"steps": self._steps, "postprocessed": self._postprocessed}
        if self._first_frames is not None:
            rings["first_frames"] = self._first_frames
        self.bytes = sum(ring.bytes for ring in rings.values())
        refuse_if_too_large(self.bytes, key)
        if self.bytes > _SMALL_REGION:
            # oneDNN's pool never gives a region back, and makes each as large as the one before.
            # Without this one, a small tensor would open a second large region for later stores.
            tf.raw_ops.Empty(shape=[_SMALL_REGION // 4], dtype=tf.float32)
        self.count, self._fresh, self._episodes = (
            tf.Variable(tf.zeros([num_envs], tf.int64), trainable=False) for _ in range(3)
        )
        self.variables = {"count": self.count, "fresh": self._fresh, "episodes": self._episodes}
        for name, ring in rings.items():
            ring.allocate()
            self.variables.update({f"{name}/{i}": each for i, each in enumerate(ring.variables)})

    def _envs(self) -> tf.Tensor:
        return tf.range(self.num_envs, dtype=tf.int64)

    def add(self, step: dict[str, Any], live: tf.Tensor) -> None:
        """Append one step of each environment that is `live`."""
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
        """Mark the last step of some environments as truncated: their next one starts anew."""
        last = tf.maximum(self.count - 1, 0)
        step = self._steps.packing.unpack(self._steps.read(last, self._envs()))  # type: ignore[arg-type]
        step["truncateds"] |= ~step["terminateds"]
        self._steps.write(last, self._envs(), step, which & (self.count > 0))

    def add_postprocessed(self, times: Any, envs: Any, columns: Any, wanted: tf.Tensor) -> None:
        self._postprocessed.write(times, envs, columns, wanted)

    def end_fragment(self) -> None:
        self._fresh.assign(self.count)

    def span(self) -> Span:
        """The steps that can be learnt from."""
        end = self.count.read_value()
        first = tf.maximum(end - self.capacity, 0)
        if self._first_frames is not None:
            oldest = tf.maximum(self._episodes - self._first_frames.length, 0)
            first = tf.maximum(first, self._first_frames.read(oldest, self._envs()).column("time"))
        if self._ahead:
            end = tf.maximum(end - self._ahead, tf.minimum(first + 1, end))
        return Span(first, self._fresh.read_value(), end)

    def used_rows(self) -> dict[str, int]:
        """For each ring's variables, how many of the first rows have been written."""
        steps, episodes = (int(tf.reduce_max(each)) for each in (self.count, self._episodes))
        return {
            f"{name}/{i}": min(episodes if ring is self._first_frames else steps, ring.length)
            * self.num_envs
            for name, ring in self._rings.items()
            for i in range(len(ring.variables))
        }

    def ends(self, envs: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.count, envs)

    def rows(self, times: tf.Tensor, envs: tf.Tensor) -> "StoredRows":
        return StoredRows(self, times, envs)


class StoredRows:
    """The steps at some times of some environments."""

    def __init__(self, store: Store, times: tf.Tensor, envs: tf.Tensor) -> None:
        self._store, self._times, self._envs = store, times, envs
        self._steps = store._steps.read(times, envs)

    def column(self, name: str) -> Any:
        first_frames = self._store._first_frames
        if name != "obs" or first_frames is None:
            return self._steps.column(name)
        episode = tf.cast(self._steps.column("episode"), tf.int64)
        first = first_frames.read(episode, self._envs).column("obs")
        later = self._store._steps.read(self._times - 1, self._envs).column("new_obs")
        return where_rows(self._steps.column("t") == 0, first, later)

    def postprocessed(self, name: str) -> Any:
        return self._store._postprocessed.read(self._times, self._envs).column(name)


class ArrayRows:
    """The rows of a user's columns as a timeline of one environment, to be read like a `Store`."""

    def __init__(self, columns: dict[str, Any], times: tf.Tensor | None = None) -> None:
        self._columns, self._times = columns, times

    def ends(self, envs: tf.Tensor) -> tf.Tensor:
        return tf.zeros_like(envs) + tf.shape(self._columns["t"], tf.int64)[0]

    def rows(self, times: tf.Tensor, envs: tf.Tensor) -> "ArrayRows":
        return ArrayRows(self._columns, times)

    def column(self, name: str) -> Any:
        return tree.map_structure(lambda x: tf.gather(x, self._times), self._columns[name])
