"""Packs a user's objects for hookrl's own processes. Nothing that is stored is ever pickled."""

import contextlib
import io
import marshal
import sys
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from hookrl.core.base.errors import HookRLError, PluginError


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        # cloudpickle would drop the file's name, by which AutoGraph and tracebacks find the source.
        if isinstance(thing, CodeType):
            return marshal.loads, (marshal.dumps(thing),)
        return super().reducer_override(thing)


class Pickled(NamedTuple):
    """A pickled object, or why there is none. That is an error only once it has to be sent."""

    label: str
    content: bytes | None
    problem: str = ""

    @classmethod
    def of(cls, label: str, thing: Any, parts: Iterable[Any] = ()) -> "Pickled":
        """The code of `thing` and its `parts` travels too, unless it is an installed package's."""
        with contextlib.ExitStack() as stack:
            for module in {module for part in (thing, *parts) for module in _own_modules(part)}:
                if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                    cloudpickle.register_pickle_by_value(module)
                    stack.callback(cloudpickle.unregister_pickle_by_value, module)
            try:
                _Pickler(content := io.BytesIO()).dump(thing)
                return cls(label, content.getvalue())
            except Exception as error:
                return cls(label, b"", f"{type(error).__name__}: {error}")

    def checked(self) -> "Pickled":
        if self.problem:
            raise HookRLError(
                f"{self.label} cannot be sent to another process ({self.problem}). Make what "
                "cannot be pickled later: in a hook's setup, or in an environment's constructor."
            )
        if self.content is None:
            raise HookRLError(
                f"{self.label} can reach a teammate's runners only if its own policy is built with "
                "num_env_runners too."
            )
        return self

    def open(self) -> Any:
        try:
            return cloudpickle.loads(self.content or b"")
        except (ImportError, AttributeError) as error:
            raise PluginError(
                f"{self.label} needs what is not installed there: {error}."
            ) from error


def _own_modules(thing: Any) -> list[ModuleType]:
    thing = getattr(thing, "func", thing)  # A functools.partial.
    owners = [thing, *(thing if isinstance(thing, type) else type(thing)).__mro__]
    modules = [thing, *(sys.modules.get(getattr(each, "__module__", "")) for each in owners)]
    return [each for each in modules if isinstance(each, ModuleType) and _is_own(each)]


def _is_own(module: ModuleType) -> bool:
    package, file = module.__name__.partition(".")[0], getattr(module, "__file__", None)
    if not file or sys.modules.get(module.__name__) is not module:
        return False
    installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return not (installed or package == "hookrl" or package in sys.stdlib_module_names)
