"""Checks the columns of a user's batch or dataset against a policy's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tree

from hookrl.core.base.errors import DataError
from hookrl.core.batch.sample_batch import NEXT
from hookrl.core.batch.schema import Schema
from hookrl.core.spaces.codecs import Codecs
from hookrl.core.spaces.reader import check_cast, check_finite


def count_rows(columns: Mapping[str, Any]) -> int:
    """The length that all columns share."""
    lengths = {
        name: len(leaf)
        for name, column in columns.items()
        if name not in ("state_in", "seq_lens")
        for leaf in tree.flatten(column)
    }
    if not lengths or not max(lengths.values()):
        raise DataError("The batch is empty.")
    first, rows = next(iter(lengths.items()))
    for name, length in lengths.items():
        if length != rows:
            raise DataError(f"The column {name} has {length} rows, and {first} has {rows}.")
    return rows


def read_columns(batch: Any, schema: Schema, codecs: Codecs) -> dict[str, Any]:
    """A batch's numeric columns as checked arrays, with actions in the policy's units."""
    if not isinstance(batch, Mapping):
        raise DataError(
            f"A batch is a SampleBatch or a dict of columns, not {type(batch).__name__}."
        )
    specs = {**schema.learning_specs(), **schema.postprocessed}
    specs["policy_actions"] = specs["actions"]
    columns = {}
    for name, column in batch.items():
        if name in ("obs", "new_obs"):
            columns[name] = codecs.observations.read(column, True, name)
        elif name == "actions":
            columns[name] = codecs.actions.from_env(column)
        elif name in specs:
            columns[name] = _known(name, column, specs[name])
            if name.removeprefix(NEXT) in schema.info:
                check_cast(np.asarray(column), columns[name].dtype, f"The column {name}", True)
        elif (array := np.asarray(column)).dtype.kind in "biuf" and array.ndim:
            columns[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
    if "policy_actions" in columns:
        columns["actions"] = columns.pop("policy_actions")
    rows = count_rows(columns)
    columns.setdefault("truncateds", np.zeros(rows, bool))
    if "t" not in columns and "terminateds" in columns:
        ended = columns["terminateds"] | columns["truncateds"]
        if "eps_id" in columns:
            ended[:-1] |= np.diff(columns["eps_id"]) != 0
        columns["t"] = steps_into_episodes(ended)
    return columns


def steps_into_episodes(ended: Any) -> Any:
    """The column `t`, from the rows at which an episode ends."""
    index, starts = np.arange(len(ended)), np.r_[True, ended[:-1]]
    return (index - np.maximum.accumulate(np.where(starts, index, 0))).astype(np.int32)


def _known(name: str, column: Any, specs: Any) -> Any:
    try:
        leaves = [np.asarray(leaf) for leaf in tree.flatten_up_to(specs, column)]
    except (TypeError, ValueError) as error:
        raise DataError(f"The column {name} must have the structure of {specs}.") from error
    arrays = []
    for leaf, spec in zip(leaves, tree.flatten(specs), strict=True):
        if leaf.dtype.kind not in "biuf" or not leaf.ndim or leaf.shape[1:] != tuple(spec.shape):
            raise DataError(
                f"The column {name} must hold numbers in the shape {('rows', *spec.shape)}, and "
                f"has {leaf.dtype} in {leaf.shape}."
            )
        check_finite(leaf, name, batched=True)
        with np.errstate(over="ignore"):
            arrays.append(leaf.astype(spec.dtype.as_numpy_dtype))
        check_finite(arrays[-1], f"{name}, as {spec.dtype.name},", batched=True)
    return tree.unflatten_as(specs, arrays)
