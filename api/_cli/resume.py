"""Carry on a run from its latest checkpoint."""

import argparse

import hookrl
from hookrl._cli import common, reopening
from hookrl._cli.train import show_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reopening.add_folder(parser, best=False)
    parser.add_argument(
        "--steps",
        type=common.count("--steps", 1),
        metavar="N",
        help="the total to reach (default: what the run was started for)",
    )
    reopening.add_env_flags(parser)
    common.add_json_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    from hookrl.core.base.run_layout import read_run

    env = reopening.environment(arguments, read_run(arguments.folder).get("env"))
    common.import_tensorflow()
    hooks, shown = common.load_hooks(arguments.hook), not arguments.json
    result = hookrl.resume(arguments.folder, arguments.steps, env=env, hooks=hooks, progress=shown)
    show_result(result, arguments.json)
