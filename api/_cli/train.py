"""Train an algorithm on an environment."""

import argparse
import dataclasses
from pathlib import Path

import hookrl
from hookrl._cli import building, common
from hookrl.core.base.errors import CheckpointError

_DEFAULT_STEPS = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("algorithm", metavar="ALGORITHM", help="its name, as in hookrl list")
    parser.add_argument("env", metavar="ENV", help="a gymnasium id, or module:Env-v0")
    parser.add_argument(
        "--steps",
        type=common.count("--steps", 1),
        metavar="N",
        help=f"environment steps (default: the preset's, else {_DEFAULT_STEPS:,})",
    )
    parser.add_argument("--seed", type=common.count("--seed", 0), metavar="N", help="seeds the run")
    building.add_config_flags(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="a new folder for the run")
    common.add_json_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    out: Path | None = arguments.out
    if out is not None and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise CheckpointError(f"{out} is not empty. Choose another --out.")
    built = building.build(arguments, arguments.seed)
    steps = arguments.steps or (built.preset and built.preset.steps) or _DEFAULT_STEPS
    if not arguments.json:
        print(f"preset: {built.preset.name if built.preset else 'none'}")
    try:
        result = hookrl.train(built.policy, built.env, steps, progress=not arguments.json)
    finally:
        if out is not None:
            from hookrl.core.policy import checkpoint

            checkpoint.save(built.policy, out, {"env": arguments.env})
    if arguments.json:
        summary = dataclasses.asdict(result)
        common.print_json({**summary.pop("metrics")[-1], **summary})
    else:
        print(
            f"trained {result.steps:,} steps in {result.seconds:.1f} s, "
            f"after {result.compile_seconds:.1f} s of compiling"
        )
