"""Rewrites a function so that `if` and `while` work on tensors, and maps its lines back."""

import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

Place = tuple[str, int]


class Rewritten:
    """A function or bound method after AutoGraph. Making it fails if its source can't be read."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._converted = tf.autograph.to_graph(getattr(function, "__func__", function))
        self._bound = [function.__self__] if inspect.ismethod(function) else []

    def __call__(self, *arguments: Any) -> Any:
        return self._converted(*self._bound, *arguments)

    def origins(self) -> dict[Place, Place]:
        """For each file and line of the rewrite, those that it was made from."""
        return {
            (place.filename, place.lineno): (origin.loc.filename, origin.loc.lineno)
            for place, origin in getattr(self._converted, "ag_source_map", {}).items()
        }
