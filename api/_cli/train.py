"""Train an algorithm on an environment or a dataset."""

import argparse
from pathlib import Path
from typing import Any

import hookrl
from hookrl._cli import building, common
from hookrl._cli.seeds import parse_seeds, run_seeds

_DEFAULT_STEPS, _FINAL_EPISODES = 100_000, 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def count(flag: str, minimum: int, help: str, into: Any = parser, **more: Any) -> None:
        into.add_argument(flag, type=common.count(flag, minimum), metavar="N", help=help, **more)

    parser.add_argument("algorithm", metavar="ALGORITHM", help="its name, as in hookrl list")
    parser.add_argument(
        "env",
        metavar="ENV",
        nargs="?",
        help="a gymnasium id, module:Env-v0, or a PettingZoo id such as mpe2:mpe/simple_spread-v4",
    )
    count(
        "--steps",
        1,
        f"steps, or updates on a dataset (default: the preset's, else {_DEFAULT_STEPS:,})",
    )
    seeds = parser.add_mutually_exclusive_group()
    count("--seed", 0, "seeds the run", seeds)
    seeds.add_argument(
        "--seeds", type=parse_seeds, metavar="0-4", help="a run for each, across the cores"
    )
    building.add_config_flags(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="a new folder for the run")
    count("--eval-every", 0, "steps between evaluations; 0 for none (default: a tenth, with --out)")
    count("--eval-episodes", 1, "episodes in each evaluation (default: 5)", default=5)
    parser.add_argument(
        "--checkpoint-seconds", metavar="S", help="time between checkpoints (default: 60)"
    )
    common.add_ray_flag(parser)
    common.add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    from hookrl.core.base.run_layout import refuse_used

    if arguments.out is not None:
        refuse_used(arguments.out)
    if arguments.seeds:
        return run_seeds(arguments, _train_and_evaluate)
    result, _ = _train(arguments, arguments.seed, arguments.out, shown=not arguments.json)
    show_result(result, arguments.json)
    return 0


def _train(arguments: argparse.Namespace, seed: int | None, out: Path | None, shown: bool) -> Any:
    built = building.build(arguments, seed, arguments.steps)
    if arguments.seeds and built.env is None:
        raise hookrl.HookRLError("--seeds compares returns, so give an ENV to evaluate in.")
    common.join_ray(
        arguments.ray_address, next(iter(built.policies.values())).config.num_env_runners
    )
    if shown or (not arguments.json and seed == arguments.seeds[0]):
        print(f"preset: {built.preset.name if built.preset else 'none'}", flush=True)
    result = hookrl.train(
        built.policy,
        built.dataset or built.env,
        arguments.steps or (built.preset and built.preset.steps) or _DEFAULT_STEPS,
        out=out,
        progress=shown,
        eval_env=built.env if built.dataset else None,
        eval_every=arguments.eval_every,
        eval_episodes=arguments.eval_episodes,
        checkpoint_seconds=arguments.checkpoint_seconds,
    )
    return result, built.env


def _train_and_evaluate(arguments: argparse.Namespace, seed: int) -> float:
    out = arguments.out and arguments.out / f"seed-{seed}"
    result, env = _train(arguments, seed, out, shown=False)
    return hookrl.evaluate(result.policy, env, _FINAL_EPISODES).mean_return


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
        compiling = f", after {waited:.1f} s of compiling" if waited >= 0.05 else ""
        print(f"trained {result.steps:,} steps in {result.seconds:.1f} s{compiling}")
