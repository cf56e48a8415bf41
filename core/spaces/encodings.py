"""Finds the values that would not survive the way in which their space is encoded."""

from typing import Any

import numpy as np
from gymnasium import spaces

from hookrl.core.ops.transforms import index_counts

_NUMERIC = frozenset(np.dtype(code) for code in "?bBhHiIlLqQefd")


class Encoding:
    """One leaf of a space, whose values are kept as `dtype`. Rounding a float changes nothing.

    Attributes:
        exact: the dtypes of which every value survives.
    """

    def __init__(self, space: Any, dtype: np.dtype[Any]) -> None:
        self.space, self.dtype = space, dtype
        self._is_index = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        if self._is_index:
            self._first, self._last = space.start, space.start + (index_counts(space) - 1)
            self.exact: frozenset[np.dtype[Any]] = frozenset()
        elif space.dtype.kind == "f":
            self.exact = _NUMERIC
        else:
            self.exact = frozenset(
                each
                for each in _NUMERIC
                if np.can_cast(each, dtype) or each.kind == dtype.kind == "f"
            )

    def outside(self, array: Any) -> Any:
        """A value that is no index of a discrete space, so that its one-hot is 0; or `None`."""
        if not self._is_index:
            return None
        if array.ndim == 0 and array.dtype.kind == "i":  # Ten times as fast.
            return None if self._first <= array.item() <= self._last else array.item()
        wrong = (array < self._first) | (array > self._last)
        if array.dtype.kind == "f":
            wrong |= array != np.round(array)
        return array[wrong][0] if wrong.any() else None

    def change(self, array: Any) -> str | None:
        """The rest of a sentence on a value of a numeric array that the encoding changes."""
        if array.dtype in self.exact:
            return None
        if (value := self.outside(array)) is not None:
            return f"has {value}, outside {self.space}, so the model cannot tell what it is."
        if self._is_index:
            return None
        with np.errstate(invalid="ignore"):
            encoded = array.astype(self.dtype)
        changed = encoded != array
        if not changed.any():
            return None
        return (
            f"has {array[changed][0]}, which becomes {encoded[changed][0]}, as {self.space} is "
            f"kept as {self.dtype}. Declare a space that holds it, or rescale it."
        )
