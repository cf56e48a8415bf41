"""Helpers and names for nests of tensors whose first axis is the batch."""

import urllib.parse
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.ops.transforms import dimensions

Tensor: TypeAlias = tf.Tensor
"""A TensorFlow tensor."""

Seed: TypeAlias = Tensor
"""A hook's `seed`: an int32 tensor of shape `[2]`, for `hookrl.ops.random_uniform` and its kin."""

Outputs: TypeAlias = dict[str, Any]
"""A hook's `outputs`: a dict that lives for one update or one batch of actions."""


def zeros(specs: Any, *leading: Any) -> Any:
    """Zeros for a nest of per-row specs."""
    return tree.map_structure(lambda spec: tf.zeros([*leading, *spec.shape], spec.dtype), specs)


def row_specs(values: Any, leading: int = 1) -> Any:
    """The specs of one row of a nest of tensors."""
    return tree.map_structure(lambda x: tf.TensorSpec(x.shape[leading:], x.dtype), values)


def batch_specs(specs: Any, *leading: int | None) -> Any:
    """Per-row specs with leading axes."""
    return tree.map_structure(
        lambda spec: tf.TensorSpec([*leading, *spec.shape], spec.dtype), specs
    )


def where_rows(condition: tf.Tensor, chosen: Any, otherwise: Any = None) -> Any:
    """Row by row, `chosen` where the condition holds, else `otherwise` or zeros."""

    def pick(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        new_axes = [None] * (a.shape.rank - condition.shape.rank)
        return tf.where(condition[(..., *new_axes)] if new_axes else condition, a, b)

    if otherwise is None:
        return tree.map_structure(lambda a: pick(a, tf.zeros([], a.dtype)), chosen)
    return tree.map_structure(pick, chosen, otherwise)


def reshape_head(values: Any, rank: int, shape: Any) -> Any:
    """A nest with the first `rank` axes of each tensor reshaped to `shape`."""
    return tree.map_structure(lambda x: tf.reshape(x, [*shape, *dimensions(x)[rank:]]), values)


def swap_head(values: Any) -> Any:
    """A nest with the first two axes of each tensor swapped."""
    return tree.map_structure(lambda x: tf.transpose(x, [1, 0, *range(2, x.shape.rank)]), values)


def to_numpy(values: Any) -> Any:
    """A nest of tensors as NumPy values that share no memory with it; `None` stays."""
    return tree.map_structure(lambda x: None if x is None else np.asarray(x).copy()[()], values)


def path_name(root: str, path: tuple[Any, ...]) -> str:
    """`obs['position'][0]`."""
    return root + "".join(f"[{part!r}]" for part in path)


def by_path(root: str, nest: Any) -> dict[str, Any]:
    """The leaves of a nest, in order, under names such as `obs/position/0`."""
    return {
        "/".join([root, *(urllib.parse.quote(str(key), safe="") for key in path)]): leaf
        for path, leaf in tree.flatten_with_path(nest)
    }
