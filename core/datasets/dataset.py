"""Logged steps as columns under any of their usual spellings, and where their episodes end."""

import dataclasses
import difflib
import re
import unicodedata
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tree
from gymnasium import spaces

from hookrl.core.base.errors import DataError
from hookrl.core.batch.sample_batch import NEXT
from hookrl.core.batch.user_columns import steps_into_episodes
from hookrl.core.spaces.agents import Agents

SPELLINGS = {
    "obs": ("observations", "observation", "states"),
    "actions": ("action",),
    "rewards": ("reward",),
    "new_obs": ("next_obs", "next_observations", "next_observation", "next_states"),
    "terminateds": ("terminals", "terminal", "terminations", "terminated"),
    "truncateds": ("timeouts", "timeout", "truncations", "truncated"),
    "dones": ("done",),
}
# What may follow a word such as `episode` in the name of an id, as `loosely` gives it.
ID_ENDING = "s?(id|uuid|number|num|no|nr|index|idx|name)?"
_ID_LIKE = re.compile(f"(episode|traj|trajectory|rollout|run|trial|session|game|env){ID_ENDING}")
ENDS = ("terminateds", "truncateds", "dones")


class Nested(dict[str, Any]):
    """A nested column from a file, which doesn't tell a key from a tuple's index."""

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, str):
            raise KeyError(key)
        return self[str(key)]


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Columns as the user spelt them, with what their file says about where they came from."""

    columns: Mapping[str, Any]
    observation_space: Any = None
    action_space: Any = None
    env: dict[str, Any] | None = None
    path: Path | None = None
    # Whether case and punctuation count in its columns' names.
    strict: bool = False
    # For the steps of named agents: each one's own dataset, and what its file says of them.
    of_agents: "Mapping[Any, Dataset] | None" = None
    agents: Agents | None = None

    def by_agent(self) -> "Mapping[Any, Dataset]":
        return self.of_agents or {None: self}

    def whole(self) -> "Dataset":
        """With all its columns in memory."""
        return self

    def record(self) -> dict[str, Any]:
        """What a run folder keeps of it."""
        return {"path": self.path and str(self.path.absolute())}

    def spelling(self, name: str) -> str | None:
        """The dataset's own name for a column, if it has the column."""
        others = SPELLINGS.get(name) or [name.replace("new_", "next_", 1)]
        spellings = list(dict.fromkeys([name, *others]))
        names = [each for each in self.columns if each == name or not self._is_info(each)]
        found = [each for each in spellings if each in names]
        if not (found or self.strict):
            loose = {loosely(each) for each in spellings}
            found = [each for each in names if loosely(each) in loose]
        if len(found) > 1:
            raise DataError(f"The dataset has both {found[0]} and {found[1]}. Keep one.")
        return found[0] if found else None

    def _is_info(self, name: Any) -> bool:
        """A key of `info` comes in a pair, as `obs` does, and may have any name, even `reward`."""
        other = name.removeprefix("new_") if str(name).startswith("new_") else f"new_{name}"
        return "obs" in self.columns and other in self.columns

    def gives(self, name: str) -> bool:
        """Whether its user has settled this column, so that it is not worked out from others."""
        return self.spelling(name) is not None

    def near_misses(self, name: str) -> list[str]:
        """The columns of no known name that look as if they were meant to be this one."""
        known = {self.spelling(each) for each in (*SPELLINGS, "eps_id")}
        unknown = [x for x in self.columns if x not in known and not self._is_info(x)]
        return [each for each in unknown if _resembles(loosely(each), name)]

    def labels(self, name: str) -> Any:
        """A column of ids, which may be text."""
        return np.ravel(self.columns[name])

    def remedy(self, name: str, column: str) -> str:
        """What to do about a column that is not read, and may be meant as `name`."""
        return f"If it is {name}, rename it, and otherwise leave it out."

    def check_episodes(self) -> None:
        """Refuse it if it is not clear which steps follow one another."""

    def column(self, name: str) -> Any:
        if (spelt := self.spelling(name)) is None:
            others = f" (or {', '.join(SPELLINGS[name])})" if name in SPELLINGS else ""
            has = ", ".join(map(str, self.columns)) or "none"
            raise DataError(f"The dataset has no column {name}{others}. Its columns: {has}.")
        return self.columns[spelt]

    def check_holds_varying(self) -> None:
        """Raise if it cannot have observations of varying size."""

    def shaped(self, name: str, specs: Any) -> Any:
        """`column`, in the shapes of some specs if the dataset's format has none of its own."""
        return self.column(name)

    def completed(self, names: Collection[str]) -> "Dataset":
        """With any of those columns that it lacks, and that its format lets it work out."""
        return self

    def fault(self, message: str) -> DataError:
        """An error about its values, from a message that counts rows from 0."""
        return DataError(f"In the dataset: {message}")

    def spaces(self) -> tuple[Any, Any]:
        """The observation and action spaces that it records, or else ones that hold its values."""
        if self.observation_space is not None:
            return self.observation_space, self.action_space
        observations = _guess(self.column("obs"), "obs")
        if isinstance(observations, spaces.Discrete) and self.spelling("new_obs"):
            # Final states are only among the next observations.
            both = [np.ravel(self.column(name)) for name in ("obs", "new_obs")]
            observations = _guess(np.concatenate(both), "obs")
        return observations, _guess(self.column("actions"), "actions")


def loosely(name: Any) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", str(name))).lower()


def _resembles(word: str, name: str) -> bool:
    if name == "eps_id":  # `episode_return` is no misspelling.
        is_misspelt = difflib.get_close_matches(word, ["episode", "episodeid"], cutoff=0.8)
        return bool(_ID_LIKE.fullmatch(word) or (is_misspelt and not word.startswith("episode")))
    wanted = tuple(loosely(each) for each in (name, *SPELLINGS[name]))
    return word.endswith(wanted) or bool(difflib.get_close_matches(word, wanted, cutoff=0.75))


def _guess(column: Any, name: str) -> Any:
    if isinstance(column, Mapping):
        return spaces.Dict({key: _guess(part, name) for key, part in column.items()})
    if isinstance(column, tuple):
        return spaces.Tuple([_guess(part, name) for part in column])
    array = np.asarray(column)
    if array.dtype.kind not in "biuf" or not (array.ndim and array.size):
        raise DataError(f"In the dataset: {name} is empty or not numeric.")
    if array.dtype.kind != "f" and array.size == len(array):
        low = min(0, int(array.min()))
        return spaces.Discrete(int(array.max()) + 1 - low, start=low)
    if array.dtype == np.uint8:
        return spaces.Box(0, 255, array.shape[1:], np.uint8)
    reach = np.inf if name == "obs" else np.abs(array[np.isfinite(array)]).max(initial=1.0)
    return spaces.Box(-float(reach), float(reach), array.shape[1:])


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
