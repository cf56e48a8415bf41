"""Lays a nest of columns side by side in a few matrices.

One matrix costs one copy, one scatter or one cache miss where many columns would cost many.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.ops.transforms import dimensions

# These share the int32 matrix; a float32 is kept as its bits.
_WORDS = (tf.int32, tf.float32, tf.bool)


class Packing:
    """The place of each leaf of a dict of per-row specs, in one `[rows, width]` matrix a dtype."""

    def __init__(self, specs: dict[str, Any]) -> None:
        self.specs = specs
        widths: dict[tf.DType, int] = {}
        self._places: dict[str, list[tuple[int, int, int, tf.TensorSpec]]] = {}
        for name in sorted(specs):
            self._places[name] = []
            for spec in tree.flatten(specs[name]):
                dtype = tf.int32 if spec.dtype in _WORDS else spec.dtype
                start = widths.setdefault(dtype, 0)
                widths[dtype] += math.prod(spec.shape)
                self._places[name].append((list(widths).index(dtype), start, widths[dtype], spec))
        self.matrices = [tf.TensorSpec([width], dtype) for dtype, width in widths.items()]
        # The same in plain Python values, as TensorFlow's shapes and dtypes are slow to look at.
        self._plain_matrices = [(width, dtype.as_numpy_dtype) for dtype, width in widths.items()]
        self._plain_places = {
            name: [
                (
                    i,
                    slice(start, end) if s.shape.rank else start,
                    (*s.shape,),
                    s.dtype == tf.float32,
                )
                for i, start, end, s in places
            ]
            for name, places in self._places.items()
        }
        self._bools = [
            (name, index)
            for name, places in self._places.items()
            for index, (*_, spec) in enumerate(places)
            if spec.dtype == tf.bool
        ]
        self.row_bytes = sum(width * dtype.size for dtype, width in widths.items())

    def pack(self, columns: Any) -> list[tf.Tensor]:
        parts: list[list[tf.Tensor]] = [[] for _ in self.matrices]
        for name, places in self._places.items():
            for leaf, (matrix, start, end, spec) in zip(
                tree.flatten(columns[name]), places, strict=True
            ):
                if spec.dtype == tf.float32:
                    leaf = tf.bitcast(leaf, tf.int32)
                elif spec.dtype == tf.bool:
                    leaf = tf.cast(leaf, tf.int32)
                parts[matrix].append(tf.reshape(leaf, [dimensions(leaf)[0], end - start]))
        return [tf.concat(group, 1) for group in parts]

    def column(self, name: str, matrices: Any) -> Any:
        """One column of packed rows. Only the matrices that hold it are looked at."""
        leaves = []
        for matrix, start, end, spec in self._places[name]:
            rows = matrices[matrix]
            leaf = tf.reshape(rows[:, start:end], [dimensions(rows)[0], *spec.shape])
            if spec.dtype == tf.float32:
                leaf = tf.bitcast(leaf, tf.float32)
            leaves.append(leaf != 0 if spec.dtype == tf.bool else leaf)
        return tree.unflatten_as(self.specs[name], leaves)

    def unpack(self, matrices: Sequence[tf.Tensor]) -> dict[str, Any]:
        return {name: self.column(name, matrices) for name in self.specs}

    def allocate(self, rows: int) -> list[Any]:
        """NumPy matrices of zeros."""
        return [np.zeros((rows, width), dtype) for width, dtype in self._plain_matrices]

    def views(self, matrices: Sequence[Any]) -> dict[str, list[Any]]:
        """Each column's leaves as writable views of NumPy matrices. A bool shows as an int32."""
        return self._leaves(matrices, slice(None), (len(matrices[0]),))

    def arrays(self, matrices: Sequence[Any], first_row: bool = False) -> dict[str, Any]:
        """`unpack`, for NumPy matrices: all their rows, or the first alone."""
        columns: dict[str, Any] = (
            self._leaves(matrices, 0, ()) if first_row else self.views(matrices)
        )
        for name, index in self._bools:
            columns[name][index] = columns[name][index] != 0
        for name, specs in self.specs.items():
            if type(specs) is tf.TensorSpec:
                columns[name] = columns[name][0]
            elif specs != []:
                columns[name] = tree.unflatten_as(specs, columns[name])
        return columns

    def _leaves(self, matrices: Sequence[Any], rows: Any, leading: Any) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {}
        for name, places in self._plain_places.items():
            leaves = columns[name] = []
            for index, part, shape, is_float in places:
                matrix = matrices[index].view(np.float32) if is_float else matrices[index]
                leaf = matrix[rows, part]
                leaves.append(leaf.reshape(leading + shape) if len(shape) > 1 else leaf)
        return columns
