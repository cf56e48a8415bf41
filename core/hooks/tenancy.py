"""Lets several policies use one hook object, each with what its own construction put there."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

# Who used each object last, by its id. A tenancy keeps its object, so the id is not given away.
_latest: "weakref.WeakValueDictionary[int, Tenancy]" = weakref.WeakValueDictionary()


class Tenancy:
    """The attributes that building one policy set on a plugin: its config, and those of `setup`."""

    def __init__(self, plugin: object) -> None:
        self._plugin = plugin
        self._attributes: dict[str, Any] = getattr(plugin, "__dict__", {})
        # Those that any policy's construction has set. All the plugin's tenancies share this set.
        earlier = _latest.get(id(plugin))
        self.names: set[str] = earlier.names if earlier else set()
        self.left: dict[str, Any] = {}
        self.running_hooks = 0
        self.enter()
        self._found = dict(self._attributes)

    def settle(self) -> None:
        """Call once the policy is built."""
        for name, value in self._attributes.items():
            if name not in self._found or self._found[name] is not value:
                self.names.add(name)
        self._found = {}

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Around each of the plugin's hooks, which may run inside one for a teammate."""
        outer = _latest.get(id(self._plugin))
        self.enter()
        self.running_hooks += 1
        try:
            yield
        finally:
            self.running_hooks -= 1
            if outer is not None and outer.running_hooks:
                outer.enter()

    def enter(self) -> None:
        other = _latest.get(id(self._plugin))
        if other is self:
            return
        if other is not None:
            other.left = dict(self._attributes)
        for name in self.names & self.left.keys():
            self._attributes[name] = self.left[name]
        self.left = {}
        _latest[id(self._plugin)] = self
