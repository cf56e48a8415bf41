"""Writes the best trial's config, and scores it again on seeds that had no part in choosing it."""

import argparse
import functools
import shutil
from pathlib import Path
from typing import Any

from hookrl._cli.tuning.space import keys_of
from hookrl._cli.tuning.trials import run_winner
from hookrl._cli.workers import Workers
from hookrl.core.base.redacting import without_secrets
from hookrl.core.config.options import laid_over
from hookrl.core.storage.archive import atomic_file

BEST_FILE = "best.yaml"
# Far beyond those of any trial, so that they stay the same when a study is made longer.
_FIRST_NEW_SEED = 1_000_000


def write_config(folder: Path, given: dict[str, Any], trial: Any) -> dict[str, Any]:
    """The preset stays out of it, so that `train --steps` can still stretch its schedules."""
    import yaml

    given = {key: given[key] for key in given if key != "seed"}
    config: dict[str, Any] = without_secrets(laid_over(given, keys_of(trial)))
    with atomic_file(folder / BEST_FILE) as file:
        file.write(yaml.safe_dump(config, sort_keys=False).encode())
    return config


def runs_folder(folder: Path, trial: Any) -> Path:
    return folder / f"trial-{trial.number}"


def _score_names(arguments: argparse.Namespace, trial: Any) -> dict[int, str]:
    first = arguments.seed + _FIRST_NEW_SEED
    return {x: f"score/{trial.number}/{x}" for x in range(first, first + arguments.final_seeds)}


def waiting_seeds(arguments: argparse.Namespace, study: Any, trial: Any) -> list[int]:
    names = _score_names(arguments, trial)
    return [seed for seed, name in names.items() if name not in study.user_attrs]


def score_again(
    arguments: argparse.Namespace, study: Any, trial: Any, workers: Workers
) -> dict[int, float]:
    """By seed. A score is kept in the study, so no run is made twice."""
    names, folder = _score_names(arguments, trial), runs_folder(arguments.out, trial)
    waiting = waiting_seeds(arguments, study, trial)
    for seed in waiting:
        shutil.rmtree(folder / f"seed-{seed}", ignore_errors=True)  # One that was interrupted.
    task = functools.partial(run_winner, arguments, keys_of(trial), folder)
    for seed, future in workers.map(task, waiting):
        study.set_user_attr(names[seed], future.result())
    return {seed: study.user_attrs[name] for seed, name in names.items()}
