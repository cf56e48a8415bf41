"""Checks what a user passes in order to act, and gives it as columns of batched leaves."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tree

from hookrl.core.base.errors import DataError
from hookrl.core.batch.schema import Schema
from hookrl.core.spaces.codecs import Codecs
from hookrl.core.spaces.encodings import check_cast
from hookrl.core.spaces.reader import check_finite

Columns = dict[str, list[Any]]


class ActingColumns:
    """`initial_state` is the `state` of one episode at its start."""

    def __init__(self, schema: Schema, codecs: Codecs, initial_state: list[Any]) -> None:
        self._schema, self._codecs, self._initial_state = schema, codecs, initial_state

    def read(self, given: Mapping[str, Any], batched: bool) -> Columns:
        """From `obs`, `state_in`, `infos`, and any views or `info` columns."""
        schema, initial = self._schema, self._initial_state
        if given.get("obs") is None:
            raise DataError("There is no observation: obs is missing or None.")
        obs = self._codecs.observations.arrays(given["obs"], batched)
        rows = len(obs[0]) if batched else 1
        columns = {"obs": obs if batched else [leaf[None] for leaf in obs]}
        state = given.get("state_in")
        if state is None or not len(state):
            columns["state_in"] = [np.broadcast_to(x, (rows, *x.shape)) for x in initial]
        else:
            columns["state_in"] = _checked("state", state, initial, rows, batched)
        for name in schema.info:
            value = given.get(name)
            if value is None:
                value = self._from_infos(name, given.get("infos"), rows, batched)
            columns[name] = _checked(name, [value], [schema.inputs[name]], rows, batched)
            dtype = schema.inputs[name].dtype.as_numpy_dtype
            check_cast(columns[name][0], dtype, f"info[{name!r}]", batched)
        for name in schema.acting_reads:
            if name in schema.views and given.get(name) is not None:
                columns[name] = self._view(name, given[name], rows, batched)
        if "prev_rewards" not in columns:
            rewards = given.get("prev_rewards")
            rewards = np.zeros(rows) if rewards is None else np.reshape(rewards, rows)
            columns["prev_rewards"] = [rewards]
        return columns

    def _view(self, name: str, value: Any, rows: int, batched: bool) -> list[Any]:
        if name == "prev_actions":
            if not batched:
                reader = self._codecs.actions.reader
                value = reader.nest([x[None] for x in reader.arrays(value, False, "prev_action")])
            value, batched = self._codecs.actions.from_env(value, name), True
        specs = self._schema.view_spec(name)
        return _checked(name, tree.flatten_up_to(specs, value), tree.flatten(specs), rows, batched)

    def _from_infos(self, name: str, infos: Any, rows: int, batched: bool) -> Any:
        default = self._schema.info[name].default
        if isinstance(infos, Mapping) and name in infos:
            return infos[name]
        each = infos if isinstance(infos, list | tuple) else [{}] * rows
        values = [info.get(name, default) for info in each]
        if any(value is None for value in values):
            raise DataError(f"A hook reads info[{name!r}], so pass info={{{name!r}: ...}} too.")
        shape = self._schema.inputs[name].shape
        values = [np.broadcast_to(value, shape) for value in values]
        return values if batched else values[0]


def _checked(name: str, leaves: Any, like: Any, rows: int, batched: bool) -> list[Any]:
    arrays = [np.asarray(leaf) if batched else np.asarray(leaf)[None] for leaf in leaves]
    found = [array.shape for array in arrays]
    needed = [(rows, *part.shape) for part in like]
    if found != needed:
        if not batched:
            found = [shape[1:] for shape in found]
            needed = [shape[1:] for shape in needed]
        raise DataError(f"{name} has the shapes {found}, and the policy needs {needed}.")
    for array in arrays:
        check_finite(array, name, batched)
    return arrays
