"""Flags and helpers that several commands share."""

import argparse
import contextlib
import csv
import io
import json
import math
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hookrl.core.base.errors import ConfigError
from hookrl.core.base.text import Bare, read_float, read_python, typed
from hookrl.core.config.values import whole_number

OPTIONAL_DATA_FLAGS = ("demonstrations", "categories", "drop_empty")


def count(flag: str, minimum: int) -> Callable[[str], int]:
    """An argument type for whole numbers, however they are spelt: `1e5`, `100_000`."""

    def parse(text: str) -> int:
        try:
            return whole_number(text, flag, minimum)
        except ConfigError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return parse


def add_count(parser: Any, flag: str, minimum: int, help: str, default: int | None = None) -> None:
    parser.add_argument(flag, type=count(flag, minimum), metavar="N", help=help, default=default)


def add_hook_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--hook",
        action="append",
        default=[],
        metavar="NAME|file.py:Class",
        help="an installed extension, or hooks from a file, which may have arguments, as in "
        "'mine.py:Shrink(0.1)'; repeatable, and the last goes first",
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
    from hookrl.core.runners.pool import connect

    if address is not None:
        if not num_env_runners:
            raise ConfigError("--ray-address has no effect without --set num_env_runners=N.")
        connect(address)


def set_up_output() -> None:
    """Warnings as one line, and a stand-in for any character that the console lacks."""

    def show_warning(message: Any, *details: Any, **more: Any) -> None:
        print(f"warning: {message}", file=sys.stderr)

    warnings.showwarning = show_warning
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def print_json(data: Any) -> None:
    """Strict JSON, in which a number that is not finite is null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(finite(data)))


def parse_setting(text: str) -> Any:
    """A config value from the command line. Words stay bare, as the config knows their types."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text, parse_float=read_float)
    with contextlib.suppress(ValueError):
        value = read_python(text) if text else Bare(text)
        has_words = isinstance(value, list) and any(isinstance(each, Bare) for each in value)
        if not isinstance(value, Bare) and (text.startswith(("[", "(")) or not has_words):
            return value
    if text.startswith(("[", "{")) and text.endswith(("]", "}")) and set(text) & set("[:"):
        import yaml

        from hookrl.core.config.files import TextLoader

        with contextlib.suppress(yaml.YAMLError):  # Such as [4x4, 8x8].
            return yaml.load(text, TextLoader)
    return Bare(text)


def parse_value(text: str) -> Any:
    """A value for which no type is declared, such as an environment's keyword."""
    return typed(parse_setting(text))


def parse_settings(
    settings: Sequence[Any], flag: str = "--set", parse: Callable[[str], Any] = parse_value
) -> dict[str, Any]:
    """`key=value` arguments as a dict. For config keys, `parse` is `parse_setting`.

    A dict among them, which comes from Python, is taken as it is.
    """
    values: dict[str, Any] = {}
    for setting in settings:
        if isinstance(setting, Mapping):
            values |= setting
            continue
        key, equals, value = setting.partition("=")
        if not equals or not key.strip():
            raise ConfigError(f"{flag} takes key=value, and was given {setting!r}.")
        values[key.strip()] = parse(value.strip())
    return values


def add_repeatable(parser: argparse.ArgumentParser, flag: str, metavar: str, help: str) -> None:
    parser.add_argument(
        flag, action="append", default=[], metavar=metavar, help=f"{help}; repeatable"
    )


def add_table_flags(parser: argparse.ArgumentParser) -> None:
    help = "where a CSV or Parquet dataset has a column, as in obs=stock,price or actions=order"
    add_repeatable(parser, "--column", "NAME=HEADING,...", help)
    help = "the words under a heading, in the order of their numbers, as in mode=HOLD,CHARGE"
    add_repeatable(parser, "--categories", "HEADING=WORD,...", help)
    help = "leave out each row with an empty cell, and cut its episode there"
    parser.add_argument("--drop-empty", action="store_true", help=help)


def open_dataset(arguments: argparse.Namespace, flag: str = "dataset") -> Any:
    """That of a flag, with the flags of a table, if there is one."""
    from hookrl.core.datasets.files import read_dataset

    if arguments.dataset is None and getattr(arguments, "demonstrations", None) is None:
        for name in ("column", "categories", "drop_empty"):
            if getattr(arguments, name):
                raise ConfigError(f"--{name.replace('_', '-')} needs --dataset.")
    if getattr(arguments, flag) is None:
        return None
    columns, categories = (_lists(getattr(arguments, x), x) for x in ("column", "categories"))
    more = {"categories": categories, "drop_empty": arguments.drop_empty}
    return read_dataset(getattr(arguments, flag), columns or None, **more)


def _lists(settings: Sequence[Any], flag: str) -> dict[str, Any]:
    return {
        name: [each.strip() for each in next(csv.reader([x]))] if isinstance(x, str) else x
        for name, x in parse_settings(settings, f"--{flag}", parse=str).items()
    }


def data_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those flags that a stored sweep or study may lack, if they are given."""
    given = {name: getattr(arguments, name) for name in OPTIONAL_DATA_FLAGS}
    if isinstance(path := given["demonstrations"], str | os.PathLike):
        given["demonstrations"] = os.path.realpath(path) if os.path.exists(path) else str(path)
    elif path is not None:
        raise ConfigError(
            "For many runs, demonstrations must be a path. Save them as a file first."
        )
    return {name: value for name, value in given.items() if value}
