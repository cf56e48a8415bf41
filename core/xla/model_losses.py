"""Gathers what Keras calls `model.losses`: regularisers, and terms from `add_loss`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from hookrl.core.xla.variables import layers_of

_LOSSES = keras.Layer.losses.fget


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
