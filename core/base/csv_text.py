"""CSV text as people save it: where its header is, and how it spells its numbers."""

import csv
import io
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

_SEPARATORS = ",;\t|"
# A title or a note may stand above the header.
_MOST_TITLE_LINES, _HEAD_CHARACTERS = 50, 2**20
# As `np.savetxt` and other tools put it before a header.
_COMMENT_MARK = re.compile(r"^(#+|%|//) *")
_FOOTER = re.compile(r"(grand )?totals?:?|sum|summe|mean|average|```", re.IGNORECASE)
_CURRENCY = re.compile(r"[$€£¥₹₩₽₺₪]")
_LOSS = re.compile(r"\( ?([\d.,' ]+?) ?\)|([\d.,' ]+)-")
_TRUTH = {"true": "1", "t": "1", "yes": "1", "y": "1", "false": "0", "f": "0", "no": "0", "n": "0"}
# By decimal mark. pandas' `thousands` would do less well, as it takes 1,5 for 15.
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{group}]\d{{2,3}})*[{group}]\d{{3}})"
        rf"([{mark}]\d*)?(e[-+]?\d+)?"
    )
    for mark, group in {".": ", '", ",": ". '"}.items()
}
_AS_FLOAT = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}


class Header(NamedTuple):
    """`rows` counts the file's rows up to the header's end, and `text` is all up to there."""

    separator: str
    headings: list[str]
    rows: int
    text: str


def rows_of(text: str, separator: str) -> Any:
    return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)


def find_header(text: str, likeness: Callable[[list[str]], int]) -> Header | None:
    """The row and the separator that give the most known headings, and then the most words.

    `csv.Sniffer` knows no headings, so a title or decimal commas mislead it.
    """
    stream = io.StringIO(text[:_HEAD_CHARACTERS], newline="")
    lines = list(itertools.islice(stream, _MOST_TITLE_LINES))
    head = "".join(_COMMENT_MARK.sub("", line) for line in lines)
    best, found = (0, 0), None
    for separator in f"{_SEPARATORS} ":
        reader = rows_of(head, separator)
        rows = [(row, reader.line_num) for row in reader]
        for place, (row, end) in enumerate(rows):
            # Spaces also stand between the words of a title or of a heading.
            if separator == " " and not _are_spaced([x for x, _ in rows[place : place + 2]]):
                continue
            cells = [cell.strip() for cell in row]
            score = likeness(cells), sum(cell[:1].isalpha() for cell in cells)
            if score > best:
                best, found = score, Header(separator, cells, place + 1, "".join(lines[:end]))
    return found


def _are_spaced(rows: list[list[str]]) -> bool:
    same_width = len({len(list(filter(None, row))) for row in rows}) == 1
    return same_width and not set(_SEPARATORS) & set("".join(rows[0]))


def is_footer(first_cell: object) -> bool:
    """Whether a table's last row only sums it up, or closes a block of Markdown."""
    return bool(_FOOTER.fullmatch(str(first_cell).strip()))


def has_decimal_points(text: str, separator: str) -> bool:
    """Whether that is certain without a look at the numbers, as no cell can hold a comma."""
    return separator == "," and '"' not in text


def marks_in(cells: Iterable[str]) -> set[str]:
    """The decimal marks that these cells show beyond doubt, as `0,5` does and `1,250` does not."""
    texts = [_tidied(cell) for cell in cells if "." in cell or "," in cell]
    return {mark for mark in _NUMBER if any(mark in x and _marks_for(x) == mark for x in texts)}


class AmbiguousNumberError(ValueError):
    """Nothing shows what the point or the comma in `cell` means."""

    def __init__(self, cell: str) -> None:
        mark = "comma" if "," in cell else "point"
        super().__init__(
            f"{cell!r} is ambiguous: it has a decimal {mark}, or a {mark} between thousands. Save "
            "the table without thousands separators, and with other than three decimals"
        )
        self.cell = cell


def read_numbers(
    cells: Sequence[str], marks: Callable[[], Collection[str]], separator: str
) -> list[float]:
    """One column's numbers, with NaN for other text.

    `marks` gives those of the whole table, for a column that does not show its own.
    """
    # A column in several currencies keeps all but the first, which are then no numbers.
    currency = _CURRENCY.search("".join(cells))
    texts = [_tidied(cell, currency and currency[0]) for cell in cells]
    texts = [_TRUTH.get(text, text) for text in texts]
    fits = [_marks_for(text) for text in texts]
    either = [i for i, text in enumerate(texts) if len(fits[i]) > 1 and {".", ","} & set(text)]
    mark = max(_NUMBER, key=fits.count)
    if either and not fits.count(mark):
        if len(shown := list(marks())) == 1:
            mark = shown[0]
        # Where commas separate the cells, a point is a decimal one.
        elif unclear := [i for i in either if separator != "," or "," in texts[i]]:
            raise AmbiguousNumberError(cells[unclear[0]])
    return [
        float(text.translate(_AS_FLOAT[mark])) if mark in fit else math.nan
        for text, fit in zip(texts, fits, strict=True)
    ]


def _marks_for(text: str) -> str:
    """The decimal marks with which this is a number."""
    return "".join(mark for mark, number in _NUMBER.items() if number.fullmatch(text))


def _tidied(cell: str, currency: str | None = None) -> str:
    text = cell.replace(currency, "") if currency else _CURRENCY.sub("", cell)
    text = unicodedata.normalize("NFKC", text).strip().lower().replace("−", "-").replace("’", "'")
    # As accounts are kept, a loss stands in brackets, or has its sign at the end.
    if loss := _LOSS.fullmatch(text):
        return f"-{(loss[1] or loss[2]).strip()}"
    return text.replace("- ", "-", 1)
