"""Reads and writes the values of variables, by name."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from hookrl.core.base.errors import DataError, did_you_mean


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


def prefixed(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + name: value for name, value in values.items()}


def under(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """The opposite of `prefixed`. Names without the prefix are left out."""
    return {n.removeprefix(prefix): value for n, value in values.items() if n.startswith(prefix)}
