"""What the hooks of one loss share of a model's passes: the outputs, and `model.losses`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager.record import could_possibly_record

from hookrl.core.xla.variables import layers_of

_READS = ("ReadVariableOp", "ResourceGather", "VariableShape", "Identity")
_LOSSES = keras.Layer.losses.fget


class SharedPasses:
    """A pass is shared only while it is what a new one would give, gradients included.

    Attributes:
        tape: the engine's own tape, while it records.
    """

    def __init__(self) -> None:
        self.tape: tf.GradientTape | None = None
        self._by_graph: dict[Any, _Passes] = {}

    def get(self, model: Any, inputs: list[Any], training: bool, run: Callable[[], Any]) -> Any:
        if self.under_another_tape():
            return run()
        passes = self._by_graph.setdefault(tf.compat.v1.get_default_graph(), _Passes())
        return passes.get(model, inputs, training, run)

    def under_another_tape(self) -> bool:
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


def write_marks(variables: Iterable[Any]) -> list[Any]:
    """A value for each variable, which is another one after a write to it in the same graph."""
    if tf.executing_eagerly():
        return [np.asarray(variable.numpy()).tobytes() for variable in variables]
    captured = {id(outer): inner for outer, inner in tf.compat.v1.get_default_graph().captures}
    return [_count_writes(captured.get(id(variable.handle))) for variable in variables]


def writes_so_far() -> int:
    """How many ops of the graph that is being traced may write to a variable."""
    captures = tf.compat.v1.get_default_graph().captures
    return sum(_count_writes(inner) for _, inner in captures if inner.dtype == tf.resource)


def _count_writes(handle: tf.Tensor | None) -> int:
    return 0 if handle is None else sum(_may_write(op, handle) for op in handle.consumers())


def _may_write(op: tf.Operation, handle: tf.Tensor) -> bool:
    if op.type.startswith(_READS):
        return False
    try:
        # TensorFlow notes this on loops, branches and calls.
        only_read = op.get_attr("_read_only_resource_inputs")
    except ValueError:
        return True
    return any(given is handle and i not in only_read for i, given in enumerate(op.inputs))


class ModelLosses:
    """The terms that belong to one objective, gathered while its loss is computed.

    Keras keeps only those of a model's latest call, so `after_pass` follows each one.

    Attributes:
        lost: the kinds of layer whose terms were made in a branch or loop, and so can't be had.
    """

    def __init__(self, things: Any, variables: list[Any]) -> None:
        self._variables = variables
        own = set(map(id, variables))
        self._layers = [
            layer for layer in layers_of(things) if own & set(map(id, layer.trainable_weights))
        ]
        self._seen: dict[int, Any] = {}
        self._terms: list[Any] = []
        self._graph = tf.compat.v1.get_default_graph()
        self.lost: list[str] = []
        self.after_pass(training=False)

    def after_pass(self, training: bool) -> None:
        for layer in self._layers:
            losses = _LOSSES(layer)
            # Those of the weights come last, and `terms` has them once for all passes.
            regularised = sum(w.regularizer is not None for w in layer.trainable_weights)
            for term in losses[: len(losses) - regularised]:
                if training and id(term) not in self._seen:
                    if tf.is_symbolic_tensor(term) and term.graph is not self._graph:
                        self.lost.append(type(layer).__name__)
                    else:
                        self._terms.append(term)
                self._seen[id(term)] = term

    def terms(self) -> list[tf.Tensor]:
        self.after_pass(training=True)  # For a model that a hook has called by itself.
        regularised = [v for v in self._variables if getattr(v, "regularizer", None)]
        terms = self._terms + [variable.regularizer(variable) for variable in regularised]
        return [tf.reduce_sum(tf.cast(term, tf.float32)) for term in terms]


@contextlib.contextmanager
def noting_reads(note: Callable[[], None]) -> Iterator[None]:
    """Call `note()` whenever anything but `ModelLosses` reads a layer's `losses`."""

    def losses(layer: Any) -> Any:
        note()
        return _LOSSES(layer)

    with mock.patch.object(keras.Layer, "losses", property(losses)):
        yield
