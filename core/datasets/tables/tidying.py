"""Makes a table of the cells that a plant's historian has written: with words, and with gaps."""

import numbers
import unicodedata
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from hookrl.core.base.errors import DataError, did_you_mean, warn
from hookrl.core.datasets.dataset import ENDS, SPELLINGS
from hookrl.core.datasets.tables.cells import Cells
from hookrl.core.datasets.tables.headings import Wanted, find_columns, matches, parse_mapping
from hookrl.core.datasets.tables.table import Order, Table, order_of, table_of, unmapped_clocks

# How programs spell a value that is missing.
_NOTHING = frozenset(["", "nan", "nat", "na", "n/a", "#n/a", "<na>", "null", "none"])


class Reading(NamedTuple):
    """The arguments of `read_dataset`, in forms that JSON can hold."""

    columns: Wanted
    categories: dict[str, dict[str, int]]
    drop_empty: bool

    @classmethod
    def of(cls, columns: Any = None, categories: Any = None, drop_empty: bool = False) -> Self:
        if not isinstance(categories, Mapping | None):
            raise DataError('categories must be a dict such as {"mode": ["OFF", "ON"]}.')
        numbered = {str(x): _numbered(x, words) for x, words in (categories or {}).items()}
        return cls(parse_mapping({} if columns is None else columns), numbered, bool(drop_empty))


def _folded(cell: Any) -> str:
    return unicodedata.normalize("NFC", str(cell)).strip().casefold()


def _numbered(heading: str, words: Any) -> dict[str, int]:
    pairs = list(words.items()) if isinstance(words, Mapping) else []
    pairs += [(x, i) for i, x in enumerate(words)] if isinstance(words, list | tuple) else []
    if not pairs or not all(isinstance(number, numbers.Integral) for _, number in pairs):
        raise DataError(
            f"The categories of {heading!r} must be a list of words, or a dict of their whole "
            f"numbers, and are {words!r}."
        )
    if len({_folded(word) for word, _ in pairs}) < len(pairs):
        raise DataError(f"The categories of {heading!r} have a word twice, whatever its case.")
    return {str(word): int(number) for word, number in pairs}


def read_table(cells: Cells, how: Reading, path: Path | None) -> Table:
    table, dropped = tidy_table(cells, how, path)
    if dropped:
        warn(dropping(dropped, len(cells), cells.label))
    return table


def dropping(dropped: int, rows: int, label: str) -> str:
    return f"{dropped:,} of {rows:,} rows of {label} have an empty cell, and are left out."


def tidy_table(cells: Cells, how: Reading, path: Path | None) -> tuple[Table, int]:
    """Also gives the number of rows that are left out."""
    rows, wanted = len(cells), how.columns
    headings = find_columns(cells.headings, wanted, cells.label)
    if not rows:
        raise DataError(f"There are no rows in {cells.label}.")
    cells = _with_numbers(cells, how.categories, headings)
    if how.drop_empty:
        cells, order = _without_gaps(cells, headings, wanted)
    else:
        order = order_of(cells, headings, wanted)
    return table_of(cells, headings, wanted, order, path), rows - len(cells)


def _with_numbers(cells: Cells, categories: Mapping[str, Any], headings: Wanted) -> Cells:
    """Categories may be given for a heading, for a pattern of them, or for a column."""
    import pandas

    changed = {}
    for name, words in categories.items():
        known = {_folded(word): number for word, number in words.items()}
        if not (own := matches(name, cells.headings) or headings.get(name)):
            hint = did_you_mean(name, filter(None, cells.headings))
            raise DataError(f"{cells.label} has no heading {name!r}, for its categories.{hint}")
        for heading in own:
            places, distinct = (column := cells.column(heading)).factorize()
            for place, cell in enumerate(distinct):
                if _folded(cell) not in known.keys() | _NOTHING:
                    problem = f"{str(cell)!r} is none of its categories, {list(words)}."
                    raise cells.fault(heading, (places == place).argmax(), problem)
            values = np.array([*(known.get(_folded(x), np.nan) for x in distinct), np.nan])
            changed[heading] = pandas.Series(values[places], column.index)
    return cells.changed(changed) if changed else cells


def _are_empty(cells: Cells, headings: list[str], words: Collection[str] = _NOTHING) -> Any:
    """The rows that lack a value under any of these, or have one of those words."""
    found = np.zeros(len(cells), bool)
    for column in map(cells.column, headings):
        found |= column.isna().to_numpy()
        if column.dtype.kind not in "biufmM":
            found |= np.array([isinstance(x, str) and _folded(x) in words for x in column])
    return found


def _without_gaps(cells: Cells, headings: Wanted, wanted: Wanted) -> tuple[Cells, Order]:
    """A row that still has its id and its time is ordered with the rest, and cuts only there."""
    clock = headings["t"] if wanted.get("t") else []
    if "t" not in wanted:
        clock = next(unmapped_clocks(cells, headings, wanted), [])
    is_placed = ~_are_empty(cells, headings.get("eps_id", []), [""]) & ~_are_empty(cells, clock)
    read = [
        x for x in headings if x in wanted.keys() - {"eps_id"} or x.partition("/")[0] in SPELLINGS
    ]
    is_whole = is_placed & ~_are_empty(cells, [x for name in read for x in headings[name]])
    if not is_whole.any():
        raise DataError(f"Every row of {cells.label} has an empty cell in a column that is read.")
    flags = [heading for name in ENDS for heading in headings.get(name, ())]
    filled = {x: cells.column(x).astype(object).mask(_are_empty(cells, [x]), 0) for x in flags}
    order = order_of(cells.changed(filled, is_placed), headings, wanted)
    places = np.flatnonzero(is_placed)[order.places]
    # A row without an id or a time may belong between any two that lie round it in the file.
    links = order.links & (np.diff(np.cumsum(~is_placed)[places]) == 0)
    kept = np.flatnonzero(is_whole[places])
    links = links[kept[:-1]] & (np.diff(kept) == 1)
    places = (np.cumsum(is_whole) - 1)[places[kept]]
    return cells.changed({}, is_whole), Order(places, links, order.doubt)
