"""A session as JSON and arrays: all that an exact resume needs beside the policy."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hookrl.core.base.errors import CheckpointError, DataError, warn
from hookrl.core.loop.carrying import replays
from hookrl.core.loop.feeds import DatasetFeed
from hookrl.core.loop.group import UPDATE, FrozenGroup, Group
from hookrl.core.loop.wiring import quoted
from hookrl.core.ops.nests import by_path
from hookrl.core.ops.variables import assign_values, prefixed, read_values, under
from hookrl.core.runs.session import Session
from hookrl.core.spaces.agents import NAMELESS, id_from_json, id_to_json
from hookrl.core.storage import upgrade
from hookrl.core.storage.archive import write_array_file
from hookrl.core.storage.run_layout import DATASET
from hookrl.core.teams.roster import ALONE

_FEED, _EPISODES = "feed/", "episodes/"


class OtherShapesError(CheckpointError):
    """A run's stored steps have other shapes than its policy and environment now give."""


class Snapshot(NamedTuple):
    """`data` is the `session` of a checkpoint's manifest."""

    data: dict[str, Any]
    arrays: dict[str, Any]


def _groups(session: Session) -> dict[str, Group | FrozenGroup]:
    """By the prefix of their arrays' names."""
    return {f"groups/{quoted(n)}/": x for n, x in session.groups.items()}


def _variables(session: Session) -> dict[str, Any]:
    variables = prefixed(_FEED, session.feed.variables)
    for prefix, group in _groups(session).items():
        variables |= prefixed(prefix, group.variables)
    return variables


def _seating(session: Session) -> Any:
    shares = session.seating.ids.items()
    return {name: id_to_json(ids) for name, ids in shares} if session.seating.are_named else None


def take_snapshot(session: Session, run_folder: Path) -> Snapshot:
    """The steps of a dataset are written to the run's folder instead, unless they are there."""
    feed, dataset = session.feed, None
    episodes, actions = feed.open_episodes()
    arrays = {**read_values(_variables(session)), **prefixed(_EPISODES, actions)}
    tables: dict[str, Any] = {}
    for prefix, group in _groups(session).items():
        arrays |= prefixed(f"{prefix}stats/", group.stats.values())
        tables |= prefixed(f"{prefix}tables/", group.store.tables() if group.store else {})
    if isinstance(feed, DatasetFeed):
        if feed.saved_as is None or not (run_folder / feed.saved_as["file"]).is_file():
            feed.saved_as = write_array_file(run_folder, DATASET, tables)
        dataset = {"fingerprint": feed.fingerprint, "steps": feed.saved_as}
    else:
        arrays |= tables
    scores, seating = session.scores.to_json(), _seating(session)
    data = {
        "timestep": session.timestep,
        "num_envs": session.copies,
        **({"seating": seating, "scores": scores} if seating else scores[0]),
        "recent_infos": session.info_means.to_json(),
        "open_episodes": episodes,
        "dataset": dataset,
    }
    return Snapshot(data, arrays)


def dataset_lanes(data: Mapping[str, Any], arrays: Mapping[str, Any]) -> tuple[Any, int]:
    """For a run on a dataset: each policy's agents, and how many steps the busiest of them has."""
    shares = {name: id_from_json(ids) for name, ids in data.get("seating", {}).items()}
    counts = [array for name, array in arrays.items() if name.endswith("store/count")]
    return shares or {ALONE: NAMELESS}, int(max(map(max, counts)))


def restore_snapshot(
    session: Session, manifest: Mapping[str, Any], arrays: dict[str, Any], action_specs: Any
) -> None:
    """Take the arrays as they were read from the checkpoint that has that manifest."""
    data, feed, first = manifest["session"], session.feed, session.loop.learners[0]
    _check_fit(session, data)
    layout = upgrade.Layout(
        {name: ring.table_dtype for name, ring in first.store.rings.items()},
        first.stats.names,
        list(feed.variables),
        list(by_path("actions", action_specs)),
    )
    try:
        arrays = upgrade.session_arrays(manifest, arrays, layout)
        others = [prefix + part for prefix in _groups(session) for part in ("stats/", "tables/")]
        values = {n: x for n, x in arrays.items() if not n.startswith((*others, _EPISODES))}
        assign_values(_variables(session), values)
        for prefix, group in _groups(session).items():
            group.stats.restore(under(f"{prefix}stats/", arrays))
            tables = under(f"{prefix}tables/", arrays)
            scale = _scale_of_stored_rewards(manifest, group)
            if scale and "postprocessed" in tables:
                tables["postprocessed"] = upgrade.with_rewards_times(tables["postprocessed"], scale)
            # A dataset whose copy is damaged has been stored anew, and brings no tables.
            if group.store is not None and (tables or not data["dataset"]):
                group.store.fill(tables)
            if isinstance(feed, DatasetFeed) and tables and not scale:
                feed.saved_as = data["dataset"]["steps"]
    except DataError as error:
        raise OtherShapesError(
            f"The run's stored steps don't fit its hooks or keys. {error}"
        ) from error
    session.loop.clock.timestep.assign(data["timestep"])
    for group in session.loop.learners:
        owes_updates = not replays(group) and int(group.phase) == UPDATE
        if owes_updates and _scale_of_stored_rewards(manifest, group):
            group.finish_fragment_now()
    session.updated = {name for name, x in session.groups.items() if x.counters.num_grad_updates}
    session.scores.restore(data.get("scores", [data]))
    session.info_means.restore(data.get("recent_infos", {}))
    if obstacle := feed.reopen_episodes(data["open_episodes"], under(_EPISODES, arrays)):
        warn(
            f"New episodes start here, so the run is not exactly as if it had never stopped: "
            f"{obstacle}."
        )


def _scale_of_stored_rewards(manifest: Mapping[str, Any], group: Group | FrozenGroup) -> float:
    """What an older format has divided the results of `postprocess_trajectory` by, or else 0."""
    if isinstance(group, Group) and group.postprocesses and upgrade.scaled_its_rewards(manifest):
        return float(group.experience.scale()) if group.experience.scale else 0.0
    return 0.0


def _check_fit(session: Session, data: Mapping[str, Any]) -> None:
    if data.get("seating") != _seating(session):
        had, has = (each or "one agent" for each in (data.get("seating"), _seating(session)))
        raise CheckpointError(f"The run had {had}, and this environment gives {has}.")
    if data["num_envs"] != session.copies:
        raise OtherShapesError(
            f"The run had {data['num_envs']} environments, and this is {session.copies}. "
            "Pass the same kind of env as it was trained on."
        )
    saved = data["dataset"] and data["dataset"]["fingerprint"]
    given = session.feed.fingerprint if isinstance(session.feed, DatasetFeed) else None
    if saved != given:
        had = "another dataset" if saved else "an environment"
        raise CheckpointError(f"The run was trained on {had}. Pass the same again.")
