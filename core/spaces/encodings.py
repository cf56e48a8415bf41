"""Refuses the values that would not survive the way in which they are kept."""

from typing import Any

import numpy as np
from gymnasium import spaces

from hookrl.core.base.errors import DataError
from hookrl.core.ops.transforms import index_counts

_NUMERIC = frozenset(np.dtype(code) for code in "?bBhHiIlLqQefd")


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
