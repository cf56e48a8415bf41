"""Reads the Python expressions that the RL Zoo would pass to `eval`, without running them."""

import ast
from typing import Any

from hookrl.core.base.errors import ConfigError


def read_expression(text: str, key: str) -> Any:
    """Literals and `dict(...)` become values. Any other part, such as `nn.ReLU`, stays text."""
    try:
        return _value(ast.parse(f"({text.strip()})", mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ConfigError(f"{key} cannot be read as a Python value: {text[:80]!r}.", key) from None


def _value(node: Any) -> Any:
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
        return {str(each.arg): _value(each.value) for each in node.keywords}
    if isinstance(node, ast.Dict) and all(node.keys):
        return {str(_value(k)): _value(v) for k, v in zip(node.keys, node.values, strict=True)}
    if isinstance(node, ast.List | ast.Tuple):
        return [_value(each) for each in node.elts]
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return ast.unparse(node)
