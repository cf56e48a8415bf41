"""Turns algorithms' names into `Policy` classes."""

import functools
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from hookrl.core.base.errors import PluginError
from hookrl.core.base.startup import check_backend
from hookrl.core.base.user_code import import_named, names_file
from hookrl.core.hooks.plugins import Algorithm, Extension
from hookrl.registry.discovery import Entry, canonical, find, installed
from hookrl.registry.hook_specs import EngineHooks

if TYPE_CHECKING:
    from hookrl.core.policy.policy import Policy

_REGISTERED = "registered"
_registered: dict[str, Entry] = {}
# By the class's name and that of its file, which stands where a distribution's would.
_from_files: dict[tuple[str, str], Entry] = {}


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


def registered(name: str) -> type[Algorithm] | None:
    """What `register_policy` was given under that name, if anything."""
    return _registered[canonical(name)].load() if canonical(name) in _registered else None


def get_policy(name: str) -> "type[Policy]":
    """The `Policy` subclass of an algorithm. Only that plugin is imported.

    Case, `-` and `_` don't matter. `distribution:name` picks among plugins that share a name.
    `file.py:Class` imports an algorithm from a file, after which its saved policies can be loaded.
    """
    if isinstance(name, str) and names_file(name):
        algorithm, (file, _, own) = import_named(name, PluginError), name.rpartition(":")
        return _policy_of(_offer(own, PurePath(file).name, algorithm))
    return _policy_of(find("algorithm", name, algorithms()))


def get_extension(name: str) -> Any:
    """The class of an installed extension, to give it what no config can hold, such as a function.

    Pass an instance among a policy's `hooks`.
    """
    return Resolver().extension(name)[0]


def _offer(name: str, file: str, algorithm: type[Algorithm]) -> Entry:
    _from_files[name, file] = Entry("algorithm", name, file, "", lambda: algorithm)
    return _from_files[name, file]


def _policy_of(entry: Entry) -> "type[Policy]":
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
        if (name, distribution) in _from_files:
            return _policy_of(_from_files[name, distribution])
        if names_file(distribution):
            raise PluginError(
                f"The algorithm {name} comes from a file, and no code is imported on a folder's "
                f"word. Pass --algorithm {distribution}:{name}, with the file's path, or in Python "
                "first give that to hookrl.get_policy."
            )
        return get_policy(_prefer(name, distribution, algorithms()))

    def is_installed(self, name: str, distribution: str) -> bool:
        return distribution != _REGISTERED and not names_file(distribution)

    def register(self, name: str, distribution: str, algorithm: type[Algorithm]) -> None:
        if names_file(distribution):
            _offer(name, distribution, algorithm)
        else:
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
