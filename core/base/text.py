"""Reads the text, numbers and values of a user's file or flag. Nothing is run as code."""

import ast
import contextlib
import json
import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

import charset_normalizer

# What editors and spreadsheets save. Among all encodings, a short file is often misjudged.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
NOT_TEXT = "it is not text in UTF-8, UTF-16 or Windows-1252"
TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+")
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def decoded(data: bytes) -> str | None:
    """The text, or None if it is in none of these encodings."""
    readings = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    # Nearly any bytes are Windows-1252, and hardly any are UTF-8 by chance.
    best = min(readings, key=lambda each: each.encoding == "cp1252", default=None)
    return None if best is None else str(best)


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


class Bare(str):
    """Text without quotes, whose type is left to what it is for: `no` may be false, or a name."""


def has_thousands_dots(value: object) -> bool:
    """As in `50.000`, which is fifty thousand in much of the world."""
    return isinstance(value, str) and bool(_GROUPED.fullmatch(value.strip()))


def read_float(text: str) -> float | Bare:
    """For a parser. `50.000` stays text, so that a key for whole numbers can refuse it."""
    return Bare(text) if has_thousands_dots(text) else float(text)


def typed(value: Any) -> Any:
    """For where no type is declared: bare text becomes the truth value or number that it spells."""
    if isinstance(value, Mapping):
        return {key: typed(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(typed, value))
    if not isinstance(value, Bare):
        return value
    if value.lower() in TRUTH:
        return TRUTH[value.lower()]
    if value == "None" or value.lower() == "null":  # Many a function has a mode "none".
        return None
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(*_UNREADABLE):
            return json.loads(json.dumps(parse(value)))
    return str(value)


def read_python(text: str) -> Any:
    """Literals and `dict(...)` become values, and any other part, such as `nn.ReLU`, is bare.

    Raises `ValueError` unless it is an expression.
    """
    source = f"({text.strip()})"

    def value_of(node: Any) -> Any:
        written = ast.get_source_segment(source, node) or ""
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
            return {str(each.arg): value_of(each.value) for each in node.keywords}
        if isinstance(node, ast.Dict) and all(node.keys):
            pairs = zip(node.keys, node.values, strict=True)
            return {str(value_of(key)): value_of(each) for key, each in pairs}
        if isinstance(node, ast.List | ast.Tuple):
            return [value_of(each) for each in node.elts]
        if not has_thousands_dots(written):
            with contextlib.suppress(ValueError, TypeError):
                return json.loads(json.dumps(ast.literal_eval(node)))
        return Bare(written)

    try:
        return value_of(ast.parse(source, mode="eval").body)
    except _UNREADABLE as error:
        raise ValueError(f"{text[:80]!r} is no Python value") from error
