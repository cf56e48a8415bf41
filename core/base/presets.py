"""Tuned settings that an algorithm ships for particular environments."""

import dataclasses
import fnmatch
import tomllib
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class Preset:
    """One table of a presets file. Its name is an environment id, or a pattern such as `ALE/*`."""

    name: str
    steps: int | None
    config: dict[str, Any]


def find_preset(file: Path | None, env_id: str) -> Preset | None:
    """The first preset in the file that matches the id."""
    tables = tomllib.loads(file.read_text("utf-8")) if file is not None else {}
    for name, table in tables.items():
        if fnmatch.fnmatchcase(env_id.rpartition(":")[2], name):
            return Preset(name, table.get("steps"), table.get("config", {}))
    return None
