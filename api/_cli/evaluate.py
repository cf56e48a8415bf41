"""Play episodes with a saved policy."""

import argparse
import statistics
from pathlib import Path

import hookrl
from hookrl._cli import common
from hookrl.core.base.errors import HookRLError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a run folder or a checkpoint")
    parser.add_argument(
        "--episodes",
        type=common.count("--episodes", 1),
        default=10,
        metavar="N",
        help="default: 10",
    )
    parser.add_argument(
        "--seed", type=common.count("--seed", 0), metavar="N", help="seeds the episodes"
    )
    parser.add_argument("--env", metavar="ENV", help="the environment (default: the run's)")
    common.add_hook_flag(parser)
    common.add_json_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    from hookrl.core.base.archive import read_manifest

    env = arguments.env or read_manifest(arguments.folder).get("env")
    if env is None or (":" in env and not arguments.env):
        raise HookRLError(f"{arguments.folder} names no environment that is registered. Add --env.")
    common.import_tensorflow()
    policy = hookrl.load(arguments.folder, common.load_hooks(arguments.hook))
    result = hookrl.evaluate(policy, env, arguments.episodes, seed=arguments.seed)
    if arguments.json:
        fields = ("mean_return", "returns", "lengths")
        common.print_json({field: getattr(result, field) for field in fields})
    else:
        spread = statistics.pstdev(result.returns)
        print(
            f"mean return {result.mean_return:.1f} ± {spread:.1f} in {arguments.episodes} episodes"
        )
