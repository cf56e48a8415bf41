"""Measures the memory that thirty trials of `hookrl tune` leave in one process."""

import os
import sys
import tempfile

from memory import resident_mb

from hookrl._cli import building, training
from hookrl._cli.main import build_parser
from hookrl._experiments.tuning import search, space, study

TRIALS, STEPS = 30, 10_000


def main(algorithm: str = "ppo", env: str = "CartPole-v1") -> None:
    """It calls what a worker calls, with one thread as a worker has."""
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
    with tempfile.TemporaryDirectory() as folder:
        flags = ["tune", algorithm, env, "--steps", str(STEPS), "--out", folder]
        arguments = build_parser()[0].parse_args(flags)
        arguments.eval_every = STEPS // study.STAGES
        searched = search.search_space(arguments, building.build(arguments))
        opened = study.open_study(arguments.out, {}, minimizes=False)
        sizes = []
        for task in range(TRIALS):
            keys = space.suggest(searched, opened.ask())
            search.run_trial((task, training.Recipe.of(arguments, keys)))
            sizes.append(resident_mb())
            print(f"trial {task + 1}: {sizes[-1]:,.0f} MB", flush=True)
    print(f"The last is {sizes[-1] - sizes[0]:,.0f} MB above the first.")


if __name__ == "__main__":
    main(*sys.argv[1:])
