"""Record a saved policy's episodes as a dataset."""

import argparse
from pathlib import Path

import hookrl
from hookrl._cli import common, reopening
from hookrl.core.base.numbers import format_return


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reopening.add_playing_flags(parser)
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="PATH",
        help="a new .npz file, or with any other ending a new Minari folder",
    )
    parser.add_argument("--explore", action="store_true", help="explore as in training")


def run(arguments: argparse.Namespace) -> None:
    from hookrl.core.datasets.files import check_destination

    check_destination(arguments.out)
    env, policy = reopening.saved_environment(arguments), reopening.load_policy(arguments)
    chosen = {name: getattr(arguments, name) for name in ("episodes", "out", "explore", "seed")}
    chosen["max_episode_steps"] = reopening.episode_limit(arguments)
    rewards = hookrl.collect(policy, env, **chosen)["rewards"]
    mean = float(rewards.sum(dtype=float)) / arguments.episodes
    if arguments.json:
        common.print_json({"steps": len(rewards), "mean_return": mean})
    else:
        steps = len(rewards)
        print(f"wrote {steps:,} steps, of mean return {format_return(mean)}, to {arguments.out}")
