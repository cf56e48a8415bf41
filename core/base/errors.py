"""The errors and warnings that a user's mistake causes, and helpers that word them."""

import difflib
import importlib
import inspect
import os
import shlex
import subprocess
import sys
import warnings
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any, NoReturn

# A warning points at the first line outside these packages.
_PASSED_THROUGH = ("hookrl", "pluggy", "tensorflow", "contextlib")


class HookRLError(Exception):
    """The base of every error that a user's mistake causes."""


class ConfigError(HookRLError, ValueError):
    """A config key or value is wrong. `key` is its dotted name, where one is to blame."""

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


class HookError(HookRLError):
    """A hook is declared wrongly, failed, or returned the wrong thing."""


class PluginError(HookRLError):
    """A plugin is unknown, ambiguous or broken."""


class SpaceError(HookRLError, ValueError):
    """A space is not supported, or does not fit the algorithm or the policy."""


class DataError(HookRLError, ValueError):
    """An observation, action, batch or dataset is malformed."""


class PolicyInUseError(HookRLError):
    """Something inside a policy's fused program has called that policy."""


class CheckpointError(HookRLError):
    """A checkpoint or run folder cannot be read or written."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are missing, cut short or changed."""


class HookRLWarning(RuntimeWarning):
    """Something that hookrl accepted does not have the effect that its author would expect."""


def warn(message: str) -> None:
    """Give a `HookRLWarning` at the user's own line."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _PASSED_THROUGH:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, HookRLWarning, stacklevel=level)


class WarnOnce:
    """`warn`, for something that may come up at every step. `topic` tells the messages apart."""

    def __init__(self) -> None:
        self._topics: set[object] = set()

    def __call__(self, message: str, topic: object = None) -> None:
        topic = message if topic is None else topic
        if topic not in self._topics:
            self._topics.add(topic)
            warn(message)


def shell_word(path: object) -> str:
    """A path as one argument of a command that the user may paste."""
    text = str(path)
    if text.startswith("-"):
        text = os.path.join(os.curdir, text)
    return subprocess.list2cmdline([text]) if sys.platform == "win32" else shlex.quote(text)


def did_you_mean(given: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the closest choice or lists them all."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(given.lower(), by_lower, n=1)
    if close:
        return f" Did you mean {by_lower[close[0]]}?"
    return f" Choose from: {', '.join(sorted(by_lower.values()))}." if by_lower else ""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise HookRLError(
            f"{purpose} needs {module} ({error}). Install it with: pip install 'hookrl[{extra}]'"
        ) from error


class ReadOnlyError(HookRLError, TypeError):
    """Something that can only be read was changed."""


class ReadOnlyCopy(dict[str, Any]):
    """`name` is what the user calls it, and `advice` says what to do in place of a change."""

    def __init__(self, items: Mapping[str, Any], name: str, advice: str) -> None:
        super().__init__(items)
        self._message = f"{name} cannot be changed. {advice}"

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ReadOnlyError(self._message)

    __setitem__ = __delitem__ = __ior__ = _refuse
    update = setdefault = pop = popitem = clear = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
