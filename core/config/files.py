"""Reads a YAML, TOML or JSON config file, as editors really save them."""

import dataclasses
import io
import re
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import json5
import yaml

from hookrl.core.base.errors import ConfigError, warn
from hookrl.core.base.text import NOT_TEXT, Bare, decoded, read_float
from hookrl.core.config.limits import CONFIG_BYTES, CONFIG_DEPTH, CONFIG_VALUES

_MAX_BYTES, _MAX_DEPTH, _MAX_VALUES = CONFIG_BYTES.most, CONFIG_DEPTH.most, CONFIG_VALUES.most
_TOO_DEEP = f"it is nested deeper than {_MAX_DEPTH} levels"


class MappingWithLines(dict[str, Any]):
    """A mapping, with the line of each key."""

    def __init__(self) -> None:
        self.lines: dict[str, int] = {}


def _refusal(problem: str, where: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)


class TextLoader(yaml.SafeLoader):
    """Refuses a key that is given twice, and a file beyond the limits while it is being parsed."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0

    def _count(self, values: int, where: Any) -> None:
        self._values += values
        if self._values > CONFIG_VALUES.most:
            raise _refusal(f"it has over {CONFIG_VALUES.most:,} values", where)

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        self._count(1, event)
        if self._depth > CONFIG_DEPTH.most:
            raise _refusal(f"it is nested deeper than {CONFIG_DEPTH.most} levels", event)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_any(self, node: Any) -> Any:
        if not re.fullmatch(r"tag:yaml.org,2002:\w+", node.tag):
            raise _refusal(f"the tag {node.tag} is not supported", node)
        if isinstance(node, yaml.MappingNode):
            return self._construct_table(node)
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        if node.tag.endswith(":null"):
            return None
        return node.value if node.style else Bare(node.value)

    def _construct_table(self, node: Any) -> MappingWithLines:
        table, own = MappingWithLines(), set()
        for key, value_node in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _refusal("a key must be text", key)
            value = self.construct_object(value_node, deep=True)
            if key.value == "<<" and isinstance(value, MappingWithLines):
                self._count(len(value), key)
                for name in [name for name in value if name not in own]:
                    table[name], table.lines[name] = value[name], value.lines[name]
            elif key.value in own:
                raise _refusal(f"the key {key.value} is given twice", key)
            else:
                own.add(key.value)
                table[key.value], table.lines[key.value] = value, key.start_mark.line + 1
        return table


def _without_quotes(dumper: Any, text: Bare) -> Any:
    tag = dumper.resolve(yaml.ScalarNode, text, (True, False))
    return dumper.represent_scalar(tag, str(text))


yaml.SafeDumper.add_representer(Bare, _without_quotes)
# One constructor for every tag, in place of those that turn text into numbers and dates.
TextLoader.yaml_constructors = {None: TextLoader.construct_any}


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
        if not isinstance(table, dict):
            raise _Malformed("it must hold keys and their values", 1)
        _check_size(table)
        for key, value, line in _entries(table, ""):
            if key.count(".") >= _MAX_DEPTH:
                raise _Malformed(_TOO_DEEP, line)
            outer = {key[: dot.start()] for dot in re.finditer(r"\.", key)}
            if key in file.values or key in sections or outer & file.values.keys():
                raise _Malformed(f"the key {key} is given twice", line)
            sections |= outer
            file.values[key], file.lines[key] = value, line
    except RecursionError:
        raise ConfigError(f"{path}: {_TOO_DEEP}.") from None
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
    text = decoded(data)
    if text is None:
        raise _Malformed(NOT_TEXT)
    if "\0" in text:
        raise _Malformed("it has null characters. Save it as UTF-8")
    if text.lstrip().startswith("```"):
        raise _Malformed("it is inside a Markdown code fence. Delete the lines with ```")
    # A no-break space comes with text that was copied from a web page.
    return io.StringIO(text, newline=None).read().replace("\xa0", " ")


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


def _yaml(text: str) -> Any:
    try:
        # PyYAML refuses tabs, even where YAML allows them.
        return yaml.load(text.expandtabs(), TextLoader) or {}
    except yaml.MarkedYAMLError as error:
        problem = ": ".join(filter(None, [error.context, error.problem]))
        if any(line.lstrip(" ").startswith("\t") for line in text.split("\n")):
            problem += ". Some lines are indented with tabs, so try spaces"
        mark = error.problem_mark
        raise _Malformed(problem, mark.line + 1 if mark else None) from None
    except yaml.YAMLError as error:
        raise _Malformed(str(error).splitlines()[0]) from None


def _json(text: str) -> Any:
    def table(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values:
                raise _Malformed(f"the key {key} is given twice")
            values[key] = Bare(str(value).lower()) if isinstance(value, bool) else value
        return values

    value, error, place = json5.parse(
        text.rstrip() or "{}", parse_float=Bare, parse_int=Bare, object_pairs_hook=table
    )
    if error:
        advice = "JSON has true, false and null in lower case, text in quotes, and plain numbers"
        raise _at_line(text, text.count("\n", 0, place) + 1, "it is not JSON", advice)
    return value


def _toml(text: str) -> Any:
    # tomllib takes quadratic time over a long dotted key.
    if any(part.count(".") > 1000 for part in re.split(r"[\n,]", text)):
        raise _Malformed(_TOO_DEEP)
    try:
        return tomllib.loads(text, parse_float=read_float)
    except ValueError as error:
        problem, _, place = str(error).partition(" (at ")
        found = re.match(r"line (\d+)", place)
        line = int(found[1]) if found else text.rstrip().count("\n") + 1
        if problem.startswith(("Cannot overwrite", "Cannot declare", "Duplicate")):
            problem = "a key is given twice"
        advice = 'TOML has true and false in lower case, and text and "None" in quotes'
        raise _at_line(text, line, problem, advice if problem == "Invalid value" else "") from None


def _at_line(text: str, line: int, problem: str, advice: str) -> _Malformed:
    written = text.split("\n")[line - 1].strip()[:80]
    return _Malformed(f"{problem[:200]}, in `{written}`{advice and f'. {advice}'}", line)
