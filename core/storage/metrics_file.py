"""The text of `metrics.csv`, as hookrl writes it and as a spreadsheet may have saved it since."""

import csv
import functools
import io
import itertools
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from hookrl.core.base import csv_text
from hookrl.core.base.errors import CheckpointError
from hookrl.core.base.text import NOT_TEXT, decoded, parse_number

METRICS_FILE = "metrics.csv"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def heading(name: str) -> str:
    """A stat's name is a user's text, which a spreadsheet must not take for a formula."""
    name = name.lstrip(" ").rstrip()  # Spaces around a heading do not count when it is read.
    return f"'{name}" if name.lstrip("'").startswith(_FORMULA_STARTS) else name


def lines(rows: Iterable[Iterable[Any]]) -> bytes:
    def line(row: Iterable[Any]) -> str:
        text = io.StringIO()
        csv.writer(text).writerow(row)  # With this line end, either half of it gets quoted.
        return text.getvalue().removesuffix("\r\n") + "\n"

    return "".join(map(line, rows)).encode(errors="backslashreplace")


def read_metrics(folder: Path) -> list[dict[str, str]]:
    """The rows by rising timestep, with their numbers spelt as hookrl writes them."""
    path = folder / METRICS_FILE
    text = decoded(path.read_bytes()) if path.exists() else ""
    try:
        if text is None:
            raise ValueError(NOT_TEXT)
        return _rows(text) if text.strip() else []
    except (ValueError, csv.Error) as error:
        raise CheckpointError(f"{path} cannot be read: {error}.") from error


def _rows(text: str) -> list[dict[str, str]]:
    header = csv_text.find_header(text, lambda cells: "timestep" in map(str.lower, cells))
    headings = header.headings if header else []
    if "timestep" not in headings:
        headings = [each.lower().replace(" ", "_") for each in headings]  # They were retyped.
    if header is None or "timestep" not in headings:
        raise ValueError("it has no heading timestep")
    below = itertools.islice(csv_text.rows_of(text, header.separator), header.rows, None)
    table = {n: row for n, row in enumerate(below, header.rows + 1) if "".join(row).strip()}
    if last := max(table, default=0):
        is_cut_by_a_crash = not text.endswith(("\n", "\r")) and len(table[last]) < len(headings)
        if is_cut_by_a_crash or csv_text.is_footer(table[last][0]):
            del table[last]
    if long := [n for n, row in table.items() if "".join(row[len(headings) :]).strip()]:
        raise ValueError(f"row {long[0]} has more cells than there are headings")
    marks = functools.cache(lambda: csv_text.marks_in(itertools.chain(*table.values())))
    columns, has_points = {}, csv_text.has_decimal_points(text, header.separator)
    for place, name in enumerate(headings):
        cells = [row[place].strip() if place < len(row) else "" for row in table.values()]
        if name or any(cells):
            # A spreadsheet may have dropped the quote that marks a heading as text.
            name = name if name.startswith("'") else heading(name)
            is_plain = has_points and all(parse_number(x) is not None for x in cells if x)
            columns[name] = cells if is_plain else _plain(cells, marks, header.separator)
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    for number, row in zip(table, rows, strict=True):
        timestep = parse_number(row["timestep"])
        if timestep is None:
            raise ValueError(f"row {number} has {row['timestep']!r} as its timestep")
        row["timestep"] = str(round(timestep))
    return sorted(rows, key=lambda row: int(row["timestep"]))


def _plain(cells: list[str], marks: Callable[[], set[str]], separator: str) -> list[str]:
    """Words, such as a user's notes, stay as they are."""
    numbers = csv_text.read_numbers(cells, marks, separator)
    return [
        cell if math.isnan(x) or cell.isalnum() or parse_number(cell) == x else repr(x)
        for cell, x in zip(cells, numbers, strict=True)
    ]
