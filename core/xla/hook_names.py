"""Marks each op with the hook that made it, so that an error of TensorFlow can be traced back."""

import re
from typing import Any

import tensorflow as tf

_SCOPE_PATTERN = re.compile(r"hook\.([A-Za-z0-9_.]+?)\.end")


def hook_named_in(text: str) -> str | None:
    """The innermost hook whose name scope appears in the name of a node, in an error's text."""
    lines = [found for line in text.splitlines() if (found := _SCOPE_PATTERN.findall(line))]
    return str(lines[0][-1]) if lines else None


def ops_of_hook(label: str) -> Any:
    """A name scope to trace a hook in."""
    name = re.sub(r"[^A-Za-z0-9_.]", "_", label)
    return tf.name_scope(f"hook.{name}.end")
