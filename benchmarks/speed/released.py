"""Times this commit against a release. Run it on an idle machine."""

import argparse
import sys

from run import in_turns
from work import WORK

ROWS, ROUNDS = ("dqn", "ppo", "sac"), 21


def rates(release: str, name: str) -> tuple[float, float]:
    """The release has the better of one thread and two, and this commit chooses for itself."""
    sides = {str(threads): (release, "hookrl", name, threads) for threads in (1, 2)}
    runs = in_turns(sides | {"now": (sys.executable, "hookrl", name)}, ROUNDS)
    *old, new = (run["steps_per_second"] for run in runs.values())
    return max(old), new


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="a Python in which the release is installed")
    parser.add_argument("rows", nargs="*", default=ROWS)
    arguments = parser.parse_args()
    print("| work | the release (steps/s) | now | ratio |\n|---|--:|--:|--:|")
    for name in arguments.rows:
        old, new = rates(arguments.python, name)
        print(
            f"| {WORK[name].title} | {old:,.0f} | {new:,.0f} | **{new / old:.2f}×** |", flush=True
        )


if __name__ == "__main__":
    main()
