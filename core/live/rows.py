"""The columns of one decision as bytes, which the ledger and the journal keep."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tree

from hookrl.core.ops.nests import by_path


class RowFormat:
    """A structured dtype, with a field for each leaf of each column."""

    def __init__(self, specs: Mapping[str, Any]) -> None:
        leaves = {name: by_path(name, spec) for name, spec in specs.items()}
        self.fields = {name: list(own) for name, own in leaves.items()}
        self._dtypes = {
            name: [leaf.dtype.as_numpy_dtype for leaf in own.values()]
            for name, own in leaves.items()
        }
        self.dtype = np.dtype(
            [
                (field, leaf.dtype.as_numpy_dtype, tuple(leaf.shape))
                for own in leaves.values()
                for field, leaf in own.items()
            ]
        )

    def pack(self, columns: Mapping[str, Any]) -> bytes:
        return b"".join(
            np.asarray(leaf, dtype).tobytes()
            for name, dtypes in self._dtypes.items()
            for leaf, dtype in zip(tree.flatten(columns[name]), dtypes, strict=True)
        )

    def table(self, rows: Sequence[bytes]) -> Any:
        return np.ndarray(len(rows), self.dtype, b"".join(rows))

    def columns(self, rows: Sequence[bytes]) -> dict[str, list[Any]]:
        """Each column's leaves."""
        table = self.table(rows)
        return {name: [table[field] for field in own] for name, own in self.fields.items()}
