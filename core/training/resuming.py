"""`resume`: carries a run on from its newest checkpoint that is whole."""

import dataclasses
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hookrl.core.base import run_layout as layout
from hookrl.core.base.archive import read_arrays, read_manifest, writing
from hookrl.core.base.coerce import whole_number
from hookrl.core.base.env_ids import record_env, recorded_env
from hookrl.core.base.errors import CheckpointError, ConfigError
from hookrl.core.data.dataset_files import open_dataset
from hookrl.core.graph.state import preserved
from hookrl.core.policy import checkpoint
from hookrl.core.training.run_folder import Plan, RunFolder, lock
from hookrl.core.training.running import Running, TrainResult
from hookrl.core.training.sessions import open_session
from hookrl.core.training.snapshot import restore_snapshot


def resume(
    folder: Path,
    steps: int | None,
    env: Any,
    eval_env: Any,
    hooks: Sequence[Any],
    progress: bool,
    resolver: Any,
) -> TrainResult:
    run = layout.read_run(folder)
    run.setdefault("dataset", None)
    try:
        plan = Plan(**{field.name: run[field.name] for field in dataclasses.fields(Plan)})
    except KeyError as error:
        raise CheckpointError(f"{folder / layout.RUN_FILE} is damaged: it lacks {error}.") from None
    if plan.dataset is None:
        env = recorded_env(plan.env, folder) if env is None else env
        plan = dataclasses.replace(plan, env=record_env(env) or plan.env)
    else:
        if env is None and plan.dataset["path"] is None:
            raise ConfigError(f"{folder} was trained on arrays in memory. Pass them again as env=.")
        env = open_dataset(plan.dataset["path"] if env is None else env)
        if eval_env is None and plan.env is not None:
            eval_env = recorded_env(plan.env, folder)
        plan = dataclasses.replace(plan, env=record_env(eval_env), dataset=env.record())
    until = plan.until if steps is None else whole_number(steps, "steps", 0)

    def load(path: Path) -> Any:
        manifest = read_manifest(path)
        arrays = read_arrays(path, manifest, "session")
        return path, manifest, arrays, checkpoint.load(path, hooks, resolver)

    with lock(folder):
        path, manifest, arrays, policy = layout.open_checkpoint(folder, load)
        if len(policy._hook_records) != len(manifest["hooks"]):
            raise CheckpointError(
                "A run is resumed with the hooks that it had. To add one, use hookrl.load and "
                "train into a new folder."
            )
        if steps is not None and until < policy.global_timestep:
            raise ConfigError(
                f"The run is already at step {policy.global_timestep:,}, and steps is the total "
                f"to reach, so it cannot be {until:,}."
            )
        with preserved(policy._engine.state.variables()):  # Storing a dataset moves normalisers.
            session = open_session(policy, env)
        restore_snapshot(policy._engine, session, manifest["session"], arrays)
        del arrays
        with writing(folder):
            for damaged in layout.checkpoints(folder):
                if int(damaged.name) > int(path.name):
                    damaged.rename(
                        damaged.with_name(f"damaged-{damaged.name}-{secrets.token_hex(2)}")
                    )
        plan = dataclasses.replace(plan, until=until)
        continued = RunFolder(folder, policy, plan).continued()
        if eval_env is None and not session.makes_copies:
            plan = dataclasses.replace(plan, eval_every=0)
        return Running(policy, plan, env if eval_env is None else eval_env, progress).run(continued)
