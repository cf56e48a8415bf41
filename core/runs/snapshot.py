"""A session as JSON and arrays: all that an exact resume needs beside the policy."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hookrl.core.base.errors import CheckpointError, DamagedCheckpointError, DataError, warn
from hookrl.core.envs.lanes import Seating
from hookrl.core.loop.carrying import replays
from hookrl.core.loop.group import UPDATE, FrozenGroup, Group
from hookrl.core.loop.logged import DatasetFeed, LoggedSteps, PartsFeed
from hookrl.core.loop.wiring import quoted
from hookrl.core.ops.nests import by_path
from hookrl.core.ops.variables import assign_values, prefixed, read_values, under
from hookrl.core.runs.datasets import empty_steps
from hookrl.core.runs.session import Session, placed
from hookrl.core.spaces.agents import NAMELESS, id_from_json, id_to_json
from hookrl.core.storage import upgrade
from hookrl.core.storage.archive import read_arrays, write_array_file
from hookrl.core.storage.run_layout import DATASET
from hookrl.core.teams.roster import ALONE, Roster

_FEED, _EPISODES, _LOGS = "feed/", "episodes/", "logs/"
Groups = Mapping[str, Group | FrozenGroup]


class OtherShapesError(CheckpointError):
    """A run's stored steps have other shapes than its policy and environment now give."""


class Snapshot(NamedTuple):
    """`data` is the `session` of a checkpoint's manifest."""

    data: dict[str, Any]
    arrays: dict[str, Any]


def _prefixed(groups: Groups) -> Groups:
    """By the prefix of their arrays' names."""
    return {f"groups/{quoted(name)}/": group for name, group in groups.items()}


def _variables(groups: Groups) -> dict[str, Any]:
    each = _prefixed(groups).items()
    return {prefix + name: x for prefix, group in each for name, x in group.variables.items()}


def _tables(groups: Groups) -> dict[str, Any]:
    stores = {prefix: group.store for prefix, group in _prefixed(groups).items() if group.store}
    return {f"{n}tables/{k}": x for n, own in stores.items() for k, x in own.tables().items()}


def _seating(seating: Seating) -> Any:
    shares = seating.ids.items()
    return {name: id_to_json(ids) for name, ids in shares} if seating.are_named else None


def _record(logged: LoggedSteps, run_folder: Path | None) -> dict[str, Any]:
    """Its steps are written to the run's folder, unless they are there. They never change."""
    if run_folder and not (logged.saved_as and (run_folder / logged.saved_as["file"]).is_file()):
        logged.saved_as = write_array_file(run_folder, DATASET, _tables(logged.groups))
    steps = logged.saved_as if run_folder else None
    return {"fingerprint": logged.fingerprint, "steps": steps, "rows": logged.rows}


def take_snapshot(session: Session, run_folder: Path) -> Snapshot:
    feed, dataset, more = session.feed, None, {}
    episodes, actions = feed.open_episodes()
    arrays = read_values(prefixed(_FEED, feed.variables) | _variables(session.groups))
    arrays |= prefixed(_EPISODES, actions)
    for prefix, group in _prefixed(session.groups).items():
        arrays |= prefixed(f"{prefix}stats/", group.stats.values())
    if isinstance(feed, DatasetFeed):
        dataset = _record(feed.logged, None if isinstance(feed, PartsFeed) else run_folder)
    if not (dataset and dataset["steps"]):
        arrays |= _tables(session.groups)
    if logged := session.logged:
        more["logs"] = _record(logged, run_folder) | {"seating": _seating(logged.seating)}
        arrays |= prefixed(_LOGS, read_values(_variables(logged.groups)))
    scores, seating = session.scores.to_json(), _seating(session.seating)
    data = {
        "timestep": session.timestep,
        "num_envs": session.copies,
        **({"seating": seating, "scores": scores} if seating else scores[0]),
        "recent_infos": session.info_means.to_json(),
        "open_episodes": episodes,
        "dataset": dataset,
        **more,
    }
    return Snapshot(data, arrays)


def empty_dataset(roster: Roster, data: Mapping[str, Any], arrays: Any) -> LoggedSteps:
    """With room for the steps of a run on a dataset, whose session has that `data`."""
    counts = [array for name, array in arrays.items() if name.endswith("store/count")]
    record = {"rows": int(max(map(max, counts))), "seating": data.get("seating")} | data["dataset"]
    return _empty(roster, record)


def _empty(roster: Roster, record: Mapping[str, Any]) -> LoggedSteps:
    shares = {name: id_from_json(ids) for name, ids in (record["seating"] or {}).items()}
    with placed(roster):
        return empty_steps(
            roster, shares or {ALONE: NAMELESS}, record["fingerprint"], record["rows"]
        )


def restored_logs(
    roster: Roster, folder: Path, manifest: Mapping[str, Any], arrays: dict[str, Any]
) -> LoggedSteps | None:
    """Those that a run in a folder has replayed beside its own steps, if any."""
    if not (record := manifest["session"].get("logs")):
        return None
    try:
        tables = read_arrays(folder, record["steps"])
    except DamagedCheckpointError as error:
        raise CheckpointError(
            f"{error} That was the copy of its demonstrations. Start a new run from its weights, "
            "with hookrl.load or train --init-from, and give them again."
        ) from None
    logged = _empty(roster, record)
    restore_groups(logged.groups, manifest, under(_LOGS, arrays) | tables)
    logged.saved_as = record["steps"]
    return logged


def upgraded_arrays(
    group: Group,
    manifest: Mapping[str, Any],
    arrays: dict[str, Any],
    feed: Any = (),
    specs: Any = (),
) -> dict[str, Any]:
    """A checkpoint's arrays under today's names. `specs` are those of the actions."""
    tables = {name: ring.table_dtype for name, ring in group.store.rings.items()}
    layout = upgrade.Layout(tables, group.stats.names, list(feed), list(by_path("actions", specs)))
    with _as_other_shapes():
        return upgrade.session_arrays(manifest, arrays, layout)


@contextlib.contextmanager
def _as_other_shapes() -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise OtherShapesError(
            f"The run's stored steps don't fit its hooks or keys. {error}"
        ) from error


def restore_groups(groups: Groups, manifest: Mapping[str, Any], arrays: dict[str, Any]) -> None:
    """Their variables, their stats and their stored steps."""
    others = tuple(prefix + part for prefix in _prefixed(groups) for part in ("stats/", "tables/"))
    values = {
        n: x for n, x in arrays.items() if n.startswith("groups/") and not n.startswith(others)
    }
    with _as_other_shapes():
        assign_values(_variables(groups), values)
        for prefix, group in _prefixed(groups).items():
            group.stats.restore(under(f"{prefix}stats/", arrays))
            tables = under(f"{prefix}tables/", arrays)
            scale = _scale_of_stored_rewards(manifest, group)
            if scale and "postprocessed" in tables:
                tables["postprocessed"] = upgrade.with_rewards_times(tables["postprocessed"], scale)
            # A dataset whose copy is damaged has been stored anew, and brings no tables.
            if group.store is not None and (tables or not manifest["session"]["dataset"]):
                group.store.fill(tables)


def restore_snapshot(
    session: Session, manifest: Mapping[str, Any], arrays: dict[str, Any], action_specs: Any
) -> None:
    """Take the arrays as they were read from the checkpoint that has that manifest."""
    data, feed, learners = manifest["session"], session.feed, session.loop.learners
    _check_fit(session, data)
    arrays = upgraded_arrays(learners[0], manifest, arrays, feed.variables, action_specs)
    with _as_other_shapes():
        assign_values(prefixed(_FEED, feed.variables), prefixed(_FEED, under(_FEED, arrays)))
    restore_groups(session.groups, manifest, arrays)
    is_rescaled = any(_scale_of_stored_rewards(manifest, group) for group in learners)
    if isinstance(feed, DatasetFeed) and any("/tables/" in x for x in arrays) and not is_rescaled:
        feed.logged.saved_as = data["dataset"]["steps"]
    session.loop.clock.timestep.assign(data["timestep"])
    for group in learners:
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
    if data.get("seating") != _seating(session.seating):
        had, has = (
            each or "one agent" for each in (data.get("seating"), _seating(session.seating))
        )
        raise CheckpointError(f"The run had {had}, and this environment gives {has}.")
    if data["num_envs"] != session.copies:
        raise OtherShapesError(
            f"The run had {data['num_envs']} environments, and this is {session.copies}. "
            "Pass the same kind of env as it was trained on."
        )
    saved = data["dataset"] and data["dataset"]["fingerprint"]
    given = session.feed.logged.fingerprint if isinstance(session.feed, DatasetFeed) else None
    if saved != given:
        had = "another dataset" if saved else "an environment"
        raise CheckpointError(f"The run was trained on {had}. Pass the same again.")
