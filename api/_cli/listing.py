"""Show the installed algorithms and extensions."""

import argparse
from typing import Any

from hookrl._cli.common import add_json_flag, print_json
from hookrl.core.base.errors import PluginError
from hookrl.core.base.startup import import_tensorflow
from hookrl.registry.discovery import Entry, find, installed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--check", action="store_true", help="import each plugin, and show its status"
    )
    add_json_flag(parser)


def _status(entry: Entry, entries: list[Entry]) -> str:
    try:
        entry.load()
    except PluginError as error:
        return " ".join(str(error).split())
    try:
        find(entry.kind, entry.name, entries)
    except PluginError:
        return f"ok, but its name is shared: write {entry.full_name}"
    return "ok"


def run(arguments: argparse.Namespace) -> None:
    if arguments.check:
        import_tensorflow()
    rows: list[dict[str, Any]] = []
    for entries in (installed("algorithm"), installed("extension")):
        for entry in entries:
            fields = ("kind", "name", "distribution", "version")
            rows.append({field: getattr(entry, field) for field in fields})
            if arguments.check:
                rows[-1]["status"] = _status(entry, entries)
    if arguments.json:
        print_json(rows)
    elif rows:
        table = [list(rows[0]), *(list(row.values()) for row in rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for line in table:
            print("  ".join(map(str.ljust, line, widths)).rstrip())
