"""Runs a study's trials, and then scores its winner on seeds that had no part in choosing it."""

import argparse
import functools
import json
import math
import statistics
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hookrl
from hookrl._cli import building, common, training
from hookrl._experiments.runs import FINAL_EPISODES, Run, finish, run_all
from hookrl._experiments.sweeps import hook_text
from hookrl._experiments.tuning import space as spaces
from hookrl._experiments.tuning import study as studies
from hookrl._experiments.workers import Failure, Workers
from hookrl.core.base.errors import ConfigError, HookRLError, did_you_mean, shell_word
from hookrl.core.base.pickling import Pickled
from hookrl.core.base.redacting import without_secrets
from hookrl.core.config.limits import SEEDS, TRIALS
from hookrl.core.config.options import dotted, former_values, laid_over
from hookrl.core.storage.archive import atomic_file
from hookrl.core.storage.run_layout import locked

BEST_FILE = "best.yaml"
# Far beyond those of any trial, so that they stay the same when a study is made longer.
_FIRST_NEW_SEED = 1_000_000


def run_study(arguments: argparse.Namespace) -> dict[str, Any]:
    TRIALS.check(arguments.trials, "--trials", HookRLError)
    SEEDS.check(arguments.final_seeds, "--final-seeds", HookRLError)
    studies.import_optuna()
    # The workers must get the hooks as they are before their `setup`.
    hooks = [Pickled.of("A hook", each).checked().open() for each in arguments.hook]
    built = building.build(
        argparse.Namespace(**vars(arguments) | {"hook": hooks}), {}, arguments.steps
    )
    arguments.steps, space = built.steps, search_space(arguments, built)
    is_evaluated = training.eval_env_of(arguments, built) is not None
    if arguments.metric.startswith("eval_") and not is_evaluated:
        raise ConfigError(f"{arguments.metric} needs an ENV to evaluate in. Or use --metric loss.")
    arguments.eval_every = _period(arguments) if is_evaluated else 0
    studies.make_folder(arguments.out)
    with locked(arguments.out), Workers(arguments.jobs) as workers:
        settings = _settings(arguments, built, space)
        study = studies.open_study(arguments.out, settings, arguments.minimize)
        kept = _keep_drifted_keys(arguments, built, space, study)
        _say(arguments, *built.notes, f"searching: {', '.join(space)}")
        _run_trials(arguments, space, study, workers)
        if not studies.trials_in(study, "COMPLETE"):
            raise HookRLError("No trial was completed, so there is no best config.")
        best = study.best_trial
        config = _write_config(arguments.out, laid_over(built.given, kept), best)
        _say(arguments, f"best: {_described(best)}")
        scores = _score_again(arguments, study, best, workers)
    mean, runs = statistics.fmean(scores.values()), _runs_folder(arguments, best)
    flags = f"--config {shell_word(arguments.out / BEST_FILE)}"
    _say(
        arguments,
        f"on new seeds: mean {mean:.4g}, from {', '.join(f'{x:.4g}' for x in scores.values())}",
        f"Those runs are in {runs}.",
        f"To train with the best config, pass: {flags}{'' if built.preset else ' --no-preset'}",
    )
    found = {"trial": best.number, "trial_score": best.value, "config": config, "runs": str(runs)}
    return found | {"seeds": [*scores], "scores": [*scores.values()], "mean": mean}


def search_space(arguments: argparse.Namespace, built: building.Built) -> spaces.Space:
    policy = next(iter(built.policies.values()))
    pinned = dotted(common.parse_settings(arguments.set, parse=common.parse_setting))
    given = common.parse_settings(arguments.search, "--search", common.parse_setting)
    if "seed" in pinned:
        raise ConfigError("Each trial has a seed of its own. Use --seed to shift them all.")
    for key in given.keys() & pinned.keys():
        raise ConfigError(f"{key} is in both --set and --search. Keep one.")
    left_out = {*pinned, "lr"} if pinned.get("lr_schedule") else set(pinned)
    declared = {} if arguments.no_default_search else policy.algorithm.search_space
    declared = {key: spec for key, spec in declared.items() if key not in left_out}
    return spaces.resolve(declared, given, policy.config)


def _settings(arguments: argparse.Namespace, built: building.Built, space: Any) -> dict[str, Any]:
    """All that must stay the same for the trials' scores to be compared."""
    from hookrl.core.envs.names import identify

    envs = {"env": built.env, "eval_env": training.eval_env_of(arguments, built)}
    same = ("algorithm", "steps", "metric", "minimize", "eval_episodes", "policies", "seed")
    paths = {name: getattr(arguments, name) for name in ("dataset", "init_from")}
    return {
        **{name: getattr(arguments, name) for name in same},
        **{name: env and identify(env).name for name, env in envs.items()},
        **{name: path and str(Path(path).resolve()) for name, path in paths.items()},
        "hooks": [Path(x).name if _is_bare(x) else hook_text(x) for x in arguments.hook],
        "columns": arguments.column,
        **common.data_settings(arguments),
        **({"eval_max_episode_steps": x} if (x := arguments.eval_max_episode_steps) else {}),
        **({"final_episodes": x} if (x := arguments.final_episodes) != FINAL_EPISODES else {}),
        "no_preset": arguments.no_preset,
        "config": built.given,
        "search space": space,
    }


def _keep_drifted_keys(
    arguments: argparse.Namespace, built: building.Built, space: Any, study: Any
) -> dict[str, Any]:
    """Have new trials run as the study's earlier ones did, if the defaults have changed since."""
    keys = studies.trial_keys({name: x.config.to_dict() for name, x in built.policies.items()})
    former = former_values(type(next(iter(built.policies.values())).config))
    drifted = studies.drifted_keys(study, arguments.out, keys, former)
    if drifted is None:
        is_scored = not _waiting_seeds(arguments, study, study.best_trial)
        if is_scored and studies.count_finished(study) >= arguments.trials:
            return {}
        raise HookRLError(
            f"The trials in {arguments.out} had the defaults of an earlier hookrl, which no run "
            "there records, so new ones could not be compared with them. Finish the study with "
            "that release, or choose another folder."
        )
    # Searching `lr` drops `lr_schedule`, so a trial's value of that says nothing either.
    searched = tuple(f".{key}" for key in (*space, *(["lr_schedule"] if "lr" in space else [])))
    kept = {key: value for key, value in drifted.items() if not f".{key}".endswith(searched)}
    flags = [f"{key}={json.dumps(value)}" for key, value in kept.items()]
    arguments.set = [*arguments.set, *flags]
    if kept:
        _say(arguments, f"as in the study's earlier trials: {', '.join(flags)}")
    return kept


def _is_bare(hook: Any) -> bool:
    return isinstance(hook, str) and "(" not in hook


def _period(arguments: argparse.Namespace) -> int:
    return math.ceil(arguments.steps / studies.STAGES)


def _run_trials(arguments: argparse.Namespace, space: Any, study: Any, workers: Workers) -> None:
    def trials() -> Iterator[tuple[int, training.Recipe]]:
        """Those that were interrupted come first, with the keys and the seeds that they had."""
        numbers = [trial.number for trial in studies.trials_in(study, "RUNNING")]
        for _ in range(arguments.trials - studies.count_finished(study)):
            number = numbers.pop(0) if numbers else study.ask().number
            trial = studies.join_trial(arguments.out, number, arguments.seed)
            yield number, training.Recipe.of(arguments, spaces.suggest(space, trial))

    states = studies.import_optuna().trial.TrialState
    for (number, _), score in workers.map(run_trial, trials()):
        if isinstance(score, Failure):
            if score.key == "--metric":
                raise ConfigError(score.cause)
            study.tell(number, state=states.FAIL)
            print(f"{_described(study.trials[number])}: {score.cause}", file=sys.stderr)
        else:
            study.tell(number, score, states.PRUNED if score is None else states.COMPLETE)
            _say(arguments, _described(study.trials[number]))


def run_trial(task: tuple[int, training.Recipe]) -> float | Failure | None:
    """In a worker. It gives `None` if the trial is pruned."""
    number, recipe = task
    arguments = recipe.arguments
    trial = studies.join_trial(arguments.out, number, arguments.seed)
    pruner = Pruner(trial, arguments.metric, _period(arguments))
    set_up = functools.partial(recipe.set_up, more_hooks=(pruner,))
    result = finish(Run(f"trial {number}", arguments.seed + number, None, set_up, lambda *_: {}))
    if isinstance(result, Failure):
        return result
    return None if pruner.has_pruned else _score(result, arguments.metric)


def _score(result: dict[str, Any], metric: str) -> float:
    if metric not in result:
        hint = did_you_mean(metric, result)
        raise ConfigError(f"The runs have no metric {metric}.{hint}", "--metric")
    if not math.isfinite(result[metric]):
        raise HookRLError(f"Its {metric} is {result[metric]}.")
    return float(result[metric])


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
            # A trial that is run again has reported some stages already.
            with warnings.catch_warnings(action="ignore"):
                self._trial.report(value, stage)
            self.has_pruned = self._trial.should_prune()
        if self.has_pruned:
            policy.request_stop()


def _write_config(folder: Path, given: dict[str, Any], trial: Any) -> dict[str, Any]:
    """The preset stays out of it, so that `train --steps` can still stretch its schedules."""
    import yaml

    given = {key: given[key] for key in given if key != "seed"}
    config: dict[str, Any] = without_secrets(laid_over(given, spaces.keys_of(trial)))
    with atomic_file(folder / BEST_FILE) as file:
        file.write(yaml.safe_dump(config, sort_keys=False).encode())
    return config


def _runs_folder(arguments: argparse.Namespace, trial: Any) -> Path:
    return arguments.out / f"trial-{trial.number}"


def _score_names(arguments: argparse.Namespace, trial: Any) -> dict[int, str]:
    first = arguments.seed + _FIRST_NEW_SEED
    return {x: f"score/{trial.number}/{x}" for x in range(first, first + arguments.final_seeds)}


def _waiting_seeds(arguments: argparse.Namespace, study: Any, trial: Any) -> list[int]:
    names = _score_names(arguments, trial)
    return [seed for seed, name in names.items() if name not in study.user_attrs]


def _score_again(
    arguments: argparse.Namespace, study: Any, trial: Any, workers: Workers
) -> dict[int, float]:
    """By seed. A score is kept in the study, so no run is made twice."""
    names, folder = _score_names(arguments, trial), _runs_folder(arguments, trial)
    set_up = training.Recipe.of(arguments, spaces.keys_of(trial)).set_up
    seeds = _waiting_seeds(arguments, study, trial)
    runs = [Run("", seed, folder / f"seed-{seed}", set_up) for seed in seeds]
    for run, result in run_all(runs, workers, shown=False):
        if not isinstance(result, Failure):
            study.set_user_attr(names[run.seed], _score(result, arguments.metric))
    if _waiting_seeds(arguments, study, trial):
        raise HookRLError(f"The winner is in {BEST_FILE}, but it has failed on a new seed.")
    return {seed: study.user_attrs[name] for seed, name in names.items()}


def _described(trial: Any) -> str:
    def text(value: Any) -> str:
        return f"{value:.4g}" if isinstance(value, float) else json.dumps(value)

    ends = {"PRUNED": "was pruned", "FAIL": "failed"}
    outcome = ends.get(trial.state.name) or f"scored {trial.value:.4g}"
    keys = ", ".join(f"{key}={text(value)}" for key, value in spaces.keys_of(trial).items())
    return f"trial {trial.number} {outcome} ({keys})"


def _say(arguments: argparse.Namespace, *lines: str) -> None:
    if arguments.progress:
        print(*lines, sep="\n", flush=True)
