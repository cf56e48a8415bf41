"""Calls a function of many columns with one tensor of each dtype, in both directions."""

import threading
from typing import Any

import tensorflow as tf

from hookrl.core.batch.packing import Packing
from hookrl.core.ops.nests import row_specs
from hookrl.core.xla.compiling import BatchFunction
from hookrl.core.xla.direct_call import DirectCall


class PackedFunction:
    """Each tensor that crosses from Python costs tens of microseconds, so columns travel packed.

    With a fixed number of `rows` it is compiled, and each call takes a fraction of the time.
    """

    def __init__(self, function: Any, specs: dict[str, Any], eager: bool, rows: int | None) -> None:
        self._function, self._inputs = function, Packing(specs)
        self._outputs = Packing({})
        self._fixed = DirectCall(self._run, self._inputs.allocate(rows), eager) if rows else None
        self._fixed_views = self._inputs.views(self._fixed.arrays) if self._fixed else {}
        self._lock = threading.RLock()
        self._batch = BatchFunction("compute_actions", lambda x: self._run(*x), eager)

    def _run(self, *matrices: tf.Tensor) -> list[tf.Tensor]:
        results = self._function(self._inputs.unpack(matrices))
        self._outputs = Packing(row_specs(results))
        return self._outputs.pack(results)

    def __call__(self, columns: dict[str, list[Any]], rows: int, batched: bool) -> dict[str, Any]:
        if self._fixed is None:
            matrices = self._inputs.allocate(rows)
            _write(columns, self._inputs.views(matrices))
            packed = self._batch(matrices)
        else:
            with self._lock:
                _write(columns, self._fixed_views)
                packed = self._fixed()
        return self._outputs.arrays([matrix.numpy() for matrix in packed], not batched)


def _write(columns: dict[str, list[Any]], views: dict[str, list[Any]]) -> None:
    for name, leaves in columns.items():
        for view, leaf in zip(views[name], leaves, strict=True):
            view[...] = leaf
