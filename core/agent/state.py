"""Every variable that belongs to a policy, under a name that is the same in every process."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hookrl.core.base.errors import DataError, HookError, did_you_mean
from hookrl.core.xla.variables import variables_of


def attribute_variables(plugin: object) -> dict[str, list[Any]]:
    """The variables in each attribute of a plugin, whether they are tracked or not."""
    attributes = getattr(plugin, "__dict__", {}).items()
    holders = (tf.Variable, keras.Variable, keras.Layer, tf.Module, dict, list, tuple)
    return {
        name: variables_of(value)
        for name, value in attributes
        if isinstance(value, holders) and not name.startswith("__")
    }


class State:
    """Groups of variables: the models, what hooks track, the optimizers and the counters."""

    def __init__(self) -> None:
        self.things: dict[str, Any] = {}
        self._not_weights: set[str] = set()

    def add(self, name: str, thing: Any, is_weights: bool = True) -> None:
        if name in self.things:
            raise HookError(f"Something is already tracked as {name!r}. Choose another name.")
        self.things[name] = thing
        if not is_weights:
            self._not_weights.add(name)

    def tracked(self) -> dict[str, Any]:
        """What hooks have handed to `policy.track`, by the names that they gave."""
        prefix = "tracked/"
        return {n.removeprefix(prefix): x for n, x in self.things.items() if n.startswith(prefix)}

    def variables(self) -> dict[str, Any]:
        """All that a checkpoint holds."""
        named: dict[str, Any] = {}
        seen: set[int] = set()
        for group, thing in self.things.items():
            for index, variable in enumerate(variables_of(thing, seen)):
                # Keras numbers its names by what else the process has built.
                role = re.sub(r"(_\d+)?(:\d+)?$", "", variable.name)
                plain = isinstance(thing, keras.Optimizer) or role.lower() == "variable"
                named[f"{group}/{index}" + f"/{role}" * (not plain)] = variable
        return named

    def weights(self) -> dict[str, Any]:
        """`variables`, less optimizers, counters and random-seed state."""
        skipped = {id(v) for name in self._not_weights for v in variables_of(self.things[name])}
        return {
            name: variable
            for name, variable in self.variables().items()
            if id(variable) not in skipped and not name.endswith("seed_generator_state")
        }


def read_values(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Copies of some variables' values."""
    return {name: np.array(variable.numpy()) for name, variable in variables.items()}


def assign_values(variables: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    """Give each variable the value of exactly its name; on any mismatch, change none."""
    for name in values:
        if name not in variables:
            raise DataError(f"There is no variable {name!r}.{did_you_mean(name, variables)}")
    for name, variable in variables.items():
        if name not in values:
            raise DataError(f"There is no value for the variable {name!r}.")
        if np.shape(values[name]) != tuple(variable.shape):
            raise DataError(
                f"The variable {name!r} has shape {tuple(variable.shape)}, and its value has "
                f"{np.shape(values[name])}."
            )
    for name, variable in variables.items():
        variable.assign(np.asarray(values[name], tf.as_dtype(variable.dtype).as_numpy_dtype))


@contextlib.contextmanager
def preserved(variables: Mapping[str, Any]) -> Iterator[None]:
    """Put some variables' values back afterwards."""
    values = read_values(variables)
    try:
        yield
    finally:
        assign_values(variables, values)
