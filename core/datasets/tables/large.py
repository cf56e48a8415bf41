"""Parquet files that are too large to hold in memory, and so are read a part at a time."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import tree

from hookrl.core.base.errors import DataError, warn
from hookrl.core.base.memory import memory_limit
from hookrl.core.datasets.dataset import Dataset
from hookrl.core.datasets.tables.cells import Cells
from hookrl.core.datasets.tables.reading import open_parquet, read_cells, reading_file
from hookrl.core.datasets.tables.tidying import Reading, dropping, read_table, tidy_table

# Reading a table takes about this many times the bytes of its values.
_COPIES = 10
_LARGE_BYTES, _PART_BYTES = 512 * 2**20, 8 * 2**20
_SAMPLE_ROWS = 256


class _RowGroup(NamedTuple):
    """`first` is the number of its first row in the whole table."""

    fragment: Any
    first: int
    rows: int


@dataclasses.dataclass(frozen=True)
class LargeTable(Dataset):
    """Its parts are runs of about as many rows, in the order of the files.

    Attributes:
        size: about how many bytes its values take.
        fingerprint: that of its files' row groups, and of how it is read.
    """

    how: Reading = dataclasses.field(kw_only=True)
    schema: Any = None
    groups: list[_RowGroup] = dataclasses.field(default_factory=list)
    rows: int = 0
    size: int = 0
    fingerprint: str = ""
    _with_gaps: set[int] = dataclasses.field(default_factory=set)

    @classmethod
    def of(cls, path: Path, how: Reading) -> Self:
        """This reads only what the files say of themselves, and a few rows."""
        groups, rows, digest = [], 0, hashlib.sha256(json.dumps(how).encode())
        with reading_file(path):
            files = open_parquet(path)
            for file in files.get_fragments():
                for fragment in file.split_by_row_group():
                    (group,) = fragment.row_groups
                    groups += [_RowGroup(fragment, rows, group.num_rows)] * bool(group.num_rows)
                    rows += group.num_rows
                    digest.update(repr((group.num_rows, group.statistics)).encode())
            sample = next(_batches(groups[0], files.schema, _SAMPLE_ROWS)) if groups else None
        size = sample.nbytes * rows // len(sample) if sample else 0
        more = {"schema": files.schema, "groups": groups, "fingerprint": digest.hexdigest()}
        return cls({}, path=path, how=how, rows=rows, size=size, **more)

    @property
    def is_large(self) -> bool:
        return self.size > min(_LARGE_BYTES, max(_PART_BYTES, memory_limit() / _COPIES))

    @property
    def count(self) -> int:
        return max(1, min(self.rows // 2, self.size // _PART_BYTES))

    @property
    def part_rows(self) -> int:
        """The most that any part has."""
        return -(-self.rows // self.count)

    def record(self) -> dict[str, Any]:
        return super().record() | {"in_parts": self.how._asdict()}

    def part(self, number: int) -> Dataset:
        import pandas
        import pyarrow

        assert self.path is not None
        first, end = (each * self.rows // self.count for each in (number, number + 1))
        batches = []
        with reading_file(self.path):
            for group in (x for x in self.groups if first < x.first + x.rows and x.first < end):
                row = group.first
                for batch in _batches(group, self.schema, self.part_rows):
                    if row + len(batch) > first:
                        batches.append(batch[max(0, first - row) : end - row])
                    if (row := row + len(batch)) >= end:
                        break
            frame = pyarrow.Table.from_batches(batches, self.schema).to_pandas()
        if isinstance(frame.index, pandas.RangeIndex):
            frame.index = pandas.RangeIndex(first, end)
        table, dropped = tidy_table(Cells(frame, str(self.path)), self.how, self.path)
        if dropped and not self._with_gaps:
            self._with_gaps.add(number)
            warn(f"{dropping(dropped, end - first, f'a part of {self.path}')} So are any others.")
        return table

    def whole(self) -> Dataset:
        assert self.path is not None
        if self.size > memory_limit() / _COPIES:
            raise DataError(
                f"{self.path} has {self.size / 1e9:,.1f} GB of values, which is too much to hold "
                "in memory, as this use of it needs. Train on it as the dataset, which reads a "
                "part at a time, or give fewer files."
            )
        return read_table(read_cells(self.path, self.how.columns), self.how, self.path)

    def spaces(self) -> tuple[Any, Any]:
        """From the lowest and the highest values of all parts."""
        extremes = []
        for part in map(self.part, range(self.count)):
            names = ["obs", "actions", *filter(part.spelling, ["new_obs"])]
            columns = {name: part.column(name) for name in names}
            extremes.append(tree.map_structure(lambda x: np.stack([x.min(0), x.max(0)]), columns))
        return Dataset(tree.map_structure(lambda *x: np.concatenate(x), *extremes)).spaces()


def _batches(group: _RowGroup, schema: Any, rows: int) -> Iterator[Any]:
    """Without reading ahead, as one row group may be larger than memory too."""
    from pyarrow.dataset import ParquetFragmentScanOptions

    options = ParquetFragmentScanOptions(use_buffered_stream=True, pre_buffer=False)
    more = {"batch_readahead": 0, "fragment_scan_options": options, "use_threads": False}
    return iter(group.fragment.to_batches(schema, batch_size=rows, **more))
