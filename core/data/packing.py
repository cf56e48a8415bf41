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
                (matrix, slice(start, end), tuple(spec.shape), spec.dtype.as_numpy_dtype)
                for matrix, start, end, spec in places
            ]
            for name, places in self._places.items()
        }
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
        rows = matrices[0].shape[:1]
        floats = [x.view(np.float32) if x.itemsize == 4 else x for x in matrices]
        return {
            name: [
                (floats if dtype is np.float32 else matrices)[i][:, part].reshape(rows + shape)
                for i, part, shape, dtype in places
            ]
            for name, places in self._plain_places.items()
        }

    def arrays(self, matrices: Sequence[Any]) -> dict[str, Any]:
        """`unpack`, for NumPy matrices."""
        columns: dict[str, Any] = self.views(matrices)
        for name, places in self._plain_places.items():
            leaves, specs = columns[name], self.specs[name]
            for i, place in enumerate(places):
                if place[3] is np.bool_:
                    leaves[i] = leaves[i] != 0
            if type(specs) is tf.TensorSpec:
                columns[name] = leaves[0]
            elif leaves or not isinstance(specs, list):
                columns[name] = tree.unflatten_as(specs, leaves)
        return columns
