"""Train an algorithm on an environment or a dataset."""

import argparse
import math
from pathlib import Path
from typing import Any

import hookrl
from hookrl._cli import building, common, training
from hookrl._cli.sweep import exit_status
from hookrl._experiments.sweeps import Cell, run_sweep
from hookrl._experiments.workers import Failure
from hookrl.core.base.text import format_return
from hookrl.core.storage.run_layout import refuse_used


def add_arguments(parser: argparse.ArgumentParser) -> None:
    training.add_subject(parser)
    seeds = parser.add_mutually_exclusive_group()
    common.add_count(seeds, "--seed", 0, "seeds the run")
    help = "a run for each, across the cores; the same command goes on with them"
    seeds.add_argument("--seeds", type=training.parse_seeds, metavar="0-4", help=help)
    parser.add_argument("--out", type=Path, metavar="DIR", help="a new folder for the run")
    training.add_flags(parser)
    training.add_period_flags(parser)
    common.add_ray_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    arguments.progress = not arguments.json
    if arguments.seeds:
        return _train_seeds(arguments)
    if arguments.out is not None:
        refuse_used(arguments.out)
    keys = {} if arguments.seed is None else {"seed": arguments.seed}
    built = building.build(arguments, keys, arguments.steps)
    policy, data, steps, _, settings, _ = training.setup_of(arguments, built)
    if arguments.progress:
        print(*built.notes, sep="\n", flush=True)
    result = hookrl.train(
        policy, data, steps, out=arguments.out, progress=arguments.progress, **settings
    )
    show_result(result, arguments.json)
    return 0


def _train_seeds(arguments: argparse.Namespace) -> int:
    from hookrl._experiments.estimates import bootstrap, interquartile_mean

    results = run_sweep(arguments, [Cell(arguments.algorithm, arguments.env, {})], is_flat=True)
    returns = {
        run.seed: x["eval_return_mean"] for run, x in results.items() if not isinstance(x, Failure)
    }
    if scores := list(returns.values()):
        mean, (low, high) = interquartile_mean(scores), bootstrap(interquartile_mean, [scores])
        if arguments.json:
            report = {"seeds": list(returns), "mean_returns": scores}
            common.print_json(report | {"iqm": float(mean), "interval": [low, high]})
        else:
            interval = f"95% bootstrap interval {format_return(low)} to {format_return(high)}, "
            interval = "" if math.isnan(low) else interval
            print(f"interquartile mean {format_return(mean)}, {interval}over {len(scores)} seeds")
    return exit_status(results)


def _timestep(policy: Any) -> int:
    from hookrl.core.runs.session import slot_of
    from hookrl.core.teams.team import roster_of

    session = slot_of(roster_of(policy)).session
    return session.timestep if session else 0


def show_result(result: Any, as_json: bool) -> None:
    if as_json:
        fields = ("steps", "seconds", "compile_seconds", "execution", "execution_reason")
        last = result.metrics[-1] if result.metrics else {"timestep": _timestep(result.policy)}
        common.print_json({**last, **{field: getattr(result, field) for field in fields}})
    else:
        waited = result.compile_seconds
        start = f", after {waited:.1f} s to start and compile" if waited >= 0.05 else ""
        print(f"trained {result.steps:,} steps in {result.seconds:.1f} s{start}")
