"""Opens the session of a live system, in a new run folder or in one that has a policy already."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hookrl.core.base.errors import CheckpointError
from hookrl.core.envs.lanes import Seating
from hookrl.core.live.desk import Desk
from hookrl.core.live.feed import LiveFeed
from hookrl.core.live.journal import Journal
from hookrl.core.loop import wiring
from hookrl.core.loop.carrying import replays
from hookrl.core.loop.loop import Loop
from hookrl.core.ops.variables import assign_values, read_values
from hookrl.core.parts.parts import Parts
from hookrl.core.policy.loading import check_same_hooks
from hookrl.core.policy.saving import describe_policy
from hookrl.core.runs import snapshot
from hookrl.core.runs.plans import Plan, read_plan
from hookrl.core.runs.run_folder import RunFolder
from hookrl.core.runs.session import Session, begin_session, placed, slot_of
from hookrl.core.spaces.agents import NAMELESS
from hookrl.core.storage import run_layout as layout
from hookrl.core.storage import upgrade
from hookrl.core.storage.archive import MANIFEST, array_files, read_arrays, read_manifest, writing
from hookrl.core.teams.roster import ALONE, Roster, save_roster

BEFORE = "before-live"


class LiveFolder(RunFolder):
    """It keeps the journal's files that go on from either of its checkpoints."""

    journal: Journal | None = None
    _needed_from = 0

    def save(self) -> None:
        super().save()
        if self.journal is not None:
            self.journal.drop_before(self._needed_from)
            self._needed_from = self.journal.number

    def save_if_due(self) -> None:
        if self._session.timestep != self._saved_step:
            super().save_if_due()


def _loop(roster: Roster, lanes: int, may_wait: bool) -> tuple[Seating, Loop]:
    seating = Seating({ALONE: NAMELESS}, NAMELESS, lanes)
    clock = wiring.clock_for(roster.parts, seating)
    with placed(roster):
        return seating, wiring.loop_for(roster.parts, [ALONE], seating, clock, may_wait=may_wait)


def live_session(roster: Roster, desk: Desk) -> Session:
    seating, loop = _loop(roster, roster.first.config.num_envs, may_wait=True)
    with placed(roster):
        return begin_session(roster, seating, loop, LiveFeed(loop, desk))


def open_folder(
    roster: Roster, desk: Desk, path: Path, plan: Plan, stack: contextlib.ExitStack
) -> tuple[Session, LiveFolder]:
    """The folder stays locked until `stack` is closed."""
    desk.journal = stack.enter_context(contextlib.closing(Journal(path)))
    if not (layout.is_run(path) or (path / MANIFEST).exists()):
        layout.refuse_used(path)
        session = live_session(roster, desk)
        plan = _from_here(plan, session)
        folder = stack.enter_context(LiveFolder.opened(path, roster, session, plan))
        save_roster(roster, path / BEFORE)
        folder.journal = desk.journal
        return session, folder
    if not layout.is_run(path):
        layout.refuse_run(path)
    stack.enter_context(layout.locked(path))
    session, env = _go_on(roster, desk, path)
    folder = LiveFolder(
        path, roster, session, dataclasses.replace(_from_here(plan, session), **env)
    )
    folder.journal = desk.journal
    folder.save()
    stack.enter_context(folder.continued())
    if (path / MANIFEST).exists():  # `before-live` has that policy now.
        with writing(path):
            for file in [path / MANIFEST, *array_files(path)]:
                if not file.name.startswith(layout.DATASET):
                    file.unlink()
    return session, folder


def _from_here(plan: Plan, session: Session) -> Plan:
    logs = session.logged.fingerprint if session.logged else None
    return dataclasses.replace(
        plan, since=session.timestep, until=session.timestep, demonstrations=logs
    )


def _go_on(roster: Roster, desk: Desk, folder: Path) -> tuple[Session, dict[str, Any]]:
    """With the replay and the logs of a run. Also gives what its plan keeps of the environment."""

    def read(path: Path) -> Any:
        manifest = read_manifest(path)
        groups = {name: read_arrays(path, entry) for name, entry in manifest["arrays"].items()}
        return manifest, groups["policy"], groups.get("session", {})

    if layout.is_run(folder):
        manifest, values, arrays = layout.open_newest(folder, read)
        earlier = read_plan(layout.read_run(folder), folder / layout.RUN_FILE)
        env = {name: getattr(earlier, name) for name in ("env", "env_name", "env_traits")}
    else:
        manifest, values, arrays = read(folder)
        env = {"env": manifest.get("env")}
    data, slot = manifest.get("session"), slot_of(roster)
    was_live = bool(data and any("journal" in each for each in data["open_episodes"] or ()))
    if "team" in manifest or (data and "seating" in data):
        raise CheckpointError(f"{folder} is of many agents. Save one policy elsewhere, for this.")
    _take_weights(roster, folder, manifest, values, was_live)
    if data:
        slot.replays, slot.logged = {}, snapshot.restored_logs(roster, folder, manifest, arrays)
    if data and not was_live:
        _keep_steps(roster, folder, manifest, arrays)
    session = live_session(roster, desk)
    if was_live:
        snapshot.restore_snapshot(session, manifest, arrays, roster.first.codecs.actions.specs)
    else:
        save_roster(roster, folder / BEFORE, {"env": env["env"]})
        Journal(folder).drop_before(math.inf)
    return session, env


def _keep_steps(roster: Roster, folder: Path, manifest: Any, arrays: dict[str, Any]) -> None:
    """A run's dataset becomes its logs, and the steps of its environment stay in replay."""
    data, slot, specs = manifest["session"], slot_of(roster), roster.first.codecs.actions.specs
    if dataset := data["dataset"]:
        arrays |= read_arrays(folder, dataset["steps"]) if dataset["steps"] else {}
        slot.logged = snapshot.empty_dataset(roster, data, arrays)
        (group,) = slot.logged.loop.learners
    else:
        (group,) = _loop(roster, data["num_envs"], may_wait=False)[1].learners
        if not replays(group):
            return
        slot.replays[ALONE] = group
    arrays = snapshot.upgraded_arrays(group, manifest, arrays, specs=specs)
    own = {name: x for name, x in arrays.items() if "/collector/" not in name}
    snapshot.restore_groups({ALONE: group}, manifest, own)


def _has_weights(parts: Parts, values: dict[str, Any]) -> bool:
    own = read_values(parts.state.weights())
    return all(np.array_equal(own[name], values[name]) for name in own.keys() & values.keys())


def _take_weights(roster: Roster, folder: Path, manifest: Any, values: Any, was_live: bool) -> None:
    """A program that starts again may pass the policy that it passed at first, or a new one."""
    parts = roster.first
    if _has_weights(parts, values) and _is_described_as(parts, manifest, ["algorithm"]):
        return check_same_hooks(roster.policies[ALONE], manifest)
    is_first = was_live and not int(parts.counters.num_grad_updates)
    if was_live and not is_first and (folder / BEFORE / MANIFEST).exists():
        first = read_manifest(folder / BEFORE)
        is_first = _has_weights(parts, read_arrays(folder / BEFORE, first["arrays"]["policy"]))
    names = ["algorithm", "hooks", "config", "observation_space", "action_space"]
    if not (is_first and _is_described_as(parts, manifest, names)):
        raise CheckpointError(
            f"{folder} holds another policy. To go on with that one, pass hookrl.load of the "
            "folder, which also takes keys to change. Otherwise choose a new folder."
        )
    values = upgrade.policy_arrays(manifest, values, parts.state.others())
    assign_values(parts.state.variables(), parts.state.completed(values, parts.state.variables()))


def _is_described_as(parts: Parts, manifest: Mapping[str, Any], names: list[str]) -> bool:
    """Whether a policy is described as in a checkpoint under those names, but for its seed."""
    own = json.loads(json.dumps(describe_policy(parts)))
    own["config"]["seed"] = manifest["config"].get("seed")
    return all(own[name] == manifest[name] for name in names)
