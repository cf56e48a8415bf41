"""Search for the best config with Optuna. The same command goes on with an interrupted study."""

import argparse
from pathlib import Path

from hookrl._cli import common, training
from hookrl._experiments.runs import FINAL_EPISODES
from hookrl._experiments.tuning.search import run_study


def add_arguments(parser: argparse.ArgumentParser) -> None:
    training.add_subject(parser)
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
    common.add_count(parser, "--final-seeds", 1, "new seeds to score the winner on (default: 3)", 3)
    common.add_count(parser, "--seed", 0, "seeds the search, and trial n gets this + n", 0)
    training.add_flags(parser, FINAL_EPISODES)


def run(arguments: argparse.Namespace) -> None:
    arguments.progress = not arguments.json
    found = run_study(arguments)
    if arguments.json:
        common.print_json(found)
