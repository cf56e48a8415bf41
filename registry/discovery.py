"""Reads the entry points of installed distributions, and loads one when asked."""

import dataclasses
import re
from collections.abc import Callable
from importlib import metadata
from typing import Any, Literal

from hookrl.core.base.errors import HookRLError, PluginError, did_you_mean
from hookrl.core.hooks.checks import check_api_version
from hookrl.core.hooks.plugins import Algorithm, Extension

Kind = Literal["algorithm", "extension"]
_BASES = {"algorithm": Algorithm, "extension": Extension}


@dataclasses.dataclass(frozen=True)
class Entry:
    """A plugin that is on offer."""

    kind: Kind
    name: str
    distribution: str
    version: str
    target: Callable[[], Any]
    reference: str = ""

    @property
    def full_name(self) -> str:
        return f"{self.distribution}:{self.name}"

    def load(self) -> Any:
        """Import the plugin's class."""
        what = f"The {self.kind} {self.name} of {self.distribution} {self.version}".rstrip()
        try:
            plugin = self.target()
        except HookRLError as error:
            raise PluginError(f"{what} cannot be used: {error}") from error
        except (Exception, SystemExit) as error:
            raise PluginError(f"{what} is broken: {type(error).__name__}: {error}") from error
        base = _BASES[self.kind]
        if not (isinstance(plugin, type) and issubclass(plugin, base)):
            cause = f"{plugin!r} is not a subclass of hookrl.{base.__name__}."
            if hasattr(plugin, "algorithm"):
                cause += " It is a policy class. Subclass get_policy(name).algorithm instead."
            raise PluginError(f"{what} is broken: {cause}")
        check_api_version(plugin)
        return plugin


def canonical(name: str) -> str:
    """A name without its case, hyphens and underscores."""
    return re.sub(r"[-_.]", "", name).lower()


def installed(kind: Kind) -> list[Entry]:
    """Every installed plugin of a kind, from metadata alone."""
    entries = [
        Entry(kind, point.name, point.dist.name, point.dist.version, point.load, point.value)
        for point in metadata.entry_points(group=f"hookrl.{kind}s")
        if point.dist is not None
    ]
    return sorted(entries, key=lambda entry: (entry.name, entry.distribution))


def find(kind: Kind, name: str, entries: list[Entry]) -> Entry:
    """The one entry that `name` or `distribution:name` means."""
    if not isinstance(name, str):
        raise PluginError(f"The name of an {kind} must be text, got {name!r}.")
    distribution, _, short = name.rpartition(":")
    matches = [
        entry
        for entry in entries
        if canonical(entry.name) == canonical(short)
        and canonical(distribution) in ("", canonical(entry.distribution))
    ]
    if not matches:
        names = [entry.full_name if distribution else entry.name for entry in entries]
        raise PluginError(f"No {kind} named {name!r} is installed.{did_you_mean(name, names)}")
    if len(matches) > 1:
        raise PluginError(
            f"The {kind} {short} is offered by "
            f"{' and '.join(entry.distribution for entry in matches)}. "
            f"Pick one: {' or '.join(entry.full_name for entry in matches)}."
        )
    return matches[0]
