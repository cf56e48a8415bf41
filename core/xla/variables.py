"""Finds the variables and layers that something holds."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf


def variables_of(thing: Any, seen: set[int] | None = None) -> list[Any]:
    """The variables of a variable, layer, optimizer or `tf.Module`, or a list or dict of them."""
    return [part for part in _walk(thing, seen) if isinstance(part, tf.Variable | keras.Variable)]


def layers_of(thing: Any) -> list[Any]:
    """The outermost Keras layers and models in what `variables_of` takes."""
    return [part for part in _walk(thing, None) if isinstance(part, keras.Layer)]


def inner_layers(thing: Any) -> list[Any]:
    """Each of `layers_of`, and then all that lie in it."""
    outer = [thing] if isinstance(thing, keras.Layer) else layers_of(thing)
    return [inner for layer in outer for inner in layer._flatten_layers()]  # noqa: SLF001


def _walk(thing: Any, seen: set[int] | None) -> Iterator[Any]:
    seen = set() if seen is None else seen
    if id(thing) in seen:
        return
    seen.add(id(thing))
    yield thing
    if isinstance(thing, keras.Layer | keras.Optimizer):
        parts = list(thing.variables)
    elif isinstance(thing, keras.random.SeedGenerator):
        parts = [thing.state]
    elif isinstance(thing, Mapping):
        parts = [thing[key] for key in sorted(thing, key=str)]
    elif isinstance(thing, list | tuple):
        parts = list(thing)
    elif isinstance(thing, tf.Module):
        # Its own `variables` would miss Keras 3 layers. TensorFlow's attributes start with _self.
        parts = [value for key, value in sorted(vars(thing).items()) if not key.startswith("_self")]
    else:
        parts = []
    for part in parts:
        yield from _walk(part, seen)


def role_of(variable: Any) -> str:
    """A variable's name, such as `kernel`, without the number that Keras gives it by process."""
    return re.sub(r"(_\d+)?(:\d+)?$", "", variable.name)


def is_seed_state(variable: Any) -> bool:
    """Whether a layer such as `Dropout` draws its random numbers from this variable."""
    return role_of(variable).endswith("seed_generator_state")
