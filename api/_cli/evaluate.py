"""Play episodes with a saved policy."""

import argparse
import contextlib
import statistics
from pathlib import Path

import hookrl
from hookrl._cli import common, reopening


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reopening.add_folder(parser, best=True)
    episodes, seed = common.count("--episodes", 1), common.count("--seed", 0)
    parser.add_argument("--episodes", type=episodes, default=10, metavar="N", help="default: 10")
    parser.add_argument("--seed", type=seed, metavar="N", help="seeds the episodes")
    parser.add_argument("--video", type=Path, metavar="FILE", help="record them, as .mp4 or .gif")
    reopening.add_env_flags(parser)
    common.add_json_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    from hookrl._cli.video import recording
    from hookrl.core.base.archive import read_manifest
    from hookrl.core.base.run_layout import is_run, open_checkpoint, read_run

    folder = arguments.folder
    described = read_run(folder) if is_run(folder) else open_checkpoint(folder, read_manifest)
    env = reopening.environment(arguments, described.get("env"))
    policy = reopening.load_policy(arguments)
    with recording(env, arguments.video) if arguments.video else contextlib.nullcontext(env) as env:
        result = hookrl.evaluate(policy, env, arguments.episodes, seed=arguments.seed)
    if arguments.json:
        fields = ("mean_return", "returns", "lengths")
        common.print_json({field: getattr(result, field) for field in fields})
    else:
        mean, spread = result.mean_return, statistics.pstdev(result.returns)
        print(f"mean return {mean:.1f} ± {spread:.1f} in {arguments.episodes} episodes")
