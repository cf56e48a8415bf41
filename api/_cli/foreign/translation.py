"""Moves another library's keys over to hookrl's, and refuses those that cannot be followed."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hookrl.core.base.errors import ConfigError, did_you_mean, warn
from hookrl.core.base.text import typed
from hookrl.core.config.files import ConfigFile
from hookrl.core.config.foreign_keys import advice_in, is_among
from hookrl.core.config.options import Config, leaf_keys, nest_dotted
from hookrl.core.config.values import coerce
from hookrl.core.envs.ids import EnvId


class Translated(NamedTuple):
    """A file in hookrl's keys, with what else it says. The id of `env` may be empty.

    Attributes:
        hooks: the names of built-in extensions that it asks for.
        wrappers: each that it asks for, by their name for it and as `--wrapper` takes it.
    """

    file: ConfigFile
    origin: str
    steps: int | None
    env: EnvId | None = None
    hooks: tuple[str, ...] = ()
    wrappers: tuple[tuple[str, str], ...] = ()


def has_key(config: Config, key: str) -> bool:
    """Whether a dotted key is one of a config's, or a part of one's value."""
    name, _, rest = key.partition(".")
    if name not in config or rest.endswith("grid_search"):
        return False
    return has_key(config[name], rest) if rest and isinstance(config[name], Config) else True


def section(file: ConfigFile, prefix: str) -> ConfigFile:
    """The keys that begin with a prefix, without it."""
    keys = {key.removeprefix(prefix): key for key in file.values if key.startswith(prefix)}
    values = {short: file.values[key] for short, key in keys.items()}
    return ConfigFile(file.path, values, {short: file.lines[key] for short, key in keys.items()})


class Translation:
    """`theirs` has the keys that are not dealt with yet, and `ours` what they have become.

    `defaults` are the other library's values of keys that the file leaves out, and `flags` are keys
    of ours that win over the file.
    """

    def __init__(
        self, file: ConfigFile, config: Config, defaults: dict[str, Any], flags: Mapping[str, Any]
    ) -> None:
        self._file, self._config, self._flags = file, config, flags
        self.theirs = {**defaults, **file.values}
        self._left_out = defaults.keys() - file.values.keys()
        self.ours: dict[str, Any] = {}
        self._lines: dict[str, int | None] = {}
        self._remarks: list[str] = []
        self._refusals: list[str] = []

    def has(self, key: str) -> bool:
        """Whether the algorithm has that key of hookrl's."""
        return has_key(self._config, key)

    def value(self, key: str, kind: Any) -> Any:
        """What one of our keys has come to, with its default."""
        values = {name: default for name, default, _ in leaf_keys(self._config)}
        return coerce({**values, **self.theirs, **self.ours, **self._flags}[key], kind, key)

    def take(self, key: str, kind: Any = object) -> Any:
        """Their value, or `None`. The key then counts as dealt with."""
        value = self.theirs.pop(key, None)
        return None if value is None else coerce(value, kind, key)

    def take_keywords(self, prefix: str) -> dict[str, Any]:
        """Those of an environment."""
        keys = [x for x in self.theirs if x.startswith(prefix) and not x.endswith(".grid_search")]
        return nest_dotted({key.removeprefix(prefix): self.take(key, Any) for key in keys})

    def drop(self, patterns: str, usual: Mapping[str, Any] | None = None) -> None:
        """The keys that change nothing in what is trained: always, or at their `usual` value."""
        for key, value in list(self.theirs.items()):
            is_usual = usual is not None and key in usual and typed(value) == usual[key]
            if is_among(patterns, key) or is_usual:
                del self.theirs[key]

    def set(self, key: str, value: Any, source: str) -> None:
        """`source` is their key, whose line an error about ours will name."""
        self.ours[key] = value
        if source in self._file.lines:
            self._lines[key] = self._file.lines[source]

    def move(self, source: str, key: str, convert: Callable[[Any], Any] | None = None) -> None:
        """Unless the algorithm lacks `key`, in which case theirs is left to be refused."""
        if source in self.theirs and self.has(key):
            value = self.theirs.pop(source)
            self.set(key, convert(value) if convert and value is not None else value, source)

    def remark(self, key: str, sentence: str) -> None:
        """Say how a key is approximated. The task and the objective must stay the file's."""
        self.theirs.pop(key, None)
        self._remarks.append(f"{key}: {sentence}")

    def refuse(self, key: str, sentence: str) -> None:
        """`finish` names all such keys at once."""
        self.theirs.pop(key, None)
        line = self._file.lines.get(key)
        self._refusals.append(f"{key}{f' (line {line})' if line else ''}: {sentence}")

    def finish(self, advice: dict[str, str]) -> ConfigFile:
        """The keys that have the same name in both libraries go over as they are."""
        for key, value in list(self.theirs.items()):
            is_given = key not in self._left_out
            if self.has(key) and (is_given or key not in self.ours):
                self.move(key, key)
            elif value is not None and is_given:
                self.refuse(key, f"this algorithm has no such setting.{self._advice(key, advice)}")
        path = self._file.path
        if self._refusals:
            raise ConfigError(
                f"These settings of {path} cannot be followed. To train without one, delete it "
                f"from a copy of the file.{_listed(self._refusals)}"
            )
        if self._remarks:
            warn(
                f"These settings of {path} have no exact counterpart here:{_listed(self._remarks)}"
            )
        return ConfigFile(path, self.ours, self._lines)

    def _advice(self, key: str, advice: dict[str, str]) -> str:
        if key.endswith("grid_search"):
            return " In its place: hookrl tune --search."
        if found := advice_in(advice, key):
            return f" In its place: {found}."
        hint = did_you_mean(key, [name for name, *_ in leaf_keys(self._config)])
        return hint if hint.startswith(" Did you mean") else ""


def _listed(lines: list[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)
