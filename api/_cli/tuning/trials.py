"""Trains one trial, or the winner on a new seed. These run in the workers."""

import argparse
import math
from pathlib import Path
from typing import Any

import hookrl
from hookrl._cli import building, training
from hookrl._cli.tuning import space as spaces
from hookrl._cli.tuning import study as studies
from hookrl.core.base.errors import ConfigError, did_you_mean


class Pruner:
    """Tells Optuna how a trial goes, and ends its training if Optuna says so."""

    def __init__(self, trial: Any, metric: str, period: int) -> None:
        self._trial, self._metric, self._period = trial, metric, period
        self._stage, self.has_pruned = 0, False

    def __reduce__(self) -> tuple[Any, ...]:
        return Pruner, (None, self._metric, self._period)  # A runner makes no reports.

    @hookrl.hookimpl
    def on_train_result(self, policy: Any, result: dict[str, Any]) -> None:
        stage, value = result["timestep"] // self._period, result.get(self._metric, math.nan)
        if self._stage < stage < studies.STAGES and not math.isnan(value):
            self._stage = stage
            self._trial.report(value, stage)
            self.has_pruned = self._trial.should_prune()
        if self.has_pruned:
            policy.request_stop()


def _period(steps: int) -> int:
    return math.ceil(steps / studies.STAGES)


def run_trial(arguments: argparse.Namespace, space: spaces.Space, task: int) -> int:
    """Returns its number. After an exception it is still running, for the caller to fail."""
    study = studies.join_study(arguments.out, seed=(arguments.seed * 100_003 + task) % 2**32)
    trial = study.ask()
    trial.set_user_attr(studies.TASK, task)
    keys = {**spaces.suggest(space, trial), "seed": arguments.seed + trial.number}
    pruner = Pruner(trial, arguments.metric, _period(arguments.steps))
    score = _train(arguments, keys, None, (pruner,))
    if pruner.has_pruned:
        study.tell(trial, state=studies.import_optuna().trial.TrialState.PRUNED)
    else:
        study.tell(trial, score)
    return int(trial.number)


def run_winner(
    arguments: argparse.Namespace, keys: dict[str, Any], folder: Path, seed: int
) -> float:
    return _train(arguments, {**keys, "seed": seed}, folder / f"seed-{seed}", ())


def _train(
    arguments: argparse.Namespace, keys: dict[str, Any], out: Path | None, hooks: tuple[Any, ...]
) -> float:
    built = building.build(arguments, keys, arguments.steps, hooks)
    is_evaluated = training.eval_env_of(arguments, built) is not None
    last = training.train(
        arguments,
        built,
        out,
        eval_every=_period(built.steps) if is_evaluated else 0,
        eval_episodes=arguments.eval_episodes,
    ).metrics[-1]
    if arguments.metric not in last:
        hint = did_you_mean(arguments.metric, last)
        raise ConfigError(f"The runs have no metric {arguments.metric}.{hint}", "--metric")
    if not math.isfinite(last[arguments.metric]):
        raise hookrl.HookRLError(f"Its {arguments.metric} is {last[arguments.metric]}.")
    return float(last[arguments.metric])
