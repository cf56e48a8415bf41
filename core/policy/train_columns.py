"""Lays a user's checked columns out as the learner expects them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tree

from hookrl.core.base.errors import DataError
from hookrl.core.batch.schema import Schema
from hookrl.core.batch.user_columns import count_rows


def train_columns(columns: dict[str, Any], schema: Schema, gamma: float) -> dict[str, Any]:
    """The columns that the learner reads, with those that are derived filled in."""
    columns, rows = dict(columns), count_rows(columns)
    if "terminateds" in columns:
        discounts = np.where(columns["terminateds"], 0, gamma)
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
    return {name: x for name, x in columns.items() if name in kept or name not in known}


def in_sequences(
    columns: dict[str, Any], batch: Mapping[str, Any], initial_state: list[Any], length: int
) -> tuple[dict[str, Any], int]:
    """Cut the rows into sequences, and pad each by repeating its last row.

    `batch` is what the user gave. Returns the columns, and the length of their sequences.
    """
    rows = len(columns["valid"])
    if not initial_state:
        return {**columns, "seq_lens": np.ones(rows, np.int32)}, 1
    state = columns.pop("state_in", None)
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
        state = [np.repeat(np.array(x)[None], len(starts), 0) for x in initial_state]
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
