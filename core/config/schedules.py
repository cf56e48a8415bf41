"""A number that changes with the timestep, as it is written in a config."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, Literal

from hookrl.core.base.errors import ConfigError
from hookrl.core.base.numbers import parse_number
from hookrl.core.config.coerce import coerce

_KEYS = {"type", "initial", "final", "timesteps"}


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The type of a config key that may change with the timestep; `policy.scheduled` reads it.

    Write it as a number (constant), as `[[timestep, value], ...]` (piecewise linear), or as
    `{"type": "linear" | "exponential", "initial": a, "final": b, "timesteps": n}`. Every schedule
    keeps its last value after its last timestep.
    """

    _points: tuple[tuple[int, float], ...]
    _exponential: bool = False

    @classmethod
    def _parse(cls, value: Any, key: str) -> "Schedule":
        if isinstance(value, Schedule):
            return value
        if (constant := parse_number(value)) is not None:
            return cls(((0, float(constant)),))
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
        return cls(points, exponential)

    def _stretched(self, factor: float) -> "Schedule":
        """The same course over `factor` times as many timesteps."""
        points: list[tuple[int, float]] = []
        for timestep, value in self._points:
            earliest = points[-1][0] + 1 if points else 0
            points.append((max(round(timestep * factor), earliest), value))
        return dataclasses.replace(self, _points=tuple(points))

    @property
    def _zero_from(self) -> int | None:
        """The timestep from which it stays at 0, if it falls to that."""
        above = [place for place, (_, value) in enumerate(self._points) if value > 0]
        return self._points[above[-1] + 1][0] if above and self._points[-1][1] == 0 else None

    def _to_plain(self) -> Any:
        """The schedule as a config file would hold it."""
        (start, initial), (end, final) = self._points[0], self._points[-1]
        if self._exponential:
            return {"type": "exponential", "initial": initial, "final": final, "timesteps": end}
        return initial if start == end else [list(point) for point in self._points]
