"""Reads a number, however it is spelt, and writes one for people to read."""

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


def format_return(value: float, beside: float = 0.0) -> str:
    """Keeps three digits of a small return, such as a success rate. Two figures that stand `beside`
    each other, as a mean and its spread do, get the decimals of the larger."""
    size = max(abs(value), abs(beside))
    if size < 1:
        return f"{value:.3f}"
    return f"{value:.2f}" if size < 10 else f"{value:.1f}"
