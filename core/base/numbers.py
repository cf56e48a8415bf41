"""Reads a number, however it is spelt."""

import math
import numbers


def parse_number(value: object) -> int | float | None:
    """The finite number that `value` is or spells (`"1e-3"`, `"100_000"`), else `None`."""
    if isinstance(value, str):
        for parse in (int, float):
            try:
                value = parse(value)
                break
            except ValueError:
                continue
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if math.isfinite(value) else None
