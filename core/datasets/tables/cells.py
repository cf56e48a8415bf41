"""Turns a table's cells into numbers, and names the row and the column of one that is none."""

from typing import Any

import numpy as np

from hookrl.core.base.errors import DataError

_TRUTH = {"true": "1", "yes": "1", "y": "1", "false": "0", "no": "0", "n": "0"}
# For each decimal mark: a number with it that could be no whole number in groups of thousands.
_SHOWS_MARK = {
    ".": r"[-+]?(?![1-9]\d{0,2}\.\d{3}$)[\d,]*\.\d+([eE][-+]?\d+)?",
    ",": r"[-+]?(?![1-9]\d{0,2},\d{3}$)[\d.]*,\d+([eE][-+]?\d+)?",
}


class Cells:
    """`label` names the table in errors."""

    def __init__(self, frame: Any, label: str) -> None:
        self.frame, self.label = frame, label
        self._marks: set[str] | None = None

    def fault(self, heading: str, place: int, problem: str) -> DataError:
        row = self.frame.index[place]
        return DataError(f"In {self.label}, row {row}, column {heading!r}: {problem}")

    def filled(self, heading: str) -> Any:
        """A column that has no gap."""
        column = self.frame[heading]
        if column.ndim > 1:
            raise DataError(f"{self.label} has the heading {heading!r} twice.")
        gaps = column.isna().to_numpy()
        if column.dtype.kind not in "biuf" and not _holds_arrays(column):
            gaps = gaps | (column.astype(str).str.strip() == "").to_numpy()
        if gaps.any():
            raise self.fault(heading, gaps.argmax(), "the cell is empty.")
        return column

    def numbers(self, heading: str) -> Any:
        """`[rows]`; or `[rows, size]` if each cell holds an array, as a data frame's can."""
        column = self.filled(heading)
        if _holds_arrays(column):
            values = self._stacked(heading, column)
        elif column.dtype.kind in "biuf":
            values = column.to_numpy(float)
        else:
            values = self._parsed(heading, column.astype(str))
        wrong = ~np.isfinite(values).reshape(len(values), -1).all(1)
        if wrong.any():
            cell = column.iloc[wrong.argmax()]
            raise self.fault(heading, wrong.argmax(), f"{str(cell)!r} is not a finite number.")
        return values

    def _stacked(self, heading: str, column: Any) -> Any:
        rows, size = [], np.size(column.iloc[0])
        for place, cell in enumerate(column):
            try:
                rows.append(np.asarray(cell, float).reshape(size))
            except (TypeError, ValueError):
                raise self.fault(heading, place, f"{cell!r} is not {size} numbers.") from None
        return np.stack(rows)

    def _parsed(self, heading: str, column: Any) -> Any:
        """NaN stands for text that is no number."""
        import pandas

        text = _tidied(column).replace(_TRUTH)
        mark = self._decimal_mark(heading, text)
        other = "," if mark == "." else "."
        grouped = text.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{other} ']\d{{3}})+([{mark}]\d*)?")
        text = text.where(~grouped, text.str.replace(rf"[{other} ']", "", regex=True))
        text = text.where(~text.str.contains(other, regex=False), "")
        text = text.str.replace(mark, ".", regex=False)
        # pandas finds the numbers, and NumPy gives each its nearest float.
        is_number = pandas.to_numeric(text, errors="coerce").notna()
        return text.where(is_number, "nan").to_numpy(object).astype(float)

    def _decimal_mark(self, heading: str, text: Any) -> str:
        """As the column shows it, or else the rest of the table. `1,234` alone does not."""
        commas = text.str.fullmatch(r"[-+]?[\d.]*,[\d,.]*([eE][-+]?\d+)?").to_numpy()
        if not (commas.any() or text.str.contains(".", regex=False).any()):
            return "."
        marks = _marks_in(text)
        if len(marks) > 1:  # The rarer kind is then named as no number.
            return max(marks, key=lambda mark: text.str.fullmatch(_SHOWS_MARK[mark]).sum())
        marks = marks or self._marks_in_table()
        if len(marks) != 1 and commas.any():
            problem = "has a decimal comma, or a comma between thousands. Save it with a point."
            raise self.fault(heading, commas.argmax(), f"{text.iloc[commas.argmax()]!r} {problem}")
        return marks.pop() if len(marks) == 1 else "."

    def _marks_in_table(self) -> set[str]:
        if self._marks is None:
            columns = [x for _, x in self.frame.items() if x.dtype.kind not in "biuf"]
            self._marks = set().union(*(_marks_in(_tidied(x.astype(str))) for x in columns))
        return set(self._marks)


def _holds_arrays(column: Any) -> bool:
    return isinstance(column.iloc[0], np.ndarray | list | tuple)


def _tidied(column: Any) -> Any:
    text = column.astype(object).str.normalize("NFKC").str.strip().str.lower()
    text = text.str.replace("−", "-", regex=False)
    # As accounts are kept, a loss stands in brackets, or has its sign at the end.
    text = text.str.replace(r"^\((\d[\d.,' ]*)\)$|^(\d[\d.,' ]*)-$", r"-\1\2", regex=True)
    return _without_currency(text)


def _without_currency(text: Any) -> Any:
    """A column in several currencies keeps all but the first, which are then no numbers."""
    signs = text.str.extract("([$€£¥])", expand=False).dropna()
    if not len(signs):
        return text
    return text.str.replace(signs.iloc[0], "", regex=False).str.strip()


def _marks_in(text: Any) -> set[str]:
    return {mark for mark, pattern in _SHOWS_MARK.items() if text.str.fullmatch(pattern).any()}
