"""Keeps the latest steps of each lane in variables."""

import gc
import math
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.base.errors import ConfigError, DataError
from hookrl.core.base.memory import memory_limit
from hookrl.core.base.npz_files import Rows
from hookrl.core.batch.packing import Packing
from hookrl.core.batch.schema import INT, Schema
from hookrl.core.ops.nests import by_path, reshape_head, where_rows
from hookrl.core.ops.transforms import dimensions
from hookrl.core.ops.variables import zero_variable

_WORTH_COLLECTING = 8 * 2**20
# Large observations are kept once when a second copy would take more than this.
_SHARE_FRAMES_ABOVE = 64 * 2**20
_LARGE_OBSERVATION = 1024
# Room for episodes' first frames, as a share of the steps. Shorter episodes are dropped early.
_FIRST_FRAMES = 1 / 8
_SMALL_REGION = 64 * 2**20
_ROWS_AT_ONCE = 4096
_SPARE_STEPS, _SPARE_BYTES = 2**14, 32 * 2**20


def refuse_if_too_large(size: int, key: str) -> None:
    """Raise before `size` bytes are allocated if they cannot fit; `key` is the one to lower."""
    if size > _WORTH_COLLECTING:
        gc.collect()  # Python may not yet have noticed that an earlier policy was dropped.
    available = memory_limit()
    if size > available:
        raise ConfigError(
            f"The stored steps would take {size / 1e9:,.1f} GB, and {available / 1e9:,.1f} GB of "
            f"memory is available. Lower {key}.",
            key,
        )


class Ring:
    """Packed columns for `length` steps of each lane, and a last row for unwanted writes."""

    def __init__(self, specs: dict[str, Any], length: int, num_envs: int) -> None:
        self.packing = Packing(specs)
        self.length, self.num_envs = length, num_envs
        self.bytes = self.packing.row_bytes * length * num_envs
        self.variables: list[tf.Variable] = []

    def allocate(self) -> None:
        for spec in self.packing.matrices:
            shape = [self.length * self.num_envs + 1, *spec.shape]
            self.variables.append(zero_variable(shape, spec.dtype))

    def _index(self, times: tf.Tensor, envs: tf.Tensor) -> tf.Tensor:
        return times % self.length * self.num_envs + envs

    def write(self, times: tf.Tensor, envs: tf.Tensor, columns: Any, wanted: tf.Tensor) -> None:
        unwanted = tf.constant(self.length * self.num_envs, tf.int64)
        index = tf.where(wanted, self._index(times, envs), unwanted)[:, None]
        for variable, rows in zip(self.variables, self.packing.pack(columns), strict=True):
            variable.scatter_nd_update(index, rows)

    def read(self, times: tf.Tensor, envs: tf.Tensor) -> "Gathered":
        return Gathered(self, self._index(times, envs))

    @property
    def table_dtype(self) -> np.dtype[Any]:
        """A field for each leaf of each column, under a name such as `obs/position`."""
        leaves = self._by_field(self.packing.specs)
        return np.dtype([(n, x.dtype.as_numpy_dtype, tuple(x.shape)) for n, x in leaves.items()])

    def _by_field(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for name, specs in sorted(self.packing.specs.items()):
            names = by_path(urllib.parse.quote(name, safe=""), specs)
            fields.update(zip(names, tree.flatten(columns[name]), strict=True))
        return fields

    def table(self, steps: int) -> Rows:
        """The rows that that many steps of each lane have filled, with the columns as fields."""
        count, dtype = min(steps, self.length) * self.num_envs, self.table_dtype

        def chunks(step: int) -> Iterator[Any]:
            for first in range(0, count, step):
                # Slicing would copy the whole variable.
                index = tf.range(first, min(first + step, count), dtype=tf.int64)
                matrices = [variable.sparse_read(index).numpy() for variable in self.variables]
                chunk = np.empty(len(index), dtype)
                for field, view in self._by_field(self.packing.views(matrices)).items():
                    chunk[field] = view
                yield chunk

        return Rows((count,), dtype, chunks)

    def fill(self, table: Rows, written: Any) -> None:
        """The opposite of `table`, whose ring may have been shorter. Each lane has `written` rows.

        A field that is no longer stored is passed over.
        """
        saved, wanted = table.dtype, self.table_dtype
        for field in wanted.names or ():
            found = saved[field] if field in (saved.names or ()) else None
            # Earlier releases kept each part of a recurrent state as floats.
            as_floats = np.dtype((np.float32, wanted[field].shape))
            fitting = [wanted[field], *([as_floats] if field.startswith("state_in") else [])]
            if found is None or found not in fitting:
                raise DataError(f"They have no column {field!r} of {wanted[field]}.")
        if table.shape[0] > self.length * self.num_envs:
            raise DataError(f"There is no room for {table.shape[0]:,} of them.")
        first, length = 0, table.shape[0] // self.num_envs
        for chunk in table.chunks(table.chunk_rows):
            matrices = self.packing.allocate(len(chunk))
            for field, view in self._by_field(self.packing.views(matrices)).items():
                view[...] = chunk[field]
            times, lanes = np.divmod(np.arange(first, first + len(chunk)), self.num_envs)
            times += np.maximum(written[lanes] - 1 - times, 0) // length * length
            index = self._index(tf.constant(times), tf.constant(lanes))[:, None]
            for variable, matrix in zip(self.variables, matrices, strict=True):
                variable.scatter_nd_update(index, matrix)
            first += len(chunk)


class Gathered(dict[int, tf.Tensor]):
    """Rows of a ring. Each matrix is gathered when a column first needs it."""

    def __init__(self, ring: Ring, index: tf.Tensor) -> None:
        self._ring, self._index = ring, index

    def __missing__(self, matrix: int) -> tf.Tensor:
        self[matrix] = self._ring.variables[matrix].sparse_read(self._index)
        return self[matrix]

    def column(self, name: str) -> Any:
        return self._ring.packing.column(name, self)

    def columns(self) -> dict[str, Any]:
        return {name: self.column(name) for name in self._ring.packing.specs}


class Loan(NamedTuple):
    """What a store must keep for hooks that read other agents: columns, and steps of each lane.

    With `spare`, it keeps as many more steps as take little memory.
    """

    columns: frozenset[str] = frozenset()
    steps: int = 0
    spare: bool = False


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
        loan: Loan | None = None,
    ) -> None:
        lent, least, spare = loan or Loan()
        specs, capacity = schema.stored_specs(lent), max(capacity, least)
        margin = history + schema.reach(lent)[0] + 1
        self._least_length = capacity + margin
        if spare:
            fitting = _SPARE_BYTES // (Packing(specs | schema.postprocessed).row_bytes * num_envs)
            capacity = max(capacity, min(fitting, _SPARE_STEPS))
        self.num_envs, self.capacity, length = num_envs, capacity, capacity + margin
        self._ahead = schema.reach()[1] if replayed else 0
        self.specs, self._windows = dict(specs), schema.state_windows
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

    def erase(self) -> None:
        """The steps themselves. Their counts are among `variables`."""
        for variable in (each for ring in self.rings.values() for each in ring.variables):
            variable.assign(tf.zeros(variable.shape, variable.dtype))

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
            written = self._episodes if ring is self._first_frames else self.count
            needed = min(self._written(ring), ring.length, self._least_length)
            if tables[name].shape[0] < needed * self.num_envs:
                raise DataError("They were kept in a smaller buffer, which was full.")
            ring.fill(tables[name], written.numpy())

    def steps_into_episodes(self, lane: int, first: int, end: int) -> Any:
        """The column `t` of a lane, read in parts as it may be packed with wide columns."""
        parts = np.split(np.arange(first, end), range(_ROWS_AT_ONCE, end - first, _ROWS_AT_ONCE))
        rows = (self.rows(tf.constant(part), tf.constant(lane, tf.int64)) for part in parts)
        return np.concatenate([each.column("t") for each in rows])

    def ends(self, envs: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.count, envs)

    def rows(self, times: tf.Tensor, envs: tf.Tensor) -> "StoredRows":
        return StoredRows(self.rings, self._windows, times, envs)


class StoredRows:
    """The steps at some times of some lanes."""

    def __init__(
        self, rings: Mapping[str, Ring], windows: Mapping[int, int], times: tf.Tensor, envs: Any
    ) -> None:
        self._rings, self._windows, self._times, self._envs = rings, windows, times, envs
        self._steps = rings["steps"].read(times, envs)

    def column(self, name: str) -> Any:
        if name == "state_in":
            parts = enumerate(self._steps.column(name))
            return [self._window(place) if place in self._windows else x for place, x in parts]
        if name != "obs" or "first_frames" not in self._rings:
            return self._steps.column(name)
        episode = tf.cast(self._steps.column("episode"), tf.int64)
        first = self._rings["first_frames"].read(episode, self._envs).column("obs")
        later = self._rings["steps"].read(self._times - 1, self._envs).column("new_obs")
        return where_rows(self._steps.column("t") == 0, first, later)

    def _window(self, place: int) -> tf.Tensor:
        """A part of `state_in`, from the entries that were stored with the steps up to these."""
        shifts = tf.range(1 - self._windows[place], 1, dtype=tf.int64)
        times, t = self._times[:, None] + shifts, tf.cast(self._steps.column("t"), tf.int64)
        envs = tf.broadcast_to(self._envs[:, None], tf.shape(times))
        earlier = self._rings["steps"].read(*reshape_head((times, envs), 2, [-1]))
        entries = reshape_head(earlier.column("state_in")[place], 1, dimensions(times))
        return where_rows((t[:, None] + shifts > 0) & (times >= 0), entries)

    def postprocessed(self, name: str) -> Any:
        return self._rings["postprocessed"].read(self._times, self._envs).column(name)
