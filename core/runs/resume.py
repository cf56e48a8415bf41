"""`resume`: carries a run on from its newest checkpoint that is whole."""

import contextlib
import dataclasses
import json
import secrets
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hookrl.core.base.errors import (
    CheckpointError,
    ConfigError,
    DamagedCheckpointError,
    shell_word,
    warn,
)
from hookrl.core.config.options import dotted, merge, nest_dotted
from hookrl.core.config.values import whole_number
from hookrl.core.datasets.files import open_dataset, reopen_large
from hookrl.core.envs.ids import asking_again, flags_for, record_env, recorded_env
from hookrl.core.envs.names import certainly_differ
from hookrl.core.loop.logged import DatasetFeed
from hookrl.core.policy.loading import changed_arguments, check_same_hooks
from hookrl.core.policy.policy import Policy
from hookrl.core.runs.plans import Plan, edits_of, read_plan
from hookrl.core.runs.run_folder import RunFolder
from hookrl.core.runs.session import begin_session, open_session, slot_of
from hookrl.core.runs.snapshot import (
    OtherShapesError,
    empty_dataset,
    restore_snapshot,
    restored_logs,
)
from hookrl.core.runs.spent_rates import refuse_spent_rates, stretched_schedules
from hookrl.core.runs.train import TrainCall, TrainResult, refuse_missing_secrets
from hookrl.core.storage import run_layout as layout
from hookrl.core.storage.archive import MANIFEST, read_arrays, read_manifest, writing
from hookrl.core.teams.roster import Roster, describe_roster
from hookrl.core.teams.team import Team, roster_of

# The engine's keys that can change the shapes of a run's stored steps.
_SHAPE_KEYS = (
    *("num_envs", "num_env_runners", "rollout_fragment_length", "num_epochs", "minibatch_size"),
    *("capacity", "prioritized_replay", "replay_burn_in", "max_seq_len"),
    *("max_items", "max_edges"),
)


def resume_run(
    folder: Path,
    load_policy: Callable[[Path, Mapping[str, Any] | None], Policy | Team],
    changes: Mapping[str, Any] | None,
    *,
    steps: int | None,
    env: Any,
    eval_env: Any,
    eval_every: int | None,
    change_env: bool,
    change_hooks: bool,
    progress: bool,
) -> TrainResult:
    """`load_policy` takes a checkpoint and the keys to change."""
    run = layout.read_run(folder)
    saved = read_plan(run, folder / layout.RUN_FILE)
    if saved.is_live:
        raise CheckpointError(
            f"{folder} has learnt from a live system. Go on with hookrl.Live, or with: hookrl "
            f"serve {shell_word(folder)} --learn. To train it otherwise, use hookrl.load or "
            "--init-from."
        )
    if eval_every is not None:
        saved = dataclasses.replace(saved, eval_every=whole_number(eval_every, "eval_every", 0))
    env, eval_env = _environments(saved, folder, env, eval_env)
    until = saved.until if steps is None else whole_number(steps, "steps", 0)

    def load(path: Path) -> Any:
        manifest = read_manifest(path)
        arrays = read_arrays(path, manifest["arrays"]["session"])
        return path, manifest, arrays, load_policy(path, changes)

    with layout.locked(folder):
        path, manifest, arrays, policy = layout.open_checkpoint(folder, load)
        roster, reached = roster_of(policy), manifest["session"]["timestep"]
        other_arguments = []
        for each, described in zip(
            roster.policies.values(), layout.policies_in(manifest), strict=True
        ):
            check_same_hooks(each, described)
            other_arguments += changed_arguments(each, described)
        if other_arguments and not change_hooks:
            raise CheckpointError(
                f"In this run, {'; '.join(other_arguments)}. Pass the hook as it was. If you want "
                "the change, add change_hooks=True or --change-hooks."
            )
        refuse_missing_secrets(roster)
        if steps is not None and until < reached:
            raise ConfigError(
                f"The run is already at step {reached:,}, and steps is the total "
                f"to reach, so it cannot be {until:,}."
            )
        _refuse_edits(run, folder, path, roster)
        planned = manifest.get("until", saved.until)
        if longer := stretched_schedules(roster, manifest, planned, until):
            changes = merge(nest_dotted(changes or {}), longer)
            roster = roster_of(policy := load_policy(path, changes))
        dataset = manifest["session"]["dataset"]
        arrays |= _kept_steps(folder, dataset, env)
        if dataset and env is None:
            logged = empty_dataset(roster, manifest["session"], arrays)
            session = begin_session(roster, logged.seating, logged.loop, DatasetFeed(logged))
        else:
            slot_of(roster).logged = restored_logs(roster, folder, manifest, arrays)
            with roster.preserved():  # A dataset moves the statistics.
                session = open_session(roster, env)
        with roster.training(), _blaming(changes):
            plan = _in_environments(saved, env, eval_env, session.example_env, change_env)
            restore_snapshot(session, manifest, arrays, roster.first.codecs.actions.specs)
        if until > planned:
            refuse_spent_rates(roster, session, until)
        if eval_env is None and plan.eval_every:
            eval_env = env if session.makes_copies else _recorded_for_evaluations(plan, folder)
        _set_later_ones_aside(folder, path)
        plan = dataclasses.replace(plan, until=until)
        run_folder = RunFolder(folder, roster, session, plan)
        if changes or other_arguments:
            run_folder.save()  # Only a checkpoint keeps them.
        if longer and progress:
            print(f"stretched to the run's new length: {', '.join(dotted(longer))}", flush=True)
        was_due = saved.reports_at(reached, session.copies)
        call = TrainCall(policy, session, plan, eval_env, progress)
        return call.run(run_folder.continued(), may_owe_report=was_due and int(path.name) > 0)


def _refuse_edits(run: Mapping[str, Any], folder: Path, loaded: Path, roster: Roster) -> None:
    """The policy comes from the checkpoint, and `run.json` is then written anew.

    A kill can leave it one checkpoint behind, and damage can leave it ahead of the one loaded.
    """
    described, paths = [], layout.checkpoints(folder)
    for path in reversed(paths):
        with contextlib.suppress(DamagedCheckpointError):
            described += [read_manifest(path)] if (path / MANIFEST).exists() else []
    file, now = folder / layout.RUN_FILE, json.loads(json.dumps(describe_roster(roster)))
    if loaded != paths[-1]:
        if lost := edits_of(run, [now]):
            warn(f"The run goes on with the keys of {loaded}. In {file}, {'; '.join(lost)}.")
    elif edits := edits_of(run, [*described, now]):
        raise CheckpointError(
            f"{file} has changes that cannot apply, as the policy comes from the checkpoint: "
            f"{'; '.join(edits)}. Undo them. To change a key, use resume --set, or config=."
        )


@contextlib.contextmanager
def _blaming(changes: Mapping[str, Any] | None) -> Iterator[None]:
    """Name the changed keys if the stored steps no longer fit."""
    try:
        yield
    except OtherShapesError as error:
        if not changes:
            raise
        keys = list(dotted(changes))
        blamed = " or ".join([key for key in keys if key.endswith(_SHAPE_KEYS)] or keys)
        raise ConfigError(
            f"{blamed} cannot be changed in a run, as its stored steps would not fit. {error} "
            "Start a new run from its weights, with hookrl.load or train --init-from."
        ) from None


def _kept_steps(folder: Path, dataset: Mapping[str, Any] | None, given: Any) -> dict[str, Any]:
    """The run's copy of its dataset, unless that is damaged and the dataset is given again."""
    if not (dataset and dataset["steps"]):
        return {}
    try:
        return read_arrays(folder, dataset["steps"])
    except DamagedCheckpointError as error:
        if given is None:
            raise CheckpointError(
                f"{error} Give the dataset again, with --dataset or env=."
            ) from None
        warn(f"{error} The dataset that was given takes its place.")
        return {}


def _environments(plan: Plan, folder: Path, env: Any, eval_env: Any) -> tuple[Any, Any]:
    """What to train on and where to evaluate: as given, or else as the run records it.

    A run on a dataset has its own copy, unless that is large, and so needs nothing to train on.
    """
    if plan.dataset is None:
        if isinstance(env, str) and plan.env and plan.env.get("wrappers"):
            raise asking_again(folder, flags_for(plan.env))  # An id cannot bring them.
        env = recorded_env(plan.env, folder) if env is None else env
    elif env is not None:
        env = open_dataset(env)
    elif "in_parts" in plan.dataset:
        env = reopen_large(plan.dataset)
    if eval_env is None and plan.eval_every and (plan.eval_env_name or plan.dataset):
        eval_env = _recorded_for_evaluations(plan, folder)
    return env, eval_env


def _recorded_for_evaluations(plan: Plan, folder: Path) -> Any:
    record = plan.eval_env if plan.eval_env_name else plan.env
    if record is None:
        raise CheckpointError(
            f"The run is evaluated in {plan.eval_env_name or plan.env_name or 'an environment'}, "
            "which cannot be made from its folder. Pass it again, as eval_env= or --eval-env. To "
            "go on without evaluations, pass eval_every=0 or --eval-every 0."
        )
    if flags := flags_for(record, "--eval-env"):
        raise asking_again(folder, flags, "eval_env")
    return recorded_env(record, folder)


def _in_environments(saved: Plan, env: Any, eval_env: Any, made: Any, may_change: bool) -> Plan:
    """The plan with the environments that the run has now."""
    plan = saved.in_environments(env, eval_env, made)
    if plan.dataset is not None:
        return plan if env is None else dataclasses.replace(plan, dataset=env.record())
    if not certainly_differ(saved.trained_in, plan.trained_in):
        return plan
    if not may_change:
        raise CheckpointError(
            f"The run was trained in {saved.env_name}, and this is {plan.env_name}, so its replay "
            "and its metrics would mix the two. Pass the environment as it was. If you want the "
            "change, add change_env=True or --change-env."
        )
    return plan if record_env(env) else dataclasses.replace(plan, env=None)


def _set_later_ones_aside(folder: Path, loaded: Path) -> None:
    """The checkpoints after the one that was loaded are damaged."""
    with writing(folder):
        for path in layout.checkpoints(folder):
            if int(path.name) > int(loaded.name):
                path.rename(path.with_name(f"damaged-{path.name}-{secrets.token_hex(2)}"))
