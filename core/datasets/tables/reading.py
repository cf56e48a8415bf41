"""Opens a CSV file, or a Parquet file or folder, as a table's cells."""

import bz2
import contextlib
import csv
import gzip
import io
import itertools
import lzma
import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hookrl.core.base import csv_text
from hookrl.core.base.errors import DataError, import_extra
from hookrl.core.base.text import NOT_TEXT, decoded
from hookrl.core.datasets.tables.cells import Cells
from hookrl.core.datasets.tables.headings import Wanted, find_columns, likeness, natural_order

_CSV, _PARQUET = (".csv", ".tsv", ".txt"), (".parquet", ".pq")
_DAMAGE = ValueError, EOFError, csv.Error, zlib.error, lzma.LZMAError, zipfile.BadZipFile
# The decimal mark is looked for in this much of a file, before pandas reads it all.
_SAMPLE_CHARACTERS = 2**15
# With this as the decimal mark, each column that has a point or a comma stays text.
_NO_MARK = "\x01"


def _unzip(data: bytes) -> bytes:
    archive = zipfile.ZipFile(io.BytesIO(data))
    names = [x for x in archive.namelist() if not (x.endswith("/") or x.startswith("__MACOSX/"))]
    if len(names) != 1:
        raise ValueError(f"it holds {len(names)} files, and must hold one")
    return archive.read(names[0])


_UNPACK: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".gzip": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
    ".zip": _unzip,
}


def _kind(path: Path) -> str:
    """Its ending, before any that tells its compression."""
    return (Path(path.stem) if path.suffix.lower() in _UNPACK else path).suffix.lower()


def is_table(path: Path) -> bool:
    return bool(_parquet_files(path)) if path.is_dir() else _kind(path) in (*_CSV, *_PARQUET)


def _parquet_files(folder: Path) -> list[Path]:
    """In the order of their numbers, where pyarrow would put `part-10` before `part-2`."""
    found = [x for x in folder.rglob("*.*") if _kind(x) in _PARQUET and x.is_file()]
    shown = [x for x in found if not any(p[0] in "._" for p in x.relative_to(folder).parts)]
    return sorted(shown, key=natural_order)


def is_parquet(path: Path) -> bool:
    return path.is_dir() or _kind(path) in _PARQUET


@contextlib.contextmanager
def reading_file(path: Path) -> Iterator[None]:
    # Arrow's own allocator would reserve a gigabyte, which counts against a process's limit.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    import_extra("pandas", "tables", "A table")
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot read the dataset {path}: {error.strerror or error}.") from error
    except DataError:
        raise
    except _DAMAGE as error:
        raise DataError(f"Cannot read the dataset {path}: {str(error).strip()}.") from error


def read_cells(path: Path, wanted: Wanted) -> Cells:
    with reading_file(path):
        if is_parquet(path):
            return Cells(open_parquet(path).to_table().to_pandas(), str(path))
        text = decoded(_UNPACK.get(path.suffix.lower(), bytes)(path.read_bytes()))
        if text is None:
            raise ValueError(f"{NOT_TEXT}. Save it as CSV in UTF-8")
        return _read_csv(text, wanted, str(path))


def open_parquet(path: Path) -> Any:
    """A dataset of pyarrow's, of which nothing but the first file's schema has been read."""
    import_extra("pyarrow", "tables", "A Parquet dataset")
    import pyarrow.dataset

    path.stat()  # pyarrow would not say what is wrong.
    files = [str(file) for file in (_parquet_files(path) if path.is_dir() else [path])]
    base = str(path if path.is_dir() else path.parent)
    return pyarrow.dataset.dataset(files, partitioning="hive", partition_base_dir=base)


def _read_csv(text: str, wanted: Wanted, label: str) -> Cells:
    text = text.replace("\ufeff", "")  # Files that were joined each begin with one.
    header = csv_text.find_header(text, lambda cells: likeness(cells, wanted))
    if header is None:
        raise DataError(f"{label} has no row of headings.")
    headings, separator, end = header.headings, header.separator, len(header.text)
    # They each have a header too, which is left as an empty row.
    again = header.text[-1] + header.text.splitlines()[-1]
    if text.find(again, end) > 0:
        text = header.text + text[end:].replace(again, again[0])
    sample = list(csv_text.rows_of(text[end : end + _SAMPLE_CHARACTERS], separator))
    # There are spare columns, for separators at the ends of rows.
    width = max(map(len, [headings, *sample])) + 1
    if len(text) > end + _SAMPLE_CHARACTERS:
        sample.pop()  # It is cut short.
    has_points = csv_text.has_decimal_points(text, separator)
    marks = {"."} if has_points else csv_text.marks_in(itertools.chain(*sample))
    options = {"names": range(width), "decimal": min(marks) if len(marks) == 1 else _NO_MARK}
    frame = _parse(text, header, options)
    ids = [headings.index(x) for x in find_columns(headings, wanted, label).get("eps_id", [])]
    if inexact := [place for place in ids if _may_merge_ids(frame[place])]:
        frame = _parse(text, header, {**options, "dtype": dict.fromkeys(inexact, str)})
    frame.index += header.rows + 1
    frame = _without_spare_columns(_steps_in(frame), len(headings), label)
    return Cells(frame.set_axis(headings, axis=1), label, separator, marks)


def _parse(text: str, header: csv_text.Header, options: dict[str, Any]) -> Any:
    """pandas reads the columns of plain numbers, and leaves the others as text."""
    import pandas

    # `skiprows` and `skipinitialspace` each make it take half as long again.
    body = io.BytesIO(text.encode())
    body.seek(len(header.text.encode()))
    try:
        with warnings.catch_warnings(action="ignore", category=pandas.errors.DtypeWarning):
            return pandas.read_csv(
                body,
                sep=header.separator,
                index_col=False,
                keep_default_na=False,
                na_values=[""],
                skip_blank_lines=False,
                skipinitialspace=text.find(" ", len(header.text)) > 0,
                **options,
            )
    except pandas.errors.ParserError as error:
        message = re.sub(r"(?<=line )\d+", lambda x: str(int(x[0]) + header.rows), str(error))
        raise ValueError(message) from error


def _may_merge_ids(column: Any) -> bool:
    """As numbers, 1.1 and 1.10 are the same, and so are some very long ones."""
    if column.dtype.kind == "f":
        return bool((column % 1 > 0).any() or column.abs().max() >= 2**53)
    return column.dtype == object


def _is_filled(column: Any) -> Any:
    is_filled = column.notna().to_numpy(copy=True)
    is_filled[is_filled] = column[is_filled].astype(str).str.strip() != ""
    return is_filled


def _steps_in(frame: Any) -> Any:
    """Without its empty rows, and without a last one of totals."""
    is_step = frame.iloc[:, 1].notna().to_numpy(copy=True)
    is_step[~is_step] = np.any([_is_filled(x) for _, x in frame[~is_step].items()], axis=0)
    if is_step.any():
        last = np.flatnonzero(is_step)[-1]
        is_step[last] = not csv_text.is_footer(frame.iloc[last, 0])
    return frame if is_step.all() else frame[is_step]


def _without_spare_columns(frame: Any, width: int, label: str) -> Any:
    spare = np.array([_is_filled(column) for _, column in frame.iloc[:, width:].items()])
    if not spare.any():
        return frame.iloc[:, :width]
    # R's `write.table` begins each row with its number, and gives those no heading.
    numbers = frame.iloc[:, 0].astype(str).tolist()
    counts = ([str(first + i) for i in range(len(frame))] for first in (0, 1))
    if spare[0].all() and not spare[1:].any() and numbers in counts:
        return frame.iloc[:, 1 : width + 1]
    row = frame.index[spare.any(0).argmax()]
    raise DataError(f"In {label}, row {row} has more cells than there are headings.")
