"""Turns algorithms' names into `Policy` classes."""

import functools
from typing import TYPE_CHECKING, Any

from hookrl.core.base.errors import PluginError
from hookrl.core.base.startup import check_backend
from hookrl.core.hooks.plugins import Algorithm, Extension
from hookrl.registry.discovery import Entry, canonical, find, installed
from hookrl.registry.hook_specs import EngineHooks

if TYPE_CHECKING:
    from hookrl.core.policy.policy import Policy

_REGISTERED = "registered"
_registered: dict[str, Entry] = {}


def algorithms() -> list[Entry]:
    """Every installed or registered algorithm."""
    return [*installed("algorithm"), *_registered.values()]


def list_policies() -> list[str]:
    """The names that `get_policy` takes, sorted. Nothing is imported."""
    return sorted({entry.name for entry in algorithms()})


def register_policy(name: str, algorithm: type[Algorithm]) -> None:
    """Offer an `Algorithm` subclass under a name, in this process only.

    Registering a name again replaces it, so that a notebook's cell can be run twice. The name of
    an installed algorithm is refused.
    """
    if not (isinstance(name, str) and canonical(name).isalnum()):
        raise PluginError(f"An algorithm's name is letters, digits, - and _; got {name!r}.")
    for other in installed("algorithm"):
        if canonical(other.name) == canonical(name):
            raise PluginError(f"{name} is taken by {other.full_name}. Choose another name.")
    entry = Entry("algorithm", name, _REGISTERED, "", lambda: algorithm)
    entry.load()
    _registered[canonical(name)] = entry


def get_policy(name: str) -> "type[Policy]":
    """The `Policy` subclass of an algorithm. Only that plugin is imported.

    Case, `-` and `_` don't matter. `distribution:name` picks among plugins that share a name.
    """
    entry = find("algorithm", name, algorithms())
    check_backend()
    return policy_class(entry.load(), entry.name, entry.distribution)


@functools.cache
def policy_class(algorithm: type[Algorithm], name: str, distribution: str) -> "type[Policy]":
    """The `Policy` subclass of an algorithm that is known by that name."""
    from hookrl.core.policy.policy import Policy

    members = {
        "algorithm": algorithm,
        "__doc__": algorithm.__doc__,
        "__module__": "hookrl",
        "_origin": (name, distribution),
        "_resolver": Resolver(),
    }
    return type(f"{algorithm.__name__}Policy", (Policy,), members)


class Resolver:
    """What the engine may ask about plugins by name, and the hooks that they may have."""

    engine_hooks = EngineHooks

    def policy_class(self, name: str, distribution: str) -> "type[Policy]":
        return get_policy(_prefer(name, distribution, algorithms()))

    def is_installed(self, name: str, distribution: str) -> bool:
        return distribution != _REGISTERED

    def register(self, name: str, algorithm: type[Algorithm]) -> None:
        register_policy(name, algorithm)

    def extension(self, name: str) -> tuple[type[Extension], str, str]:
        entry = find("extension", name, installed("extension"))
        return entry.load(), entry.name, entry.distribution

    def extension_name(self, name: str, distribution: str) -> str:
        return _prefer(name, distribution, installed("extension"))

    def origin_of(self, extension: type[Extension]) -> tuple[str, str] | None:
        """The name and distribution under which a class is installed, if it is."""
        for entry in installed("extension"):
            if entry.reference == f"{extension.__module__}:{extension.__qualname__}":
                return entry.name, entry.distribution
        return None

    def algorithms_for(self, action_space: Any) -> list[str]:
        names = []
        for entry in algorithms():
            try:
                accepted = entry.load().action_spaces
            except PluginError:
                continue
            if not accepted or isinstance(action_space, accepted):
                names.append(entry.name)
        return sorted(names)


def _prefer(name: str, distribution: str, entries: list[Entry]) -> str:
    """The full name if that distribution offers the plugin; a plugin may have moved since."""
    full = f"{distribution}:{name}"
    return full if any(entry.full_name == full for entry in entries) else name
