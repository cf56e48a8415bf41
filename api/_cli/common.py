"""Flags and helpers that several commands share."""

import argparse
import ast
import contextlib
import importlib
import importlib.util
import inspect
import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hookrl.core.base.coerce import whole_number
from hookrl.core.base.errors import ConfigError, HookError, did_you_mean
from hookrl.core.training.cluster import connect
from hookrl.registry.discovery import find, installed


def count(flag: str, minimum: int) -> Callable[[str], int]:
    """An argument type for whole numbers, however they are spelt: `1e5`, `100_000`."""

    def parse(text: str) -> int:
        try:
            return whole_number(text, flag, minimum)
        except ConfigError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return parse


def add_hook_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--hook",
        action="append",
        default=[],
        metavar="NAME|file.py:Class",
        help="an installed extension, or hooks from a file; repeatable, and the last goes first",
    )


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON, and no more")


def add_ray_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ray-address",
        metavar="HOST:PORT",
        help="a Ray cluster for num_env_runners (default: start one on this machine)",
    )


def join_ray(address: str | None, num_env_runners: int) -> None:
    if address is not None:
        if not num_env_runners:
            raise ConfigError("--ray-address has no effect without --set num_env_runners=N.")
        connect(address)


def print_json(data: Any) -> None:
    """Strict JSON, in which a number that is not finite is null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(finite(data)))


def parse_value(text: str) -> Any:
    """A value from the command line: JSON, a Python literal, or else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return json.loads(json.dumps(parse(text)))
    return text


def parse_settings(settings: Sequence[str], flag: str = "--set") -> dict[str, Any]:
    """`key=value` arguments as a dict."""
    values = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals or not key.strip():
            raise ConfigError(f"{flag} takes key=value, and was given {setting!r}.")
        values[key.strip()] = parse_value(value.strip())
    return values


def add_env_kwargs_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--env-kwargs",
        action="append",
        default=[],
        metavar="KEY=VALUE|JSON",
        help="keywords for gym.make, such as is_slippery=false; repeatable",
    )


def parse_env_kwargs(given: Sequence[str]) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for text in given:
        value = parse_value(text)
        keywords |= value if isinstance(value, dict) else parse_settings([text], "--env-kwargs")
    return keywords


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
