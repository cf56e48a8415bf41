"""A session as JSON and arrays: all that an exact resume needs beside the policy."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hookrl.core.base import upgrade
from hookrl.core.base.archive import write_array_file
from hookrl.core.base.errors import CheckpointError, DataError, warn
from hookrl.core.base.npz_files import Rows
from hookrl.core.base.run_layout import DATASET
from hookrl.core.loop.dataset_feed import DatasetFeed
from hookrl.core.ops.nests import by_path
from hookrl.core.ops.values import assign_values, prefixed, read_values, under
from hookrl.core.runs.session import Session

_GROUP, _FEED, _EPISODES = "groups/main/", "feed/", "episodes/"
_STATS, _TABLES = f"{_GROUP}stats/", f"{_GROUP}tables/"


class Snapshot(NamedTuple):
    """`data` is the `session` of a checkpoint's manifest."""

    data: dict[str, Any]
    arrays: dict[str, Any]


def _variables(session: Session) -> dict[str, Any]:
    return prefixed(_GROUP, session.group.variables) | prefixed(_FEED, session.feed.variables)


def take_snapshot(session: Session, run_folder: Path) -> Snapshot:
    """The steps of a dataset are written to the run's folder instead, unless they are there."""
    group, feed = session.group, session.feed
    episodes, actions = feed.open_episodes()
    arrays = {
        **read_values(_variables(session)),
        **prefixed(_STATS, group.stats.values()),
        **prefixed(_EPISODES, actions),
    }
    tables, dataset = prefixed(_TABLES, group.experience.store.tables()), None
    if isinstance(feed, DatasetFeed):
        if feed.saved_as is None or not (run_folder / feed.saved_as["file"]).is_file():
            feed.saved_as = write_array_file(run_folder, DATASET, tables)
        dataset = {"fingerprint": feed.fingerprint, "steps": feed.saved_as}
    else:
        arrays |= tables
    data = {
        "timestep": int(group.counters.timestep),
        "num_envs": group.num_lanes,
        "episode_count": session.episode_count,
        "recent_episodes": list(session.recent),
        "open_episodes": episodes,
        "dataset": dataset,
    }
    return Snapshot(data, arrays)


def dataset_rows(arrays: Mapping[str, Any]) -> int:
    """How many steps a run on a dataset has stored: the length of its longest table."""
    return max(array.shape[0] for array in arrays.values() if isinstance(array, Rows))


def restore_snapshot(
    session: Session, manifest: Mapping[str, Any], arrays: dict[str, Any], action_specs: Any
) -> None:
    """Take the arrays as they were read from the checkpoint that has that manifest."""
    data, group, feed = manifest["session"], session.group, session.feed
    _check_fit(session, data)
    rings = group.experience.store.rings
    layout = upgrade.Layout(
        {name: ring.table_dtype for name, ring in rings.items()},
        group.stats.names,
        list(feed.variables),
        list(by_path("actions", action_specs)),
    )
    try:
        arrays = upgrade.session_arrays(manifest, arrays, layout)
        others = (_STATS, _TABLES, _EPISODES)
        values = {name: array for name, array in arrays.items() if not name.startswith(others)}
        assign_values(_variables(session), values)
        tables = under(_TABLES, arrays)
        # A dataset whose copy is damaged has been stored anew, and brings no tables.
        if tables or not data["dataset"]:
            group.experience.store.fill(tables)
    except DataError as error:
        raise CheckpointError(f"The run's stored steps don't fit its hooks. {error}") from error
    group.stats.restore(under(_STATS, arrays))
    session.has_updated = bool(group.counters.num_grad_updates)
    session.episode_count = data["episode_count"]
    session.recent.extend(map(tuple, data["recent_episodes"]))
    if isinstance(feed, DatasetFeed) and tables:
        feed.saved_as = data["dataset"]["steps"]
    if obstacle := feed.reopen_episodes(data["open_episodes"], under(_EPISODES, arrays)):
        warn(
            f"New episodes start here, so the run is not exactly as if it had never stopped: "
            f"{obstacle}."
        )


def _check_fit(session: Session, data: Mapping[str, Any]) -> None:
    if data["num_envs"] != session.group.num_lanes:
        raise CheckpointError(
            f"The run had {data['num_envs']} environments, and this is {session.group.num_lanes}. "
            "Pass the same kind of env as it was trained on."
        )
    saved = data["dataset"] and data["dataset"]["fingerprint"]
    given = session.feed.fingerprint if isinstance(session.feed, DatasetFeed) else None
    if saved != given:
        had = "another dataset" if saved else "an environment"
        raise CheckpointError(f"The run was trained on {had}. Pass the same again.")
