"""A number that changes with the timestep, as it is written in a config."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, Literal

from hookrl.core.base.errors import ConfigError
from hookrl.core.base.numbers import parse_number
from hookrl.core.config.coerce import coerce, parser_of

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


@parser_of(Schedule)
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
