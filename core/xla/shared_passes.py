"""Runs a model once for all the hooks that ask for the same outputs."""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.record import could_possibly_record

from hookrl.core.xla.writes import write_marks


class SharedPasses:
    """A pass is shared only while it is what a new one would give, gradients included.

    Attributes:
        tape: the engine's own tape, while it records.
    """

    def __init__(self) -> None:
        self.tape: tf.GradientTape | None = None
        self._by_graph: dict[Any, _Passes] = {}

    def get(self, model: Any, inputs: list[Any], training: bool, run: Callable[[], Any]) -> Any:
        if self._under_another_tape():
            return run()
        passes = self._by_graph.setdefault(tf.compat.v1.get_default_graph(), _Passes())
        return passes.get(model, inputs, training, run)

    def _under_another_tape(self) -> bool:
        with self.tape.stop_recording() if self.tape else contextlib.nullcontext():
            return bool(could_possibly_record())


class _Passes:
    """Those of one graph. All are forgotten once a weight of any of their models is written."""

    def __init__(self) -> None:
        self._kept: dict[Any, tuple[Any, list[Any]]] = {}
        self._weights: dict[int, Any] = {}
        self._marks: list[Any] = []

    def get(self, model: Any, inputs: list[Any], training: bool, run: Callable[[], Any]) -> Any:
        if write_marks(self._weights.values()) != self._marks:
            self._kept.clear()
        key = (id(model), training, *map(id, inputs))
        if key not in self._kept:
            # The inputs are kept too, so that their ids are not given to other tensors.
            self._kept[key] = run(), inputs
            self._weights |= {id(weight): weight for weight in model.weights}
            self._marks = write_marks(self._weights.values())
        return self._kept[key][0]
