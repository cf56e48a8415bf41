"""`resume`: carries a run on from its newest checkpoint that is whole."""

import contextlib
import dataclasses
import secrets
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hookrl.core.base import run_layout as layout
from hookrl.core.base.archive import read_arrays, read_manifest, writing
from hookrl.core.base.env_ids.ids import code_refused, flags_for, record_env, recorded_env
from hookrl.core.base.errors import CheckpointError, ConfigError, DamagedCheckpointError, warn
from hookrl.core.config.coerce import whole_number
from hookrl.core.config.options import dotted
from hookrl.core.datasets.files import open_dataset
from hookrl.core.ops.values import preserved
from hookrl.core.policy.policy import Policy, internals_of
from hookrl.core.policy.restoring.loading import check_same_hooks
from hookrl.core.runs.lock import locked
from hookrl.core.runs.open_session import open_empty_dataset_session, open_session
from hookrl.core.runs.plans import Plan, read_plan, warn_of_edits
from hookrl.core.runs.run_folder import RunFolder
from hookrl.core.runs.snapshot import OtherShapesError, dataset_rows, restore_snapshot
from hookrl.core.runs.train_call import TrainCall, TrainResult
from hookrl.core.teams.team import Team, roster_of

# The engine's keys that can change the shapes of a run's stored steps.
_SHAPE_KEYS = (
    *("num_envs", "num_env_runners", "rollout_fragment_length", "num_epochs", "minibatch_size"),
    *("capacity", "prioritized_replay", "replay_burn_in", "max_seq_len"),
)


def resume_run(
    folder: Path,
    steps: int | None,
    env: Any,
    eval_env: Any,
    progress: bool,
    load_policy: Callable[[Path], Policy | Team],
    changes: Mapping[str, Any] | None = None,
) -> TrainResult:
    """`changes` has the keys that `load_policy` changes."""
    run = layout.read_run(folder)
    saved = read_plan(run, folder / layout.RUN_FILE)
    env, eval_env = _environments(saved, folder, env, eval_env)
    until = saved.until if steps is None else whole_number(steps, "steps", 0)

    def load(path: Path) -> Any:
        manifest = read_manifest(path)
        arrays = read_arrays(path, manifest["arrays"]["session"])
        return path, manifest, arrays, load_policy(path)

    with locked(folder):
        path, manifest, arrays, policy = layout.open_checkpoint(folder, load)
        roster, reached = roster_of(policy), manifest["session"]["timestep"]
        internals = internals_of(roster.first)
        for each, described in zip(
            roster.policies.values(), layout.policies_in(manifest), strict=True
        ):
            check_same_hooks(each, described)
        if steps is not None and until < reached:
            raise ConfigError(
                f"The run is already at step {reached:,}, and steps is the total "
                f"to reach, so it cannot be {until:,}."
            )
        warn_of_edits(run, manifest, folder / layout.RUN_FILE)
        dataset = manifest["session"]["dataset"]
        arrays |= _kept_steps(folder, dataset, env)
        if dataset and env is None:
            session = open_empty_dataset_session(
                roster.first, dataset["fingerprint"], dataset_rows(arrays)
            )
        else:
            with preserved(internals.agent.state.variables()):  # A dataset moves the normalisers.
                session = open_session(roster, env)
        with roster.uncounted(), _blaming(changes):
            restore_snapshot(session, manifest, arrays, internals.agent.codecs.actions.specs)
        _set_later_ones_aside(folder, path)
        plan = _in_environments(saved, env, eval_env, session.example_env)
        plan = dataclasses.replace(plan, until=until)
        run_folder = RunFolder(folder, roster, session, plan)
        if changes:
            run_folder.save()  # Only a checkpoint keeps them.
        if eval_env is None and (plan.eval_env_name or not session.makes_copies):
            plan = dataclasses.replace(plan, eval_every=0)
        was_due = saved.reports_at(reached, session.copies)
        call = TrainCall(policy, session, plan, env if eval_env is None else eval_env, progress)
        return call.run(run_folder.continued(), may_owe_report=was_due and int(path.name) > 0)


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

    A run on a dataset has its own copy, and so needs nothing to train on.
    """
    if plan.dataset is None:
        if isinstance(env, str) and plan.env and plan.env.get("wrappers"):
            raise code_refused(folder, flags_for(plan.env))  # An id cannot bring them.
        env = recorded_env(plan.env, folder) if env is None else env
    else:
        env = None if env is None else open_dataset(env)
        if eval_env is None and plan.env is not None:
            eval_env = recorded_env(plan.env, folder)
    if eval_env is None and plan.eval_env and not flags_for(plan.eval_env):
        eval_env = recorded_env(plan.eval_env, folder)
    if eval_env is None and plan.eval_env_name and plan.eval_every:
        warn(
            f"The run was evaluated in {plan.eval_env_name}, which cannot be made from its folder, "
            "so it goes on without evaluations, and best/ stays as it is. Pass eval_env= again."
        )
    return env, eval_env


def _in_environments(saved: Plan, env: Any, eval_env: Any, made: Any) -> Plan:
    """The plan with the environments that the run has now."""
    plan = saved.in_environments(env, eval_env, made)
    if plan.dataset is not None:
        dataset = plan.dataset if env is None else env.record()
        return dataclasses.replace(plan, dataset=dataset, env=record_env(eval_env))
    if saved.env_name not in (None, plan.env_name):
        warn(
            f"The run was trained in {saved.env_name}, and goes on in {plan.env_name}. If that is "
            "another environment, its replay and its metrics now mix the two."
        )
    return dataclasses.replace(plan, env=record_env(env) or plan.env)


def _set_later_ones_aside(folder: Path, loaded: Path) -> None:
    """The checkpoints after the one that was loaded are damaged."""
    with writing(folder):
        for path in layout.checkpoints(folder):
            if int(path.name) > int(loaded.name):
                path.rename(path.with_name(f"damaged-{path.name}-{secrets.token_hex(2)}"))
