"""The decorators that mark hooks and their specs."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

import pluggy

PROJECT = "hookrl"
HOOK_API_VERSION = 2

Results = Literal["first", "all", "summed", "merged", "chained", "lcm"]
_Function = TypeVar("_Function", bound=Callable[..., Any])
# Not the function's own type: an override may ask for other arguments than its parent's.
_Hook = Callable[..., Any]


@overload
def hookimpl(function: _Hook, **options: Any) -> _Hook: ...


@overload
def hookimpl(function: None = None, **options: Any) -> Callable[[_Hook], _Hook]: ...


def hookimpl(function: Any = None, **options: Any) -> Any:
    """Mark a method, or a module's function, as the hook of its name.

    With `@hookimpl(wrapper=True)` it is a generator: `result = yield` gives the combined result of
    the others, and it returns that or another. `specname="loss"` lets it have any name.
    """
    return pluggy.HookimplMarker(PROJECT)(function, **options)


@dataclasses.dataclass(frozen=True)
class Rules:
    """How a hook is called."""

    results: Results = "first"
    traced: bool = True
    none_answers: bool = False
    # A dict that an implementation returns joins the argument `result`.
    extends_result: bool = False
    # A chained hook passes on a value, where others change a batch in place.
    passes_value: bool = False
    # Only `train` calls it, so a policy is the same without it.
    is_callback: bool = False


def spec_with(results: Results, **rules: bool) -> Callable[[_Function], _Function]:
    """Marks a spec whose results combine in that way, with any other fields of `Rules`."""

    def mark(function: _Function) -> _Function:
        function.rules = Rules(results, **rules)  # type: ignore[attr-defined]
        return function

    return mark


def hookspec(function: _Function) -> _Function:
    """Declare a hook of an algorithm's own, in the class that its `hookspecs` names.

    The hook is traced, its first result other than `None` counts, and the algorithm calls it as
    `policy.hook.name(argument=...)`. Like every traced hook it offers `policy` and `seed`.

    The hooks that the class names in its attribute `plain_hooks` are not traced, so they can make
    models.
    """
    return spec_with("first")(function)
