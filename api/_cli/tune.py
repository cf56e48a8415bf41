"""Search for the best config with Optuna. The same command goes on with an interrupted study."""

import argparse
import functools
import json
import statistics
import sys
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from hookrl._cli import building, common, training
from hookrl._cli.tuning import space as spaces
from hookrl._cli.tuning import study as studies
from hookrl._cli.workers import Workers
from hookrl.core.base.errors import ConfigError, HookRLError, shell_word
from hookrl.core.config.limits import SEEDS, TRIALS
from hookrl.core.config.options import former_values, laid_over


def add_arguments(parser: argparse.ArgumentParser) -> None:
    training.add_flags(parser)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="the study's folder, new or its own"
    )
    common.add_count(parser, "--trials", 1, "the total to reach (default: 20)", 20)
    parser.add_argument(
        "--search",
        action="append",
        default=[],
        metavar="KEY=SPACE",
        help="add to the algorithm's search space, or replace a part: n_step=[1,3], "
        "gamma=0.9..0.999 or lr=log:1e-5..1e-2; repeatable. A key with --set is not searched",
    )
    parser.add_argument(
        "--no-default-search", action="store_true", help="search only the keys of --search"
    )
    parser.add_argument(
        "--metric", default="eval_return_mean", help="the metric whose last value is the score"
    )
    parser.add_argument("--minimize", action="store_true", help="a lower score is better")
    episodes = f"episodes in each evaluation (default: {training.FINAL_EPISODES})"
    common.add_count(parser, "--eval-episodes", 1, episodes, training.FINAL_EPISODES)
    common.add_count(parser, "--final-seeds", 1, "new seeds to score the winner on (default: 3)", 3)
    common.add_count(parser, "--jobs", 1, "processes (default: one for each core)")
    common.add_count(parser, "--seed", 0, "seeds the search, and trial n gets this + n", 0)
    common.add_json_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    TRIALS.check(arguments.trials, "--trials", HookRLError)
    SEEDS.check(arguments.final_seeds, "--final-seeds", HookRLError)
    studies.import_optuna()
    built = building.build(arguments, {}, arguments.steps)
    from hookrl._cli.tuning import winner
    from hookrl.core.runs.run_folder import locked

    arguments.steps, space = built.steps, search_space(arguments, built)
    if arguments.metric.startswith("eval_") and training.eval_env_of(arguments, built) is None:
        raise ConfigError(f"{arguments.metric} needs an ENV to evaluate in. Or use --metric loss.")
    studies.make_folder(arguments.out)
    most = max(arguments.trials, arguments.final_seeds)
    with locked(arguments.out), Workers(most, arguments.jobs) as workers:
        settings = _settings(arguments, built, space)
        study = studies.open_study(arguments.out, settings, arguments.minimize)
        kept = _keep_drifted_keys(arguments, built, space, study)
        _say(arguments, *built.notes, f"searching: {', '.join(space)}")
        _run_trials(arguments, space, study, workers)
        if not studies.trials_in(study, "COMPLETE"):
            raise HookRLError("No trial was completed, so there is no best config.")
        best = study.best_trial
        config = winner.write_config(arguments.out, laid_over(built.given, kept), best)
        _say(arguments, f"best: {_described(best)}")
        scores = winner.score_again(arguments, study, best, workers)
    mean = statistics.fmean(scores.values())
    if arguments.json:
        runs = str(winner.runs_folder(arguments.out, best))
        found = {"trial": best.number, "trial_score": best.value, "config": config, "runs": runs}
        common.print_json(found | {"seeds": [*scores], "scores": [*scores.values()], "mean": mean})
    flags = f"--config {shell_word(arguments.out / winner.BEST_FILE)}"
    _say(
        arguments,
        f"on new seeds: mean {mean:.4g}, from {', '.join(f'{x:.4g}' for x in scores.values())}",
        f"Those runs are in {winner.runs_folder(arguments.out, best)}.",
        f"To train with the best config, pass: {flags}{'' if built.preset else ' --no-preset'}",
    )


def search_space(arguments: argparse.Namespace, built: building.Built) -> spaces.Space:
    policy = next(iter(built.policies.values()))
    pinned = common.parse_settings(arguments.set, parse=common.parse_setting)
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
        "hooks": [Path(hook).name for hook in arguments.hook],
        "columns": arguments.column,
        **({"eval_max_episode_steps": x} if (x := arguments.eval_max_episode_steps) else {}),
        "no_preset": arguments.no_preset,
        "config": built.given,
        "search space": space,
    }


def _keep_drifted_keys(
    arguments: argparse.Namespace, built: building.Built, space: Any, study: Any
) -> dict[str, Any]:
    """Have new trials run as the study's earlier ones did, if the defaults have changed since."""
    from hookrl._cli.tuning import winner

    keys = studies.trial_keys({name: x.config.to_dict() for name, x in built.policies.items()})
    former = former_values(type(next(iter(built.policies.values())).config))
    drifted = studies.drifted_keys(study, arguments.out, keys, former)
    if drifted is None:
        is_scored = not winner.waiting_seeds(arguments, study, study.best_trial)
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


def _run_trials(arguments: argparse.Namespace, space: Any, study: Any, workers: Workers) -> None:
    from hookrl._cli.tuning.trials import run_trial

    # Tasks seed the search, so none may repeat one of an earlier command.
    first = 1 + max((each.user_attrs.get(studies.TASK, 0) for each in study.trials), default=-1)
    tasks = range(first, first + arguments.trials - studies.count_finished(study))
    for task, future in workers.map(functools.partial(run_trial, arguments, space), tasks):
        error = future.exception()
        if error is None:
            _say(arguments, _described(study.trials[future.result()]))
            continue
        if not isinstance(error, Exception) or getattr(error, "key", None) == "--metric":
            raise error
        cause = "its process was killed." if isinstance(error, BrokenProcessPool) else repr(error)
        name = "a trial failed"
        for trial in studies.trials_in(study, "RUNNING"):
            if trial.user_attrs.get(studies.TASK) == task:
                studies.fail(study, trial.number)
                name = _described(study.trials[trial.number])
        print(f"{name}: {error if isinstance(error, HookRLError) else cause}", file=sys.stderr)


def _described(trial: Any) -> str:
    def text(value: Any) -> str:
        return f"{value:.4g}" if isinstance(value, float) else json.dumps(value)

    ends = {"PRUNED": "was pruned", "FAIL": "failed"}
    outcome = ends.get(trial.state.name) or f"scored {trial.value:.4g}"
    keys = ", ".join(f"{key}={text(value)}" for key, value in spaces.keys_of(trial).items())
    return f"trial {trial.number} {outcome} ({keys})"


def _say(arguments: argparse.Namespace, *lines: str) -> None:
    if not arguments.json:
        print(*lines, sep="\n", flush=True)
