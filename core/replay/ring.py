"""Columns in variables of a fixed length, whose oldest rows are written over."""

import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.base.errors import DataError
from hookrl.core.base.npz_files import Rows
from hookrl.core.batch.packing import Packing
from hookrl.core.ops.nests import by_path
from hookrl.core.ops.state_variables import zero_variable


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

    def fill(self, table: Rows) -> None:
        """The opposite of `table`. A field that is no longer stored is passed over."""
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
        first = 0
        for chunk in table.chunks(table.chunk_rows):
            matrices = self.packing.allocate(len(chunk))
            for field, view in self._by_field(self.packing.views(matrices)).items():
                view[...] = chunk[field]
            index = tf.range(first, first + len(chunk), dtype=tf.int64)[:, None]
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
