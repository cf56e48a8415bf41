"""Turns a table's cells into numbers, and names the row and the column of one that is none."""

import copy
import functools
import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from hookrl.core.base import csv_text
from hookrl.core.base.errors import DataError, shell_word
from hookrl.core.datasets.dataset import Nested

_LARGEST = float(np.finfo(np.float32).max)
_HOW_TO_DROP = "To leave out such rows, give read_dataset drop_empty=True, or pass --drop-empty."
_MOST_WORDS = 12
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d.*")
_DAY_AND_MONTH = r"^(\d\d?)([-./])(\d\d?)\2\d\d"
_DATE = re.compile(rf"{_DAY_AND_MONTH}|\d{{4}}[-./]\d\d?[-./]\d|\d{{8}}T|.*[a-zA-Z]{{3}}.*\d\d")


class Cells:
    """A data frame's cells, with the levels of its index as columns too.

    Attributes:
        label: names the table in errors.
        groups: the outer levels of an index that has several.
    """

    def __init__(
        self, frame: Any, label: str, separator: str = ",", marks: Collection[str] = ()
    ) -> None:
        """For a CSV file, `marks` has any decimal marks that it has shown already."""
        self.label, self._index, self._separator, self._marks = label, frame.index, separator, marks
        self._columns: dict[str, list[Any]] = {}
        for heading, column in frame.items():
            self._columns.setdefault(str(heading).strip(), []).append(column)
        self.groups: list[str] = []
        for level, name in enumerate(frame.index.names):
            is_outer = level < frame.index.nlevels - 1
            heading = f"level_{level}" if name is None else str(name).strip()
            if (name is not None or is_outer) and heading not in self._columns:
                self._columns[heading] = [frame.index.get_level_values(level).to_series()]
                self.groups += [heading] * is_outer
        self.headings = list(self._columns)

    def __len__(self) -> int:
        return len(self._index)

    def row(self, place: int) -> str:
        """As its user knows it."""
        return str(self._index[[place]].tolist()[0])

    def fault(self, heading: str, place: int, problem: str) -> DataError:
        return DataError(f"In {self.label}, row {self.row(place)}, column {heading!r}: {problem}")

    def column(self, heading: str) -> Any:
        first, *others = self._columns[heading]
        if others:
            raise DataError(f"{self.label} has the heading {heading!r} twice.")
        return first

    def changed(self, columns: Mapping[str, Any], kept: Any = slice(None)) -> "Cells":
        """A copy with other cells under some headings, and with only the rows that are `kept`."""
        other, every = copy.copy(self), self._columns | {x: [columns[x]] for x in columns}
        other._columns = {x: [each.iloc[kept] for each in own] for x, own in every.items()}  # noqa: SLF001
        other._index = self._index[kept]  # noqa: SLF001
        return other

    def ids(self, heading: str) -> tuple[Any, list[str]]:
        """Each row's place among the column's different texts, and those."""
        places, values = self._distinct(heading, self.column(heading))
        texts = [unicodedata.normalize("NFC", str(value).strip()) for value in values]
        return places, [x[:-2] if x.endswith(".0") and x[:-2].isdigit() else x for x in texts]

    def numbers(self, heading: str) -> Any:
        """`[rows]`. A cell may also hold an array, which adds its axes, or a struct of parts."""
        return self._numbers(heading, self.column(heading))

    def are_dates(self, heading: str) -> bool:
        return bool(_DATE.match(self._first(heading)))

    def are_times_of_day(self, heading: str) -> bool:
        return bool(_TIME_OF_DAY.fullmatch(self._first(heading)))

    def _first(self, heading: str) -> str:
        return str(self._columns[heading][0].iloc[0]).strip()

    def times(self, heading: str) -> Any:
        """Numbers as they are. Dates count days from 1970, and times of day from midnight."""
        import pandas

        column, day = self.column(heading), pandas.Timedelta(days=1)
        if not (
            column.dtype.kind == "m" or self.are_dates(heading) or self.are_times_of_day(heading)
        ):
            values = self.numbers(heading)
            if isinstance(values, Nested) or values.ndim > 1:
                raise self.fault(heading, 0, "the cell must hold one number or one time.")
            return values
        self._refuse_gap(heading, column.isna().to_numpy())
        if column.dtype.kind == "m":
            return (column / day).to_numpy(float)
        times = column if column.dtype.kind == "M" else self._dates(heading, column)
        times = pandas.to_datetime(times, utc=True)
        epoch = pandas.Timestamp("1970-01-01", tz="UTC")
        start = times.dt.normalize() if self.are_times_of_day(heading) else epoch
        return ((times - start) / day).to_numpy(float)

    def _dates(self, heading: str, column: Any) -> Any:
        import pandas

        texts, day_first = column.astype(str).str.strip(), False
        if re.match(_DAY_AND_MONTH, texts.iloc[0]):
            parts = texts.str.extract(_DAY_AND_MONTH)
            first, second = parts[0].astype(float), parts[2].astype(float)
            day_first = bool(parts[1].iloc[0] == "." or first.max() > 12)
            if not (day_first or second.max() > 12 or len(parts.drop_duplicates()) == 1):
                problem = "is ambiguous: its day or its month may be first. Write 2025-01-31."
                raise self.fault(heading, 0, f"{texts.iloc[0]!r} {problem}")
        times = pandas.to_datetime(
            texts, format="mixed", dayfirst=day_first, utc=True, errors="coerce"
        )
        if (wrong := times.isna().to_numpy()).any():
            problem = f"{texts.iloc[wrong.argmax()]!r} is not a date or a time."
            raise self.fault(heading, wrong.argmax(), problem)
        return times

    def _refuse_gap(self, heading: str, gaps: Any) -> None:
        if gaps.any():
            raise self.fault(heading, gaps.argmax(), f"the cell is empty. {_HOW_TO_DROP}")

    def _distinct(self, heading: str, column: Any) -> tuple[Any, list[Any]]:
        """Each row's place among a column's different values, and those."""
        try:
            places, distinct = column.factorize()
        except TypeError:  # Lists and dicts cannot be compared by a hash.
            places, distinct = column.astype(str).factorize()
        values = distinct.tolist()
        is_blank = [isinstance(value, str) and not value.strip() for value in values]
        self._refuse_gap(heading, np.array([*is_blank, True])[places])
        return places, values

    def _numbers(self, heading: str, column: Any) -> Any:
        self._refuse_gap(heading, column.isna().to_numpy())
        first = column.iloc[0]
        if isinstance(first, Mapping):
            return Nested({str(key): self._part(heading, column, key) for key in first})
        if column.dtype.kind in "bi":
            return column.to_numpy(np.int64)
        if column.dtype.kind in "uf":
            values = column.to_numpy(float)
        elif isinstance(first, np.ndarray | list | tuple) or str(first).startswith("["):
            values = self._stacked(heading, column)
        else:
            values = self._parsed(heading, column)
        if not -_LARGEST <= values.min(initial=0) <= values.max(initial=0) <= _LARGEST:
            place = (np.abs(values) <= _LARGEST).reshape(len(values), -1).all(1).argmin()
            is_finite = np.isfinite(values[place]).all()
            problem = "is too large for float32." if is_finite else "is not a finite number."
            if values.ndim == 1 and np.isnan(values).all():
                problem += _how_to_name(heading, column)
            raise self.fault(heading, place, f"{str(column.iloc[place])!r} {problem}")
        return values

    def _part(self, heading: str, structs: Any, key: Any) -> Any:
        parts = structs.map(lambda cell: cell.get(key) if isinstance(cell, Mapping) else None)
        return self._numbers(f"{heading}/{key}", parts)

    def _stacked(self, heading: str, column: Any) -> Any:
        rows: list[Any] = []
        for place, cell in enumerate(column):
            try:
                array = _array(cell)
                rows.append(array.reshape(rows[0].shape) if rows else array)
            except (TypeError, ValueError):
                expected = f"{rows[0].size} numbers" if rows else "an array of numbers"
                raise self.fault(heading, place, f"{cell!r} is not {expected}.") from None
        return np.stack(rows)

    def _parsed(self, heading: str, column: Any) -> Any:
        """NaN stands for text that is no number. Numbers may stand among the text."""
        places, values = self._distinct(heading, column)
        texts = [value for value in values if isinstance(value, str)]
        try:
            read = iter(csv_text.read_numbers(texts, lambda: self._all_marks, self._separator))
        except csv_text.AmbiguousNumberError as error:
            place = (places == values.index(error.cell)).argmax()
            raise self.fault(heading, place, f"{error}.") from None
        return np.array([next(read) if isinstance(x, str) else _float(x) for x in values])[places]

    @functools.cached_property
    def _all_marks(self) -> Collection[str]:
        columns = [x for own in self._columns.values() for x in own if x.dtype.kind == "O"]
        return self._marks or csv_text.marks_in(
            {cell for column in columns for cell in column if isinstance(cell, str)}
        )


def _how_to_name(heading: str, column: Any) -> str:
    """For a column without any number. Only its user knows which word is which."""
    words = sorted({str(cell).strip() for cell in column.unique()})
    if len(words) > _MOST_WORDS:
        return ""
    flag = shell_word(f"{heading}={','.join(words)}")
    return (
        f" If it holds categories, list them in the order of their numbers: give read_dataset the "
        f"categories { ({heading: words}) }, or pass --categories {flag}"
    )


def _float(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return np.nan


def _array(cell: Any) -> Any:
    if isinstance(cell, str):  # As pandas writes a list or an array to a CSV file.
        return np.array(re.findall(r"[^\s,\[\]]+", cell), float)
    if isinstance(cell, np.ndarray) and cell.dtype == object:  # As pyarrow gives nested lists.
        return np.array([_array(part) for part in cell])
    return np.asarray(cell, float)
