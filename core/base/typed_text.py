"""Reads the values that a user types in a flag or a config file. Nothing is run as code."""

import ast
import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+")
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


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
