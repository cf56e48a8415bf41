"""Opens a table as a data frame, whose index has the row numbers that its user sees."""

import csv
import io
import itertools
import json
from pathlib import Path
from typing import Any

from hookrl.core.base.errors import DataError, import_extra
from hookrl.core.datasets.tables.headings import Wanted, likeness

_PARQUET = (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", ".txt", *_PARQUET)
_SEPARATORS = ",;\t|"
# A title or a note may stand above the header.
_MOST_TITLE_ROWS = 50


def read_frame(path: Path, wanted: Wanted) -> Any:
    pandas = import_extra("pandas", "tables", "A CSV or Parquet dataset")
    try:
        if path.suffix.lower() in _PARQUET:
            import_extra("pyarrow", "tables", "A Parquet dataset")
            return pandas.read_parquet(path)
        data = path.read_bytes()
        return _read_csv(pandas, data.decode(json.detect_encoding(data), "replace"), wanted, path)
    except OSError as error:
        raise DataError(f"Cannot read the dataset {path}: {error.strerror or error}.") from error
    except DataError:
        raise
    except (ValueError, csv.Error) as error:
        raise DataError(f"Cannot read the dataset {path}: {str(error).strip()}.") from error


def _read_csv(pandas: Any, text: str, wanted: Wanted, path: Path) -> Any:
    separator, place, headings = _header(text, wanted, path)
    # One more column, for a separator at the end of each row.
    frame = pandas.read_csv(
        io.StringIO(text, newline=None),
        sep=separator,
        names=range(len(headings) + 1),
        skiprows=place + 1,
        index_col=False,
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    frame = frame.fillna("").apply(lambda column: column.str.strip())
    frame.index += place + 2
    spare = frame.pop(len(headings)) != ""
    if spare.any():
        raise DataError(f"In {path}, row {spare.idxmax()} has more cells than there are headings.")
    is_empty, is_header = (frame == "").all(axis=1), (frame == headings).all(axis=1)
    return frame[~(is_empty | is_header)].set_axis(headings, axis=1)


def _header(text: str, wanted: Wanted, path: Path) -> tuple[str, int, list[str]]:
    """Its separator, how many rows are above it, and its headings."""
    best, found = (0, 0), None
    for separator in _SEPARATORS:
        rows = csv.reader(io.StringIO(text, None), delimiter=separator, skipinitialspace=True)
        for place, row in enumerate(itertools.islice(rows, _MOST_TITLE_ROWS)):
            cells = [cell.strip() for cell in row]
            # Failing all else, the row with the most words is named in the error that follows.
            score = likeness(cells, wanted), sum(cell[:1].isalpha() for cell in cells)
            if score > best:
                best, found = score, (separator, place, cells)
    if found is None:
        raise DataError(f"{path} has no row of headings.")
    return found
