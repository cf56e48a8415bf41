"""Record a saved policy's episodes as a dataset."""

import argparse
from pathlib import Path

import hookrl
from hookrl._cli import common, reopening
from hookrl.core.base.text import format_return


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
    from hookrl.core.datasets.files import check_destination, open_dataset

    check_destination(arguments.out)
    env, policy = reopening.saved_environment(arguments), reopening.load_policy(arguments)
    chosen = {name: getattr(arguments, name) for name in ("episodes", "out", "explore", "seed")}
    chosen["max_episode_steps"] = reopening.episode_limit(arguments)
    by_agent = open_dataset(hookrl.collect(policy, env, **chosen)).by_agent()
    rewards = [own.column("rewards") for own in by_agent.values()]
    steps = sum(map(len, rewards))
    mean = sum(float(x.sum(dtype=float)) for x in rewards) / len(rewards) / arguments.episodes
    if arguments.json:
        common.print_json({"steps": steps, "mean_return": mean})
    else:
        print(f"wrote {steps:,} steps, of mean return {format_return(mean)}, to {arguments.out}")
