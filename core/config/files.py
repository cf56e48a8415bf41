"""Reads a YAML, TOML or JSON config file, as editors really save them."""

import codecs
import dataclasses
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from hookrl.core.base.errors import ConfigError, warn
from hookrl.core.config.limits import CONFIG_BYTES, CONFIG_DEPTH, CONFIG_VALUES

_MAX_BYTES, _MAX_DEPTH, _MAX_VALUES = CONFIG_BYTES.most, CONFIG_DEPTH.most, CONFIG_VALUES.most
_STRING = r'"(?:[^"\\\n]|\\.)*"'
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
    readers = {".yaml": _yaml, ".yml": _yaml, ".json": _json, ".toml": _toml}
    file, sections = ConfigFile(path, {}, {}), set()
    try:
        if path.suffix.lower() not in readers:
            raise _Malformed(f"its name must end in {', '.join(readers)}")
        for key, value, line in readers[path.suffix.lower()](_text(path)):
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
    encodings = ["utf-8-sig", "cp1252"]
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in data[:2]:
        encodings = ["utf-16-le" if data[0] else "utf-16-be"]
    for encoding in encodings:
        try:
            # A no-break space comes with text that was copied from a web page.
            return re.sub(r"\r\n?", "\n", data.decode(encoding)).replace("\xa0", " ")
        except UnicodeDecodeError:
            continue
    raise _Malformed("it is not text in UTF-8 or UTF-16")


Entries = Iterator[tuple[str, Any, int | None]]


def _json(text: str) -> Entries:
    """YAML reads JSON once the comments are gone. It knows lines, and allows `True` and `1_000`."""

    def blank(found: re.Match[str]) -> str:
        return found[0] if found[0][0] == '"' else " " + "\n" * found[0].count("\n")

    return _yaml(re.sub(rf"{_STRING}|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)|\t", blank, text))


def _yaml(text: str) -> Entries:
    # Tabs after the indentation are harmless, and PyYAML refuses them.
    text = re.sub(r"(?<=[^\s]) *\t+", " ", text)
    try:
        depth = 0
        for count, event in enumerate(yaml.parse(text, yaml.SafeLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_DEPTH:
                raise _Malformed(_TOO_DEEP, event.start_mark.line + 1 if event.start_mark else None)
            if count > _MAX_VALUES:
                raise _Malformed(f"it has over {_MAX_VALUES:,} values")
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise _Malformed(
            f"{error.context or 'it cannot be parsed'}: {error.problem}", line
        ) from None
    except yaml.YAMLError as error:
        raise _Malformed(str(error).splitlines()[0]) from None
    if root is None or root.tag.endswith(":null"):
        return iter(())
    if not isinstance(root, yaml.MappingNode):
        raise _Malformed("it must hold keys and their values, as in `lr: 1e-3`", 1)
    return _YamlWalk().entries(root, "", 1)


class _YamlWalk:
    """Expands aliases within a budget. Scalars stay text, as the config knows their types."""

    def __init__(self) -> None:
        self._left = _MAX_VALUES

    def _visit(self, node: Any, depth: int) -> None:
        self._left -= 1
        line = node.start_mark.line + 1
        if depth > _MAX_DEPTH + 1:
            raise _Malformed(_TOO_DEEP, line)
        if self._left < 0:
            raise _Malformed(f"its aliases expand to over {_MAX_VALUES:,} values", line)
        if not re.fullmatch(r"tag:yaml.org,2002:\w+", node.tag):
            raise _Malformed(f"the tag {node.tag} is not supported", line)

    def _pairs(self, node: Any, prefix: str, depth: int) -> dict[str, tuple[Any, int]]:
        self._visit(node, depth)
        merged: dict[str, tuple[Any, int]] = {}
        own: dict[str, tuple[Any, int]] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise _Malformed("a key must be text", line)
            if key.value == "<<" and isinstance(value, yaml.MappingNode):
                merged |= self._pairs(value, prefix, depth + 1)
            elif key.value in own:
                raise _Malformed(f"the key {prefix}{key.value} is given twice", line)
            else:
                self._left -= 1
                own[key.value] = value, line
        return merged | own

    def entries(self, node: Any, prefix: str, depth: int) -> Entries:
        for key, (value, line) in self._pairs(node, prefix, depth).items():
            if isinstance(value, yaml.MappingNode):
                yield from self.entries(value, f"{prefix}{key}.", depth + 1)
            else:
                yield prefix + key, self._value(value, depth + 1), line

    def _value(self, node: Any, depth: int) -> Any:
        if isinstance(node, yaml.MappingNode):
            pairs = self._pairs(node, "", depth).items()
            return {key: self._value(value, depth + 1) for key, (value, _) in pairs}
        self._visit(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, depth + 1) for item in node.value]
        return None if node.tag.endswith(":null") else node.value


def _toml(text: str) -> Entries:
    spellings = {"True": "true", "False": "false", "None": '"None"'}
    pattern = rf"{_STRING}|'[^'\n]*'|#[^\n]*|(?<==) *(True|False|None)\b"
    text = re.sub(pattern, lambda found: spellings.get(found[1], found[0]), text)
    bare = re.sub(pattern, "_", text)
    # tomllib takes quadratic time over a long dotted key.
    if any(part.count(".") >= _MAX_DEPTH for part in re.split(r"[\n=,]", bare)):
        raise _Malformed(_TOO_DEEP)
    try:
        table = tomllib.loads(text)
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
    if _depth(table) > _MAX_DEPTH:
        raise _Malformed(_TOO_DEEP)
    return _flatten(table, "")


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [x for each in level for x in (each.values() if isinstance(each, dict) else each)]
    return depth


def _flatten(table: dict[str, Any], prefix: str) -> Entries:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value, None
