"""Finds where a dataset's episodes end."""

from typing import Any

import numpy as np
import tree

from hookrl.core.base.errors import DataError
from hookrl.core.batch.sample_batch import NEXT
from hookrl.core.batch.user_columns import steps_into_episodes

ENDS = ("terminateds", "truncateds", "dones")


def without_last_axis(column: Any) -> Any:
    """Many libraries store one number for each step as `[rows, 1]`."""
    return column[:, 0] if isinstance(column, np.ndarray) and column.shape[1:] == (1,) else column


def read_flags(name: str, column: Any) -> Any:
    array = without_last_axis(np.asarray(column))
    if array.ndim != 1 or array.dtype.kind not in "biuf":
        raise DataError(f"{name} must have one flag for each row, and has shape {array.shape}.")
    if (wrong := np.flatnonzero((array != 0) & (array != 1))).size:
        raise DataError(f"{name} is {array[wrong[0]]} in row {wrong[0]}, and must be 0 or 1.")
    return array.astype(bool)


def episode_ends(columns: dict[str, Any], flags: dict[str, Any], rows: int) -> tuple[Any, Any]:
    """Terminations and truncations. A row is also truncated if the next doesn't go on from it."""
    never = np.zeros(rows, bool)
    truncated, done = flags.get("truncateds", never), flags.get("dones", never)
    terminated = flags.get("terminateds", done & ~truncated)
    ended = terminated | truncated | done
    ended[-1] = True
    if "eps_id" in columns:
        ended[:-1] |= columns["eps_id"][1:] != columns["eps_id"][:-1]
    if {"obs", NEXT + "obs"} <= set(columns):
        for now, new in zip(*(tree.flatten(columns[n]) for n in ("obs", "new_obs")), strict=True):
            ended[:-1] |= (now[1:] != new[:-1]).any(axis=tuple(range(1, now.ndim)))
    return terminated, truncated | (ended & ~terminated)


def episode_columns(terminated: Any, truncated: Any) -> dict[str, Any]:
    ended = terminated | truncated
    return {
        "terminateds": terminated,
        "truncateds": truncated,
        "t": steps_into_episodes(ended),
        "eps_id": np.cumsum(ended, dtype=np.int32) - ended,
    }
