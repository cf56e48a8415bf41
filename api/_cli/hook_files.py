"""Turns each `--hook` into what `Policy` takes."""

import contextlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hookrl.core.base.errors import HookError, did_you_mean
from hookrl.registry.discovery import find, installed


def check_hook_names(hooks: Sequence[str]) -> None:
    """Find typos before the wait for TensorFlow."""
    for hook in hooks:
        if ".py" not in hook:
            find("extension", hook, installed("extension"))


def load_hooks(hooks: Sequence[str]) -> list[Any]:
    """Each `--hook` as `Policy` takes it: a name, a file's module, or an instance of its class."""
    return [_load_hook_file(hook) if ".py" in hook else hook for hook in hooks]


def _load_hook_file(hook: str) -> Any:
    file, _, name = (hook, "", "") if hook.endswith(".py") else hook.rpartition(":")
    path = Path(file).resolve()
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise HookError(f"--hook {hook}: there is no file {file or hook}.")
    module = sys.modules.get(path.stem)
    if getattr(module, "__file__", None) != str(path):
        module = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(path.stem, module)
        with _importable(path.parent):
            try:
                spec.loader.exec_module(module)
            except Exception as error:
                raise HookError(
                    f"{file} cannot be imported: {type(error).__name__}: {error}"
                ) from error
    if not name:
        return module
    classes = [key for key, value in vars(module).items() if inspect.isclass(value)]
    if not hasattr(module, name):
        raise HookError(f"{file} has no {name}.{did_you_mean(name, classes)}")
    found = getattr(module, name)
    try:
        return found() if name in classes else found
    except TypeError as error:
        raise HookError(f"--hook needs a class that takes no arguments: {error}") from error


@contextlib.contextmanager
def _importable(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
