"""Reads checkpoints and runs of formats 1 and 2 as format 3.

Each function takes what is of format 3 already as well. Format 1 went by position, so its arrays
can be named only once the policy is built, from the order of what that has.
"""

import collections
import math
import re
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hookrl.core.base.errors import DataError
from hookrl.core.base.npz_files import Rows
from hookrl.core.config.engine_keys import Edition

_GROUP = "groups/main/"
_MATRIX = re.compile(r"store/(\w+)/\d+")
_RENAMED = {
    "clock/phase": f"{_GROUP}phase",
    "clock/position": f"{_GROUP}position",
    "clock/last": f"{_GROUP}last_iteration",
    "episodes/returns": f"{_GROUP}episode_returns",
    "episodes/discounted": f"{_GROUP}discounted_returns",
    "collector/t": "feed/t",
    "collector/eps_id": "feed/eps_id",
    "runners/episodes": "feed/eps_id",
}
# These shared one int32 matrix, in which a float32 was kept as its bits.
_WORDS = ("int32", "float32", "bool")


def edition_of(description: Mapping[str, Any], arrays: Iterable[str] | None = None) -> Edition:
    """Of one policy in a manifest that has been upgraded, with the names of its arrays."""
    edition = Edition(description.get("edition", Edition().number))
    if arrays is None or not edition.is_old:
        return edition
    counts = [name for name in arrays if re.fullmatch(r"observation_filter/\d+/count", name)]
    return edition._replace(filtered=len(counts))


def _with_editions(content: Any, version: int) -> Any:
    """Format 2 had each policy's edition in its config."""
    if version > 2 or not isinstance(content, dict):
        return content
    content = dict(content)
    if isinstance(content.get("config"), dict):
        content["config"] = dict(content["config"])
        content["edition"] = content["config"].pop("defaults_version", version)
    if "existing_model" in content:
        content["existing_model"] = _with_editions(content["existing_model"], version)
    if isinstance(policies := content.get("policies"), dict):
        content["policies"] = {name: _with_editions(x, version) for name, x in policies.items()}
    return content


class Layout(NamedTuple):
    """What a run has now, each in the order in which format 1 had it.

    Attributes:
        tables: the fields of each of the store's tables.
        stats: the names of the learner's stats.
        feed: the names of the feed's variables.
        action_leaves: the names of an action's leaves, such as `actions/0`.
    """

    tables: Mapping[str, np.dtype[Any]]
    stats: Sequence[str]
    feed: Sequence[str]
    action_leaves: Sequence[str]


def _has_names(content: Mapping[str, Any]) -> bool:
    return bool(content["format_version"] > 1)


def run(content: dict[str, Any]) -> dict[str, Any]:
    """A `run.json`, which may have been edited, and so may lack anything."""
    if not _has_names(content):
        content = dict.fromkeys(("dataset", "env_name", "eval_env", "eval_env_name")) | content
    content = _with_editions(content, content["format_version"])
    if "env_traits" in content:
        return content
    # Names that come without traits may spell out secrets.
    names = {
        f"{key}_name": _name_of(content.get(key), content[f"{key}_name"])
        for key in ("env", "eval_env")
        if f"{key}_name" in content
    }
    return content | names


def manifest(content: dict[str, Any]) -> dict[str, Any]:
    """A `checkpoint.json`. It keeps its `format_version`, for the functions below."""
    content = _with_editions(content, content["format_version"])
    if _has_names(content):
        return content
    upgraded = {**content, "arrays": {}}
    for group, entry in content["arrays"].items():
        members = {name: f"arr_{place}" for place, name in enumerate(entry["names"])}
        large = [name for name in members if _MATRIX.fullmatch(name)]
        upgraded["arrays"][group] = {**entry, "members": members, "large": large}
    if "session" in content:
        # A dataset's steps were among the arrays of each checkpoint.
        fingerprint = content["session"].get("dataset")
        dataset = fingerprint and {"fingerprint": fingerprint, "steps": None}
        upgraded["session"] = {**content["session"], "dataset": dataset}
    return upgraded


def _name_of(env: Any, name: Any) -> Any:
    # Here, as importing gymnasium would slow down the start of every command.
    from hookrl.core.envs.ids import is_env_record, storable
    from hookrl.core.envs.names import name_record, without_values

    if is_env_record(env):
        return name_record(storable(env) or env)
    return without_values(name) if isinstance(name, str) else name


def policy_arrays(
    content: Mapping[str, Any], arrays: dict[str, Any], groups: Mapping[str, Iterable[str]]
) -> dict[str, Any]:
    """`groups` has the names of each optimizer's variables, and those of the counters."""
    if _has_names(content):
        return arrays
    names: dict[str, str] = {}
    for group, current in groups.items():
        names |= _by_position(arrays, rf"{re.escape(group)}/\d+(/\w+)?", current)
    return {names.get(name, name): array for name, array in arrays.items()}


def _by_position(old: Iterable[str], pattern: str, current: Iterable[str]) -> dict[str, str]:
    """Pairs the old names that match with the current ones. If they differ in number, none fit."""
    matching, names = [name for name in old if re.fullmatch(pattern, name)], list(current)
    return dict(zip(matching, names, strict=True)) if len(matching) == len(names) else {}


def session_arrays(
    content: Mapping[str, Any], arrays: dict[str, Any], layout: Layout
) -> dict[str, Any]:
    """A checkpoint's replay, its place in the schedule, and its open episodes."""
    if _has_names(content):
        return arrays
    names = dict(_RENAMED)
    for old, new in (("inputs", "inputs"), ("state", "memory"), ("env", "env")):
        current = [f"feed/{name}" for name in layout.feed if name.startswith(f"{new}/")]
        names |= _by_position(arrays, f"(?s)collector/{old}/.*", current)
    upgraded: dict[str, Any] = {}
    matrices = collections.defaultdict(list)
    for name, array in arrays.items():
        if found := _MATRIX.fullmatch(name):
            matrices[found[1]].append(array)
        elif found := re.fullmatch(r"actions/(\d+)/(\d+)", name):
            upgraded[f"episodes/{found[1]}/{layout.action_leaves[int(found[2])]}"] = array
        elif name == "stats/sums":
            upgraded |= _stats(array, layout.stats)
        else:
            upgraded[names.get(name, _GROUP + name)] = array
    for name, parts in matrices.items():
        if name in layout.tables:
            upgraded[f"{_GROUP}tables/{name}"] = _table(parts, layout.tables[name])
    return upgraded


def scaled_its_rewards(content: Mapping[str, Any]) -> bool:
    """Whether hooks saw scaled rewards under `normalize_rewards`, and left such in the store."""
    return bool(content["format_version"] < 3)


def with_rewards_times(table: Rows, scale: float) -> Rows:
    def chunks(step: int) -> Iterator[Any]:
        for chunk in map(np.array, table.chunks(step)):
            if "rewards" in (table.dtype.names or ()):
                chunk["rewards"] *= scale
            yield chunk

    return Rows(table.shape, table.dtype, chunks)


def _stats(sums: Any, names: Sequence[str]) -> dict[str, Any]:
    *totals, updates, skipped = sums
    stats = {"updates": updates, "skipped": skipped}
    if len(totals) == len(names):
        stats |= {f"sum/{name}": total for name, total in zip(names, totals, strict=True)}
    return {f"{_GROUP}stats/{name}": value for name, value in stats.items()}


def _table(matrices: list[Rows], dtype: np.dtype[Any]) -> Rows:
    """Columns lay side by side in the order of their names, in one matrix for each dtype."""
    widths: dict[str, int] = {}
    places = {}
    for field in sorted(dtype.names or (), key=lambda x: urllib.parse.unquote(x.split("/")[0])):
        kind = dtype[field].base.name
        kind = "int32" if kind in _WORDS else kind
        start = widths.setdefault(kind, 0)
        widths[kind] += math.prod(dtype[field].shape)
        places[field] = list(widths).index(kind), slice(start, widths[kind])
    found = [(matrix.dtype.name, matrix.shape[1]) for matrix in matrices]
    if found != list(widths.items()):
        raise DataError(f"They have the widths {found}, which are not those of {dtype.names}.")

    def chunks(step: int) -> Iterator[Any]:
        for parts in zip(*(matrix.chunks(step) for matrix in matrices), strict=True):
            chunk = np.empty(len(parts[0]), dtype)
            for field, (index, columns) in places.items():
                values = (
                    parts[index].view(np.float32)
                    if dtype[field].base == np.float32
                    else parts[index]
                )
                chunk[field] = values[:, columns].reshape(len(chunk), *dtype[field].shape)
            yield chunk

    return Rows(matrices[0].shape[:1], dtype, chunks)
