"""Turns each `--hook` into what `Policy` takes."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hookrl
from hookrl.core.base.errors import HookError
from hookrl.core.base.user_code import import_file, import_named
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
    if hook.endswith(".py"):
        return import_file(hook, HookError)
    found = import_named(hook, HookError)
    try:
        return found() if inspect.isclass(found) else found
    except TypeError as error:
        raise HookError(f"--hook needs a class that takes no arguments: {error}") from error


def load_with_own_hooks(folder: Path, hooks: Sequence[str]) -> Any:
    """A saved policy beside the command's own. It takes those `--hook`s that it was saved with."""
    from hookrl.core.hooks.checks import plugin_label
    from hookrl.core.storage.archive import read_manifest
    from hookrl.core.storage.run_layout import open_checkpoint, policies_in

    saved = policies_in(open_checkpoint(folder, read_manifest))
    had = {hook["name"] for policy in saved for hook in policy["hooks"]}
    return hookrl.load(folder, [hook for hook in load_hooks(hooks) if plugin_label(hook) in had])
