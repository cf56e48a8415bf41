"""Turns each `--hook` into what `Policy` takes."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hookrl
from hookrl.core.base.errors import HookError
from hookrl.core.base.user_code import Call, import_file, import_named, names_file
from hookrl.registry.discovery import find, installed
from hookrl.registry.policies import algorithms

AUTO = "auto"


def check_names(algorithm: str, hooks: Sequence[Any]) -> None:
    """Find typos before the wait for TensorFlow."""
    if not names_file(algorithm) and algorithm != AUTO:
        find("algorithm", algorithm, algorithms())
    for hook in hooks:
        if isinstance(hook, str) and ".py" not in hook:
            find("extension", hook, installed("extension"))


def load_hooks(hooks: Sequence[Any]) -> list[Any]:
    """Each `--hook` as `Policy` takes it: a name, a file's module, or an instance of its class."""
    return [_load_hook_file(x) if isinstance(x, str) and ".py" in x else x for x in hooks]


def _load_hook_file(hook: str) -> Any:
    if hook.endswith(".py"):
        return import_file(hook, HookError)
    from hookrl.core.envs.names import GIVEN_ARGUMENTS

    call = Call.parse(hook)
    found = import_named(call.target, HookError)
    if call.target == hook and not inspect.isclass(found):
        return found
    try:
        given = inspect.signature(found).bind(*call.arguments, **call.keywords)
    except TypeError as error:
        example = f"Give its arguments in brackets, as in '{call.target}(0.1)'."
        raise HookError(f"Cannot call {call.target}: {error}. {example}") from None
    plugin = found(*call.arguments, **call.keywords)
    given.apply_defaults()
    if not (inspect.isclass(found) and issubclass(found, hookrl.Extension)):  # Its config has them.
        getattr(plugin, "__dict__", {})[GIVEN_ARGUMENTS] = dict(given.arguments)
    return plugin


def load_with_own_hooks(folder: Path, hooks: Sequence[str]) -> Any:
    """A saved policy beside the command's own. It takes those `--hook`s that it was saved with."""
    from hookrl.core.hooks.checks import plugin_label
    from hookrl.core.storage.archive import read_manifest
    from hookrl.core.storage.run_layout import open_checkpoint, policies_in

    saved = policies_in(open_checkpoint(folder, read_manifest))
    had = {hook["name"] for policy in saved for hook in policy["hooks"]}
    return hookrl.load(folder, [hook for hook in load_hooks(hooks) if plugin_label(hook) in had])
