"""Marks the functions that wait for a user's code, so that a signal can end the wait."""

from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
# Whom each marked function waits for, and for how many seconds it may.
MAY_HANG: dict[CodeType, tuple[str, float]] = {}


def may_hang(
    who: str = "The environment", patience: float = 5.0
) -> Callable[[_Function], _Function]:
    """Mark a function that waits for a user's code, and that an exception may safely end.

    After SIGTERM, one call of it may take `patience` seconds.
    """

    def mark(function: _Function) -> _Function:
        MAY_HANG[function.__code__] = who, patience
        return function

    return mark
