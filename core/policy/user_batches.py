"""Checks a user's columns, and lays them out as the learner expects."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tree

from hookrl.core.agent.engine import Engine
from hookrl.core.base.errors import DataError
from hookrl.core.models.forward import initial_state
from hookrl.core.spaces.reader import check_finite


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


def read_columns(engine: Engine, batch: Any) -> dict[str, Any]:
    """A batch's numeric columns as checked arrays, with actions in the policy's units."""
    if not isinstance(batch, Mapping):
        raise DataError(
            f"A batch is a SampleBatch or a dict of columns, not {type(batch).__name__}."
        )
    specs = {**engine.schema.learning_specs(), **engine.schema.postprocessed}
    specs["policy_actions"] = specs["actions"]
    columns = {}
    for name, column in batch.items():
        if name in ("obs", "new_obs"):
            columns[name] = engine.observations.read(column, True, name)
        elif name == "actions":
            columns[name] = engine.actions.from_env(column)
        elif name in specs:
            columns[name] = _known(name, column, specs[name])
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
        arrays.append(leaf.astype(spec.dtype.as_numpy_dtype))
    return tree.unflatten_as(specs, arrays)


def train_columns(engine: Engine, batch: Any) -> tuple[dict[str, Any], int]:
    """The columns that the learner reads, and the length of their sequences."""
    columns = read_columns(engine, batch)
    rows, schema = count_rows(columns), engine.schema
    if "terminateds" in columns:
        discounts = np.where(columns["terminateds"], 0, engine.config.gamma)
        columns.setdefault("discounts", discounts.astype(np.float32))
    elif "discounts" in schema.train_reads and "discounts" not in columns:
        raise DataError("The batch has no column 'terminateds'.")
    columns.setdefault("weights", np.ones(rows, np.float32))
    columns.setdefault("valid", np.ones(rows, bool))
    columns.setdefault("n_steps", np.ones(rows, np.int32))
    for name in schema.train_reads - set(columns):
        if name in schema.postprocessed and name not in schema.step_specs():
            raise DataError(
                f"The batch has no column {name!r}, which postprocessing adds. Pass each episode "
                "through policy.postprocess_trajectory first."
            )
    kept = {*schema.train_reads, "num_grad_updates", "valid", "t"}
    known = {*schema.learning_specs(), *schema.postprocessed}
    columns = {name: x for name, x in columns.items() if name in kept or name not in known}
    if not initial_state(engine.model):
        return {**columns, "seq_lens": np.ones(rows, np.int32)}, 1
    return _as_sequences(engine, columns, batch, rows)


def _as_sequences(
    engine: Engine, columns: dict[str, Any], batch: Any, rows: int
) -> tuple[dict[str, Any], int]:
    """Cut the rows into sequences, and pad each by repeating its last row."""
    length, state = engine.sequence_length, columns.pop("state_in", None)
    seq_lens = batch.get("seq_lens")
    t = columns.setdefault("t", np.arange(rows, dtype=np.int32))
    if seq_lens is None:
        episodes = np.split(np.arange(rows), np.flatnonzero(t[1:] == 0) + 1)
        starts = np.concatenate([episode[::length] for episode in episodes])
        seq_lens = np.diff(np.r_[starts, rows])
    else:
        seq_lens = np.asarray(seq_lens, np.int64)
        padded = seq_lens.sum() != rows
        if seq_lens.min() < 1 or (
            padded and (rows % len(seq_lens) or seq_lens.max() * len(seq_lens) > rows)
        ):
            raise DataError(
                f"seq_lens {seq_lens.tolist()} does not fit {rows} rows, padded or not."
            )
        strides = np.full_like(seq_lens, rows // len(seq_lens)) if padded else seq_lens
        starts, length = np.cumsum(strides) - strides, max(length, int(seq_lens.max()))
    index = (starts[:, None] + np.minimum(np.arange(length), seq_lens[:, None] - 1)).ravel()
    columns = tree.map_structure(lambda x: x[index], columns)
    columns["valid"] &= (np.arange(length) < seq_lens[:, None]).ravel()
    if state is None:
        state = [np.repeat(np.array(x)[None], len(starts), 0) for x in initial_state(engine.model)]
    elif len(state[0]) == rows:
        state = [part[starts] for part in state]
    elif len(state[0]) != len(starts):
        raise DataError(
            f"state_in has {len(state[0])} rows: it needs one for each of the {rows} steps, or "
            f"for each of the {len(starts)} sequences."
        )
    if "t" not in batch:
        # A sequence may begin in mid-episode, so its state_in must not be reset.
        columns["t"][::length] = np.maximum(columns["t"][::length], 1)
    return {**columns, "state_in": state, "seq_lens": seq_lens.astype(np.int32)}, length
