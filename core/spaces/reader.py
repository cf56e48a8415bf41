"""Which spaces are supported, and how their values become arrays."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tree
from gymnasium import spaces

from hookrl.core.base.errors import DataError, SpaceError
from hookrl.core.config.limits import CHOICES
from hookrl.core.ops.nests import path_name
from hookrl.core.ops.transforms import index_counts, space_structure

_NUMERIC = frozenset(np.dtype(code) for code in "?bBhHiIlLqQefd")
LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Encoding:
    """One leaf of a space, whose values are kept as `dtype`.

    Attributes:
        exact: the dtypes of which every value survives.
    """

    def __init__(self, space: Any, dtype: np.dtype[Any]) -> None:
        self.space, self.dtype = space, dtype
        self._is_index = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        if self._is_index:
            self._first, self._last = space.start, space.start + (index_counts(space) - 1)
        self.exact = frozenset(x for x in _NUMERIC if not self._is_index and _holds(dtype, x))

    def check(self, array: Any, name: str, batched: bool = False, margin: int = 0) -> None:
        """An index may lie as far as `margin` outside its space, where its one-hot vector is 0."""
        if not self._is_index:
            remedy = "Declare a space that holds it, such as a Box of float32."
            check_cast(array, self.dtype, name, batched, remedy)
            return
        first, last = self._first, self._last
        if array.ndim == 0 and array.dtype.kind == "i" and first <= array.item() <= last:
            return  # Ten times as fast.
        wrong = (array < first) | (array > last)
        if margin:
            wrong &= (array < np.int64(first) - margin) | (array > np.int64(last) + margin)
        if array.dtype.kind == "f":
            wrong |= array != np.round(array)
        if wrong.any():
            raise DataError(
                f"{name} has {array[wrong][0]}, outside {self.space}{_row(wrong, batched)}. "
                "Declare a space that holds it."
            )


def check_cast(
    array: Any,
    dtype: Any,
    name: str,
    batched: bool = False,
    remedy: str = 'Give add_info_column the dtype "float32".',
) -> None:
    """Refuse a number that `dtype` would turn into another. Any whole number can be a bool."""
    dtype = np.dtype(dtype)
    if _holds(dtype, array.dtype):
        return
    with np.errstate(invalid="ignore"):
        changed = array.astype(np.int64 if dtype.kind == "b" else dtype) != array
        if changed.any():
            value = array[changed][0]
            raise DataError(
                f"{name} has {value}{_row(changed, batched)}, which would become "
                f"{value.astype(dtype)}, as it is kept as {dtype}. {remedy}"
            )


def _holds(dtype: np.dtype[Any], given: np.dtype[Any]) -> bool:
    """Rounding to the nearest float counts as no change."""
    return dtype.kind == "f" or bool(np.can_cast(given, dtype))


def _row(wrong: Any, batched: bool) -> str:
    return f" in row {np.argwhere(wrong)[0][0]}" if batched else ""


def check_space(space: Any, role: str) -> None:
    """Refuse a space with a part that has no fixed shape."""
    leaves = tree.flatten_with_path(space_structure(space))
    if not isinstance(space, spaces.Space) or not leaves:
        raise SpaceError(f"{role} must be a gymnasium space that is not empty, got {space!r}.")
    for path, leaf in leaves:
        if not isinstance(leaf, LEAVES):
            raise SpaceError(
                f"{path_name(role, path)} is a {type(leaf).__name__} space, which is not "
                "supported there. Wrap the environment so that it uses Box, Discrete, "
                "MultiDiscrete or MultiBinary, in any nest of Dict and Tuple. An observation may "
                "also have Sequence, Graph, Text and OneOf."
            )
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            CHOICES.check(np.max(index_counts(leaf), initial=0), path_name(role, path), SpaceError)


def leaf_spaces(space: spaces.Space[Any]) -> list[Any]:
    """A space's leaves, in dm-tree's order."""
    return list(tree.flatten(space_structure(space)))


def observation_spec(leaf: Any) -> tf.TensorSpec:
    """How hooks see one part of an observation: as uint8, int32 or float32."""
    dtype = tf.int32
    if isinstance(leaf, spaces.Box):
        if leaf.dtype == np.uint8:
            dtype = tf.uint8
        elif leaf.dtype.kind == "f" or leaf.low.min() < -(2**31) or leaf.high.max() >= 2**31:
            dtype = tf.float32
    return tf.TensorSpec(leaf.shape, dtype)


class SpaceReader:
    """Takes the values of a space apart, by key and position, and checks them."""

    def __init__(
        self,
        space: spaces.Space[Any],
        name: str,
        spec: Callable[[Any], tf.TensorSpec],
        checks_encoding: bool = False,
    ) -> None:
        self.space = space
        self.name = name
        self._structure = space_structure(space)
        self.specs = tree.map_structure(spec, self._structure)
        self.paths = [path for path, _ in tree.flatten_with_path(self._structure)]
        self._parts = [
            (path, tuple(part.shape), np.dtype(part.dtype.as_numpy_dtype))
            for path, part in zip(self.paths, tree.flatten(self.specs), strict=True)
        ]
        self.encodings = {
            path: Encoding(leaf, dtype)
            for leaf, (path, _, dtype) in zip(leaf_spaces(space), self._parts, strict=True)
            if checks_encoding
        }

    def arrays(self, value: Any, batched: bool, name: str | None = None) -> list[Any]:
        """The checked leaves of one value, or of a batch: a nest of arrays, or a list of values."""
        name = name or self.name
        if batched and self.paths != [()] and _is_list_of_values(value):
            rows = [self.arrays(row, False, f"{name}[{i}]") for i, row in enumerate(value)]
            return [np.stack(column) for column in zip(*rows, strict=True)]
        try:
            padded = self.padded(value, batched, name)
            arrays = [self._array(padded, *part, batched, name) for part in self._parts]
        except DataError:
            if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], dict):
                raise DataError(
                    f"{name} is the (obs, info) pair that reset() returns. "
                    "Pass only the observation: obs, info = env.reset()."
                ) from None
            raise
        if batched and len({len(array) for array in arrays}) > 1:
            raise DataError(f"The parts of {name} differ in length: {[len(a) for a in arrays]}.")
        return arrays

    def padded(self, value: Any, batched: bool, name: str) -> Any:
        """A value in the shapes of `space`."""
        return value

    def read(self, value: Any, batched: bool, name: str | None = None) -> Any:
        """`arrays`, in the space's structure."""
        return self.nest(self.arrays(value, batched, name))

    def nest(self, leaves: list[Any]) -> Any:
        return leaves[0] if self.paths == [()] else tree.unflatten_as(self._structure, leaves)

    def _array(
        self,
        value: Any,
        path: tuple[Any, ...],
        shape: tuple[int, ...],
        dtype: Any,
        batched: bool,
        name: str,
    ) -> Any:
        try:
            for part in path:
                value = value[part]
            array = np.asarray(value)
        except (KeyError, IndexError, TypeError, ValueError):
            array = np.asarray(None)
        if array.dtype.kind not in "biuf":
            raise DataError(f"{path_name(name, path)} is missing or not numeric: see {self.space}.")
        leading = 1 if batched else 0
        if array.shape[leading:] != shape or array.ndim != leading + len(shape):
            raise DataError(_shape_message(path_name(name, path), array.shape, shape, batched))
        if array.dtype.kind == "f":
            if dtype.kind == "f" and array.dtype != dtype:
                with np.errstate(over="ignore"):
                    array = array.astype(dtype)
            check_finite(array, path_name(name, path) if path else name, batched)
        if (encoding := self.encodings.get(path)) and array.dtype not in encoding.exact:
            encoding.check(array, path_name(name, path), batched)
        return array.astype(dtype, copy=False)


def check_finite(array: Any, name: str, batched: bool) -> None:
    """Refuse NaN and infinity, naming the first row that has one."""
    if np.count_nonzero(np.isfinite(array)) != array.size:  # Twice as fast as `all`.
        row = f" in row {np.argwhere(~np.isfinite(array))[0][0]}" if batched else ""
        raise DataError(f"{name} has NaN or infinity{row}.")


def _is_list_of_values(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping | tuple)


def _shape_message(name: str, got: tuple[int, ...], shape: tuple[int, ...], batched: bool) -> str:
    if not batched and got[1:] == shape:
        return (
            f"{name} has shape {got}: it is a batch, where one value of shape {shape} belongs. "
            "For a batch, use a policy's compute_actions."
        )
    if batched and got == shape:
        return (
            f"{name} has shape {got}: it is one value, where a batch belongs. "
            "Add a first axis, or use compute_single_action."
        )
    needed = f"{shape} in each row" if batched else shape
    return f"{name} has shape {got}, and its space needs {needed}."
