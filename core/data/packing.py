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
        return [np.zeros([rows, *spec.shape], spec.dtype.as_numpy_dtype) for spec in self.matrices]

    def views(self, matrices: Sequence[Any]) -> dict[str, list[Any]]:
        """Each column's leaves as writable views of NumPy matrices. A bool shows as an int32."""
        views: dict[str, list[Any]] = {}
        for name, places in self._places.items():
            views[name] = []
            for matrix, start, end, spec in places:
                view = matrices[matrix][:, start:end]
                view = view.view(np.float32) if spec.dtype == tf.float32 else view
                views[name].append(view.reshape(len(view), *spec.shape))
        return views

    def arrays(self, matrices: Sequence[Any]) -> dict[str, Any]:
        """`unpack`, for NumPy matrices."""
        columns = {}
        for name, views in self.views(matrices).items():
            leaves = [
                view != 0 if place[3].dtype is tf.bool else view
                for view, place in zip(views, self._places[name], strict=True)
            ]
            specs = self.specs[name]
            is_leaf = isinstance(specs, tf.TensorSpec)
            columns[name] = leaves[0] if is_leaf else tree.unflatten_as(specs, leaves)
        return columns
