"""How what a user wrote becomes a value of a key's type, which may be a schedule."""

import dataclasses
import itertools
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal

from hookrl.core.base.errors import ConfigError, did_you_mean
from hookrl.core.base.text import TRUTH, has_thousands_dots, parse_number, typed

_KEYS = {"type", "initial", "final", "timesteps"}
Points = tuple[tuple[int, float], ...]


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The type of a config key that may change with the timestep; `policy.scheduled` reads it.

    Write it as a number (constant), as `[[timestep, value], ...]` (piecewise linear), or as
    `{"type": "linear" | "exponential", "initial": a, "final": b, "timesteps": n}`. Every schedule
    keeps its last value after its last timestep.
    """

    _points: Points
    _exponential: bool = False


def course_of(schedule: Schedule) -> tuple[Points, bool]:
    """Its `(timestep, value)` points, and whether it moves exponentially between them."""
    return schedule._points, schedule._exponential  # noqa: SLF001


def parse_schedule(value: Any, key: str) -> Schedule:
    if isinstance(value, Schedule):
        return value
    if (constant := parse_number(value)) is not None:
        return Schedule(((0, float(constant)),))
    exponential = False
    if isinstance(value, Mapping):
        if set(value) != _KEYS:
            raise ConfigError(f"{key} needs exactly the keys {sorted(_KEYS)}.", key)
        kind = coerce(value["type"], Literal["linear", "exponential"], f"{key}.type")
        exponential = kind == "exponential"
        value = [[0, value["initial"]], [value["timesteps"], value["final"]]]
    points = coerce(value, tuple[tuple[int, float], ...], key)
    if not points or any(a[0] >= b[0] for a, b in itertools.pairwise(points)):
        raise ConfigError(f"{key} needs [timestep, value] pairs with rising timesteps.", key)
    if any(level < 0 or (exponential and level == 0) for _, level in points):
        least = "above 0" if exponential else "at least 0"
        raise ConfigError(f"The values of {key} must be {least}.", key)
    return Schedule(points, exponential)


def stretched(schedule: Schedule, factor: float) -> Schedule:
    """The same course over `factor` times as many timesteps."""
    old, exponential = course_of(schedule)
    points: list[tuple[int, float]] = []
    for timestep, value in old:
        earliest = points[-1][0] + 1 if points else 0
        points.append((max(round(timestep * factor), earliest), value))
    return Schedule(tuple(points), exponential)


def zero_from(schedule: Schedule) -> int | None:
    """The timestep from which a schedule stays at 0, if it falls to that."""
    points, _ = course_of(schedule)
    above = [place for place, (_, value) in enumerate(points) if value > 0]
    if not above or points[-1][1] != 0:
        return None
    return points[above[-1] + 1][0]


def plain_schedule(schedule: Schedule) -> Any:
    """The schedule as a config file would hold it."""
    points, exponential = course_of(schedule)
    (start, initial), (end, final) = points[0], points[-1]
    if exponential:
        return {"type": "exponential", "initial": initial, "final": final, "timesteps": end}
    return initial if start == end else [list(point) for point in points]


def whole_number(value: object, name: str, minimum: int) -> int:
    """`value` as an int of at least `minimum`."""
    number: int = coerce(value, int, name)
    if number < minimum:
        raise ConfigError(f"{name} must be at least {minimum}, got {value!r}.", name)
    return number


def coerce(value: Any, annotation: Any, key: str) -> Any:
    """`value` as the type `annotation`; lists become tuples, so that configs stay immutable.

    Under `Any`, bare text gets the type that it spells. `object` leaves it to a later call.
    """
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if origin in (types.UnionType, typing.Union):
        return _coerce_union(value, annotation, key)
    if origin is Literal:
        spelt = {str(each).lower(): each for each in arguments}
        if value in arguments:
            return arguments[arguments.index(value)]
        if isinstance(value, str) and value.strip().lower() in spelt:
            return spelt[value.strip().lower()]
        hint = did_you_mean(str(value), map(str, arguments))
        raise ConfigError(f"{key} cannot be {value!r}.{hint}", key)
    if origin is tuple and isinstance(value, list | tuple):
        kinds = [arguments[0]] * len(value) if arguments[-1] is Ellipsis else arguments
        if len(kinds) == len(value):
            return tuple(coerce(item, kind, key) for item, kind in zip(value, kinds, strict=True))
    elif origin is Mapping and isinstance(value, Mapping):
        return types.MappingProxyType(
            {str(name): coerce(item, arguments[1], f"{key}.{name}") for name, item in value.items()}
        )
    elif annotation is bool:
        if isinstance(value, bool | str) and str(value).lower() in TRUTH:
            return TRUTH[str(value).lower()]
    elif annotation is int and has_thousands_dots(value):
        raise ConfigError(
            f"{key} is {value}, in which a dot may group thousands or begin decimals. Write a "
            f"whole number without it, such as {value.replace('.', '')}.",
            key,
        )
    elif annotation in (int, float):
        number = parse_number(value)
        if number is not None and (annotation is float or number == int(number)):
            return annotation(number)
    elif annotation is str and isinstance(value, str):
        return str(value)
    elif annotation in (Any, object):
        return typed(value) if annotation is Any else value
    elif annotation is Schedule:
        return parse_schedule(value, key)
    raise ConfigError(f"{key} must be {describe(annotation)}, got {_shorten(value)}.", key)


def _coerce_union(value: Any, annotation: Any, key: str) -> Any:
    kinds = [kind for kind in typing.get_args(annotation) if kind is not types.NoneType]
    is_none = value is None or (isinstance(value, str) and value.lower() in ("none", "null"))
    if is_none and types.NoneType in typing.get_args(annotation):
        return None
    for kind in kinds[:-1]:
        try:
            return coerce(value, kind, key)
        except ConfigError:
            continue
    return coerce(value, kinds[-1], key)


def describe(annotation: Any) -> str:
    """The type in words."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(map(describe, arguments))
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin is tuple:
        parts = ", ".join("..." if kind is Ellipsis else describe(kind) for kind in arguments)
        return f"a list [{parts}]"
    words = {
        bool: "true or false",
        int: "a whole number",
        float: "a number",
        str: "text",
        types.NoneType: "None",
    }
    if annotation in words:
        return words[annotation]
    return "a mapping" if origin is Mapping else f"a {getattr(annotation, '__name__', annotation)}"


def _shorten(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
