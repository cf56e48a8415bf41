"""Moves another library's keys over to hookrl's, and names those that are left."""

from collections.abc import Callable
from typing import Any, NamedTuple

from hookrl._cli.common import parse_value
from hookrl.core.base.env_ids.ids import EnvId
from hookrl.core.base.errors import did_you_mean, warn
from hookrl.core.config.coerce import coerce
from hookrl.core.config.files import ConfigFile
from hookrl.core.config.foreign_keys import advice_in
from hookrl.core.config.options import Config, leaf_keys, nest_dotted


class Translated(NamedTuple):
    """A file in hookrl's keys, with what else it says. The id of `env` may be empty."""

    file: ConfigFile
    origin: str
    steps: int | None
    env: EnvId | None = None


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


def _typed(value: Any) -> Any:
    if isinstance(value, list):
        return [_typed(each) for each in value]
    return parse_value(value) if isinstance(value, str) else value


class Translation:
    """`theirs` has the keys that are not dealt with yet, and `ours` what they have become.

    `defaults` are the other library's values of keys that the file leaves out.
    """

    def __init__(self, file: ConfigFile, config: Config, defaults: dict[str, Any]) -> None:
        self._file, self._config = file, config
        self.theirs = {**defaults, **file.values}
        self.ours: dict[str, Any] = {}
        self._lines: dict[str, int | None] = {}
        self._remarks: list[str] = []

    def has(self, key: str) -> bool:
        """Whether the algorithm has that key of hookrl's."""
        return has_key(self._config, key)

    def value(self, key: str, kind: Any) -> Any:
        """What one of our keys that is not nested has come to, with its default."""
        return coerce(self.ours.get(key, self.theirs.get(key, self._config[key])), kind, key)

    def take(self, key: str, kind: Any = Any) -> Any:
        """Their value, or `None`. The key then counts as dealt with."""
        value = self.theirs.pop(key, None)
        return None if value is None else coerce(value, kind, key)

    def take_keywords(self, prefix: str) -> dict[str, Any]:
        """Those of an environment. YAML has left their values as text."""
        keys = [key for key in self.theirs if key.startswith(prefix)]
        return nest_dotted({key.removeprefix(prefix): _typed(self.take(key)) for key in keys})

    def set(self, key: str, value: Any, source: str) -> None:
        """`source` is their key, whose line an error about ours will name."""
        self.ours[key] = value
        if source in self._file.lines:
            self._lines[key] = self._file.lines[source]

    def move(self, source: str, key: str, convert: Callable[[Any], Any] | None = None) -> None:
        """Unless the algorithm lacks `key`, in which case theirs is left to be named."""
        if source in self.theirs and self.has(key):
            value = self.theirs.pop(source)
            self.set(key, convert(value) if convert and value is not None else value, source)

    def remark(self, key: str, sentence: str) -> None:
        """Say that a key, which counts as dealt with, has no exact counterpart."""
        self.theirs.pop(key, None)
        self._remarks.append(f"{key}: {sentence}")

    def finish(self, advice: dict[str, str]) -> ConfigFile:
        """The keys that have the same name in both libraries go over as they are."""
        for key, value in list(self.theirs.items()):
            if self.has(key):
                self.move(key, key)
            elif value is not None and key in self._file.values:
                self.remark(key, f"not used.{self._advice(key, advice)}")
        if self._remarks:
            listed = "".join(f"\n  {remark}" for remark in self._remarks)
            warn(f"These settings of {self._file.path} have no exact counterpart here:{listed}")
        return ConfigFile(self._file.path, self.ours, self._lines)

    def _advice(self, key: str, advice: dict[str, str]) -> str:
        if key.endswith("grid_search"):
            return " In its place: hookrl tune --search."
        if found := advice_in(advice, key):
            return f" In its place: {found}."
        hint = did_you_mean(key, [name for name, *_ in leaf_keys(self._config)])
        return hint if hint.startswith(" Did you mean") else ""
