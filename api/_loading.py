"""`load` and `resume`, which join checkpoints to the registry."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hookrl.core.base.errors import warn
from hookrl.core.policy.loading import changed_arguments
from hookrl.core.runs.resume import resume_run
from hookrl.core.runs.train import TrainResult
from hookrl.core.storage.archive import read_manifest
from hookrl.core.storage.run_layout import open_checkpoint, policies_in
from hookrl.core.teams.team import load_checkpoint, roster_of
from hookrl.registry.policies import Resolver


def load(
    path: str | os.PathLike[str],
    hooks: Sequence[Any] | Mapping[str, Sequence[Any]] = (),
    *,
    best: bool = False,
    existing_model: Any = None,
    config: Mapping[str, Any] | None = None,
) -> Any:
    """The `Policy` or `Team` that `save` wrote; or, from a run folder, its latest or its `best`.

    Installed extensions come back by name. Any other hook must be passed again, since no code is
    ever taken from the folder. So must an `existing_model` that no policy made, which then gets the
    saved weights. For a team, `hooks` may also be a dict of lists by policy, and `existing_model`
    is a dict of models. A callback, which has only `on_*` hooks, may be left out. A tracker,
    such as `mlflow`, comes back only if `hooks` or `config` names it.

    `config` has keys to change, under which the policy keeps its weights. A key that would change
    a shape is refused. In a team, `"lr"` is changed in every policy, and `"scout.lr"` only in the
    policy named `scout`.
    """

    def load_policy(folder: Path) -> Any:
        loaded = load_checkpoint(folder, hooks, Resolver(), existing_model, config)
        pairs = zip(
            roster_of(loaded).policies.values(), policies_in(read_manifest(folder)), strict=True
        )
        if phrases := [phrase for pair in pairs for phrase in changed_arguments(*pair)]:
            warn(f"The hooks are not as they were saved: {'; '.join(phrases)}.")
        return loaded

    return open_checkpoint(Path(path), load_policy, best)


def resume(
    path: str | os.PathLike[str],
    steps: int | None = None,
    *,
    env: Any = None,
    eval_env: Any = None,
    eval_every: int | None = None,
    change_env: bool = False,
    change_hooks: bool = False,
    hooks: Sequence[Any] | Mapping[str, Sequence[Any]] = (),
    progress: bool = False,
    existing_model: Any = None,
    config: Mapping[str, Any] | None = None,
) -> TrainResult:
    """Carry on a run from its latest checkpoint, with its replay buffer and its open episodes.

    Args:
        path: the run folder.
        steps: the total to reach. Default: what the run was started for. A learning rate that
            would fall to 0 before then is stretched, with any schedule that falls to 0 with it.
        env: the environment or dataset, unless the run had a registered id or a dataset's path.
        eval_env: the run's `eval_env`, unless that was a registered id.
        eval_every: steps between evaluations from here on, or 0 for none. Default: the run's.
        change_env: whether `env` may be another environment than the run was trained in.
        change_hooks: whether a hook may have other arguments than it had.
        hooks: the run's hooks that are not installed extensions, and its trackers.
        progress: as in `train`.
        existing_model: as in `load`.
        config: keys to change from here on, as in `load`. One that would change the shape of the
            stored steps, such as `num_envs`, is refused too.
    """

    def load_policy(folder: Path, changes: Mapping[str, Any] | None) -> Any:
        return load_checkpoint(folder, hooks, Resolver(), existing_model, changes)

    return resume_run(
        Path(path),
        load_policy,
        config,
        steps=steps,
        env=env,
        eval_env=eval_env,
        eval_every=eval_every,
        change_env=change_env,
        change_hooks=change_hooks,
        progress=progress,
    )
