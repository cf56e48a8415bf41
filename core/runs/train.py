"""`train`: checks its arguments, and opens what a run needs."""

import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hookrl.core.base import run_layout
from hookrl.core.base.errors import ConfigError
from hookrl.core.config.coerce import coerce, whole_number
from hookrl.core.datasets.files import is_dataset, open_dataset
from hookrl.core.policy.policy import Policy
from hookrl.core.runs.open_session import open_session
from hookrl.core.runs.plans import Plan
from hookrl.core.runs.run_folder import RunFolder
from hookrl.core.runs.session import slot_of
from hookrl.core.runs.spent_rates import refuse_spent_rates
from hookrl.core.runs.train_call import TrainCall, TrainResult, refuse_missing_secrets
from hookrl.core.teams.team import Team, roster_of

_REPORTS, _LONGEST_REPORT, _EVALUATIONS = 50, 10_000, 10


def train(
    policy: Policy | Team,
    env: Any,
    steps: int,
    *,
    out: str | os.PathLike[str] | None = None,
    progress: bool = False,
    report_every: int | None = None,
    eval_env: Any = None,
    eval_every: int | None = None,
    eval_episodes: int = 5,
    eval_max_episode_steps: int | None = None,
    checkpoint_seconds: float | None = None,
    info_keys: Sequence[str] = (),
) -> TrainResult:
    """Train for `steps` more environment steps, rounded up to a whole step of all copies.

    A second call goes on from the first; with the same id or factory, in the same episodes.
    Ctrl-C raises `KeyboardInterrupt` at a point from which the policy can be saved or trained on.

    Args:
        policy: the policy or the team to train. All agents share a policy that is given alone.
        env: an id, an `Env`, a `VectorEnv`, a `TensorEnv`, a PettingZoo environment, or a function
            that makes one. Or a dataset: a dict of arrays, a data frame, a `MinariDataset`, the
            path of an `.npz`, CSV or Parquet file or of a Minari folder, or what `read_dataset`
            gives.
        steps: how many steps, each of which is one turn if agents take turns. On a dataset, how
            many updates.
        out: a run folder for metrics and checkpoints: a new one, or this policy's own.
        progress: whether to print the execution mode and the progress.
        report_every: steps between reports, at which the `on_*` hooks run. Default: a fiftieth of
            `steps`, and at most 10,000.
        eval_env: where to evaluate. Default: new copies of `env`, if that is an id or a factory.
        eval_every: steps between evaluations, or 0 for none. Default: a tenth of `steps` if there
            is an `out` or an `eval_env`.
        eval_episodes: episodes in each evaluation.
        eval_max_episode_steps: `evaluate`'s `max_episode_steps`, for those episodes.
        checkpoint_seconds: seconds between checkpoints. Default: 60, or more if they are slow.
        info_keys: keys of `info` whose value at an episode's last step is logged, as
            `episode_<key>_mean` and `eval_<key>_mean`. `is_success` is logged without asking.
    """
    roster = roster_of(policy)
    steps = whole_number(steps, "steps", 0)
    if report_every is None:
        report_every = max(1, min(math.ceil(steps / _REPORTS), _LONGEST_REPORT))
    checkpoint_seconds = coerce(checkpoint_seconds, float | None, "checkpoint_seconds")
    if checkpoint_seconds is not None and (out is None or checkpoint_seconds < 0):
        raise ConfigError("checkpoint_seconds must be at least 0, and needs a run folder (out).")
    if eval_max_episode_steps is not None:
        eval_max_episode_steps = whole_number(eval_max_episode_steps, "eval_max_episode_steps", 1)
    info_keys = coerce(info_keys, tuple[str, ...], "info_keys")
    if taken := {"return", "len"}.intersection(info_keys):
        raise ConfigError(f"info_keys has {taken.pop()!r}, whose metric is one of hookrl's own.")
    if out is not None and slot_of(roster).checkpoint_id is None:
        run_layout.refuse_used(Path(out))
    refuse_missing_secrets(roster)
    dataset = open_dataset(env) if is_dataset(env) else None
    if slot_of(roster).session is None:
        for name in roster.trained:
            counters = roster.internals[name].agent.counters
            counters.planned.assign(int(counters.timestep) + steps)
    session = open_session(roster, dataset or env)
    refuse_spent_rates(roster, session, session.timestep + steps)
    if eval_every is None:
        wanted = eval_env is not None or (out is not None and session.makes_copies)
        eval_every = math.ceil(steps / _EVALUATIONS) if wanted else 0
    elif eval_every and eval_env is None and not session.makes_copies:
        raise ConfigError("eval_every needs an eval_env, or an id or a factory to make copies of.")
    if info_keys and dataset and not eval_every:
        raise ConfigError("On a dataset, info_keys needs evaluations: give an eval_env.")
    plan = Plan(
        session.timestep + steps,
        whole_number(report_every, "report_every", 1),
        whole_number(eval_every, "eval_every", 0),
        whole_number(eval_episodes, "eval_episodes", 1),
        checkpoint_seconds,
        env=None,
        dataset=dataset.record() if dataset else None,
        info_keys=tuple(info_keys),
        eval_max_episode_steps=eval_max_episode_steps,
        since=session.timestep,
    )
    folder: Any = contextlib.nullcontext()
    if out is not None:
        plan = plan.in_environments(env, eval_env, session.example_env)
        folder = RunFolder.opened(Path(out), roster, session, plan)
    return TrainCall(policy, session, plan, env if eval_env is None else eval_env, progress).run(
        folder
    )
