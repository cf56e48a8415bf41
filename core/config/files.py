"""Reads a YAML, TOML or JSON config file, as editors really save them."""

import dataclasses
import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from hookrl.core.base.errors import ConfigError, warn
from hookrl.core.config.limits import CONFIG_BYTES, CONFIG_DEPTH, CONFIG_VALUES
from hookrl.core.config.yaml_loader import MappingWithLines, TextLoader

_MAX_BYTES, _MAX_DEPTH, _MAX_VALUES = CONFIG_BYTES.most, CONFIG_DEPTH.most, CONFIG_VALUES.most
_STRING = r'"(?:[^"\\\n]|\\.)*"'
# For each byte that is no UTF-8, what an older Windows editor meant by it.
_WINDOWS_1252 = {0xDC00 + x: bytes([x]).decode("cp1252", "replace") for x in range(128, 256)}
_TOO_DEEP = f"it is nested deeper than {_MAX_DEPTH} levels"


class _Malformed(Exception):
    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


@dataclasses.dataclass(frozen=True)
class ConfigFile:
    """A file's values by dotted key, and the line of each where the parser tells it."""

    path: Path
    values: dict[str, Any]
    lines: dict[str, int | None]

    def locate(self, error: ConfigError) -> ConfigError:
        """The error with the file and the line, if one of the file's keys is to blame."""
        for key, line in self.lines.items():
            if error.key and _overlap(key, error.key):
                return ConfigError(f"{_place(self.path, line)}: {error}", error.key)
        return error


def _overlap(one: str, other: str) -> bool:
    return f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")


def _place(path: Path, line: int | None) -> str:
    return f"{path}, line {line}" if line else str(path)


def read_config_file(path: Path) -> ConfigFile:
    parsers = {".yaml": _yaml, ".yml": _yaml, ".json": _json, ".toml": _toml}
    file = ConfigFile(path, {}, {})
    sections: set[str] = set()
    try:
        if path.suffix.lower() not in parsers:
            raise _Malformed(f"its name must end in {', '.join(parsers)}")
        table = parsers[path.suffix.lower()](_text(path))
        _check_size(table)
        for key, value, line in _entries(table, ""):
            if key.count(".") >= _MAX_DEPTH:
                raise _Malformed(_TOO_DEEP, line)
            outer = {key[: dot.start()] for dot in re.finditer(r"\.", key)}
            if key in file.values or key in sections or outer & file.values.keys():
                raise _Malformed(f"the key {key} is given twice", line)
            sections |= outer
            file.values[key], file.lines[key] = value, line
    except _Malformed as error:
        raise ConfigError(f"{_place(path, error.line)}: {error}.") from None
    if not file.values:
        warn(f"{path} sets no keys.")
    return file


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise _Malformed(f"it cannot be read ({error.strerror})") from None
    if len(data) > _MAX_BYTES:
        raise _Malformed("it is over 1 MB, which no config needs")
    try:
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeDecodeError:
        raise _Malformed("it is not text in UTF-8 or UTF-16") from None
    # A no-break space comes with text that was copied from a web page.
    return re.sub(r"\r\n?", "\n", text.translate(_WINDOWS_1252)).replace("\xa0", " ")


def _check_size(table: dict[str, Any]) -> None:
    """Level by level, so that aliases are not expanded far beyond the limit."""
    level: list[Any] = [table]
    values = 0
    for _ in range(_MAX_DEPTH):
        values += sum(map(len, level))
        if values > _MAX_VALUES:
            raise _Malformed(f"with its aliases expanded, it has over {_MAX_VALUES:,} values")
        items = [x for each in level for x in (each.values() if isinstance(each, dict) else each)]
        level = [item for item in items if isinstance(item, dict | list)]
    if level:
        raise _Malformed(_TOO_DEEP)


def _entries(table: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any, int | None]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _entries(value, f"{prefix}{key}.")
        else:
            yield (
                prefix + key,
                value,
                table.lines[key] if isinstance(table, MappingWithLines) else None,
            )


def _json(text: str) -> dict[str, Any]:
    """YAML reads JSON once the comments are gone. It knows lines, and allows `True` and `1_000`."""

    def blank(found: re.Match[str]) -> str:
        return found[0] if found[0][0] == '"' else " " + "\n" * found[0].count("\n")

    return _yaml(re.sub(rf"{_STRING}|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)|\t", blank, text))


def _yaml(text: str) -> dict[str, Any]:
    # Tabs after the indentation are harmless, and PyYAML refuses them.
    text = re.sub(r"(?<=[^\s]) *\t+", " ", text)
    try:
        table = yaml.load(text, TextLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise _Malformed(": ".join(filter(None, [error.context, error.problem])), line) from None
    except yaml.YAMLError as error:
        raise _Malformed(str(error).splitlines()[0]) from None
    if not isinstance(table, dict | None):
        raise _Malformed("it must hold keys and their values, as in `lr: 1e-3`", 1)
    return table or {}


def _toml(text: str) -> dict[str, Any]:
    spellings = {"True": "true", "False": "false", "None": '"None"'}
    pattern = rf"{_STRING}|'[^'\n]*'|#[^\n]*|(?<==) *(True|False|None)\b"
    text = re.sub(pattern, lambda found: spellings.get(found[1], found[0]), text)
    bare = re.sub(pattern, "_", text)
    # tomllib takes quadratic time over a long dotted key.
    if any(part.count(".") >= _MAX_DEPTH for part in re.split(r"[\n=,]", bare)):
        raise _Malformed(_TOO_DEEP)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise _Malformed(_TOO_DEEP) from None
    except ValueError as error:
        found = re.search(r" \(at line (\d+), column \d+\)| \(at end of document\)", str(error))
        line = int(found[1]) if found and found[1] else len(text.splitlines())
        problem = str(error)[: found.start() if found else 200]
        written = text.splitlines()[line - 1].strip()[:80]
        if problem.startswith(("Cannot overwrite", "Cannot declare", "Duplicate")):
            problem = "a key is given twice"
        raise _Malformed(f"{problem}, in `{written}`", line) from None
