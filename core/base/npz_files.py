"""Writes and reads NumPy's `.npz` files, a few rows at a time where an array is large."""

import dataclasses
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

_CHUNK_BYTES = 2**24
# A header names each field of a table, and an observation may have thousands of parts.
_LONGEST_HEADER = 2**24


@dataclasses.dataclass(frozen=True)
class Rows:
    """An array that is never in memory as a whole. `chunks(n)` gives its rows, `n` at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: Callable[[int], Iterator[Any]]

    @property
    def chunk_rows(self) -> int:
        """How many rows make a chunk of a modest size."""
        return max(1, _CHUNK_BYTES // max(1, math.prod(self.shape[1:]) * self.dtype.itemsize))


def write_arrays(file: IO[bytes], arrays: Mapping[str, Any], compress: bool = False) -> None:
    """Like `np.savez`, for any names, and for `Rows` too."""
    compression = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                if isinstance(array, Rows):
                    _write_rows(member, array)
                else:
                    np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def _write_rows(member: IO[bytes], rows: Rows) -> None:
    dtype = np.lib.format.dtype_to_descr(rows.dtype)
    header = {"descr": dtype, "fortran_order": False, "shape": rows.shape}
    np.lib.format.write_array_header_2_0(member, header)
    for chunk in rows.chunks(rows.chunk_rows):
        member.write(chunk.tobytes())


def _read_header(member: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    major, _ = np.lib.format.read_magic(member)
    read = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}[major]
    shape, by_column, dtype = read(member, _LONGEST_HEADER)
    if by_column or dtype.hasobject or not shape:
        raise ValueError("it is not rows of numbers")
    return shape, dtype


def open_rows(path: Path, name: str) -> Rows:
    """One array of numbers, of which only the shape is read now."""

    def chunks(step: int) -> Iterator[Any]:
        with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as member:
            (count, *tail), dtype = _read_header(member)
            for first in range(0, count, step):
                rows = min(step, count - first)
                data = member.read(rows * math.prod(tail) * dtype.itemsize)
                yield np.frombuffer(data, dtype).reshape(rows, *tail)

    with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as member:
        return Rows(*_read_header(member), chunks)
