"""Times this commit against a release. Run it on an idle machine."""

import argparse
import sys

from run import measure
from work import WORK

ROWS, RUNS = ("dqn", "ppo", "sac"), 5


def best_rates(pythons: list[str], name: str) -> list[float]:
    """Each side's best of five alternating runs, at the thread count that suits it."""

    def rate(python: str, threads: int) -> float:
        return measure(python, "hookrl", name, threads)["steps_per_second"]

    counts = [max((1, 2), key=lambda threads, own=own: rate(own, threads)) for own in pythons]
    rounds = [[rate(*side) for side in zip(pythons, counts, strict=True)] for _ in range(RUNS)]
    return [max(side) for side in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="a Python in which the release is installed")
    parser.add_argument("rows", nargs="*", default=ROWS)
    arguments = parser.parse_args()
    print("| work | the release (steps/s) | now | ratio |\n|---|--:|--:|--:|")
    for name in arguments.rows:
        old, new = best_rates([arguments.python, sys.executable], name)
        print(
            f"| {WORK[name].title} | {old:,.0f} | {new:,.0f} | **{new / old:.2f}×** |", flush=True
        )


if __name__ == "__main__":
    main()
