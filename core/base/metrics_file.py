"""The text of `metrics.csv`, as hookrl writes it and as a spreadsheet may have saved it since."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hookrl.core.base.errors import CheckpointError
from hookrl.core.base.numbers import parse_number

METRICS_FILE = "metrics.csv"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def heading(name: str) -> str:
    """A stat's name is a user's text, which a spreadsheet must not take for a formula."""
    return f"'{name}" if name.lstrip("'").startswith(_FORMULA_STARTS) else name


def lines(rows: Iterable[Iterable[Any]]) -> bytes:
    def line(row: Iterable[Any]) -> str:
        text = io.StringIO()
        csv.writer(text).writerow(row)  # With this line end, either half of it gets quoted.
        return text.getvalue().removesuffix("\r\n") + "\n"

    return "".join(map(line, rows)).encode(errors="backslashreplace")


def read_metrics(folder: Path) -> list[dict[str, str]]:
    """The rows by rising timestep, less empty ones and a last one that a crash cut short."""
    path = folder / METRICS_FILE
    try:
        text = path.read_bytes().decode("utf-8-sig") if path.exists() else ""
        table = [row for row in csv.reader(io.StringIO(text, newline="")) if "".join(row).strip()]
    except (UnicodeDecodeError, csv.Error) as error:
        raise _unreadable(path, "it is not in UTF-8, but perhaps in UTF-16") from error
    if not table:
        return []
    headings, *cells = table
    # A spreadsheet may have dropped the quote that marks a heading as text.
    headings = [each if each.startswith("'") else heading(each) for each in headings]
    if cells and not text.endswith(("\n", "\r")) and len(cells[-1]) < len(headings):
        cells.pop()
    if "timestep" not in headings:
        raise _unreadable(path, _why_no_timestep(",".join(headings)))
    rows = [dict.fromkeys(headings, "") | dict(zip(headings, row, strict=False)) for row in cells]
    for row in rows:
        timestep = parse_number(row["timestep"])
        if timestep is None:
            raise _unreadable(path, f"a row has {row['timestep']!r} as its timestep")
        row["timestep"] = str(round(timestep))
    return sorted(rows, key=lambda row: int(row["timestep"]))


def _why_no_timestep(first_line: str) -> str:
    if "\0" in first_line:
        return "it is not in UTF-8, but perhaps in UTF-16"
    for separator, name in {";": "semicolons", "\t": "tabs"}.items():
        if separator in first_line:
            return f"its columns are separated by {name}"
    return f"its first line has no column timestep, and begins {first_line[:40]!r}"


def _unreadable(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(
        f"{path} cannot be read: {cause}. It must be CSV in UTF-8, with commas, and with the "
        "headings in its first line."
    )
