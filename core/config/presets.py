"""Tuned settings that an algorithm ships for particular environments."""

import dataclasses
import fnmatch
import re
import tomllib
from pathlib import Path
from typing import Any

from hookrl.core.config.options import Config, nest_dotted, options_of
from hookrl.core.config.values import Schedule, plain_schedule, stretched

DEFAULT_STEPS = 100_000


@dataclasses.dataclass(frozen=True)
class Preset:
    """One table of a presets file. Its name is an environment id, or a pattern such as `ALE/*`."""

    name: str
    steps: int | None
    config: dict[str, Any]

    def stretched(self, steps: int | None, config_class: type[Config]) -> dict[str, Any]:
        """The config with its schedules laid over `steps`, in place of the preset's own."""
        config = nest_dotted(self.config)
        if not (steps and self.steps) or steps == self.steps:
            return config
        return _stretched(config, config_class(), steps / self.steps)


def _stretched(given: dict[str, Any], defaults: Config, factor: float) -> dict[str, Any]:
    changed = dict(given)
    for key, value in given.items():
        if key not in defaults:
            continue  # The policy's config names it.
        if isinstance(defaults[key], Config) and isinstance(value, dict):
            changed[key] = _stretched(value, defaults[key], factor)
        elif isinstance(schedule := options_of(defaults)[key].parse(value, key), Schedule):
            changed[key] = plain_schedule(stretched(schedule, factor))
    return changed


def find_preset(file: Path | None, env_id: str) -> Preset | None:
    """The first preset in the file that matches the id."""
    tables = tomllib.loads(file.read_text("utf-8")) if file is not None else {}
    given = env_id.rpartition(":")[2].removeprefix("tensor/")
    # An Atari game has one preset under all its names.
    names = [given, re.sub(r"^(\w+)NoFrameskip-v\d$", r"ALE/\1-v5", given)]
    for name, table in tables.items():
        if any(fnmatch.fnmatchcase(each, name) for each in names):
            return Preset(name, table.get("steps"), table.get("config", {}))
    return None
