"""Train an algorithm on an environment or a dataset."""

import argparse
from pathlib import Path
from typing import Any

import hookrl
from hookrl._cli import building, common, training
from hookrl._cli.seeds import parse_seeds, run_seeds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    training.add_flags(parser)
    seeds = parser.add_mutually_exclusive_group()
    common.add_count(seeds, "--seed", 0, "seeds the run")
    seeds.add_argument(
        "--seeds", type=parse_seeds, metavar="0-4", help="a run for each, across the cores"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="a new folder for the run")
    every = "steps between evaluations; 0 for none (default: a tenth, with --out or --eval-env)"
    common.add_count(parser, "--eval-every", 0, every)
    common.add_count(parser, "--eval-episodes", 1, "episodes in each evaluation (default: 5)", 5)
    parser.add_argument(
        "--checkpoint-seconds", metavar="S", help="time between checkpoints (default: 60)"
    )
    common.add_ray_flag(parser)
    common.add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    from hookrl.core.storage.run_layout import refuse_used

    if arguments.out is not None:
        refuse_used(arguments.out)
    if arguments.seeds:
        return run_seeds(arguments, _train_and_evaluate)
    result, _ = _train(arguments, arguments.seed, arguments.out, shown=not arguments.json)
    show_result(result, arguments.json)
    return 0


def _train(arguments: argparse.Namespace, seed: int | None, out: Path | None, shown: bool) -> Any:
    built = building.build(arguments, {} if seed is None else {"seed": seed}, arguments.steps)
    eval_env = training.eval_env_of(arguments, built)
    if arguments.seeds and eval_env is None:
        raise hookrl.HookRLError("--seeds compares returns, so give an ENV to evaluate in.")
    common.join_ray(
        arguments.ray_address, next(iter(built.policies.values())).config.num_env_runners
    )
    if shown or (not arguments.json and seed == arguments.seeds[0]):
        print(*built.notes, sep="\n", flush=True)
    result = training.train(
        arguments,
        built,
        out,
        progress=shown,
        eval_every=arguments.eval_every,
        eval_episodes=arguments.eval_episodes,
        checkpoint_seconds=arguments.checkpoint_seconds,
    )
    return result, eval_env


def _train_and_evaluate(arguments: argparse.Namespace, seed: int) -> float:
    out = arguments.out and arguments.out / f"seed-{seed}"
    result, env = _train(arguments, seed, out, shown=False)
    episodes, limit = training.FINAL_EPISODES, arguments.eval_max_episode_steps
    return hookrl.evaluate(result.policy, env, episodes, max_episode_steps=limit).mean_return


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
