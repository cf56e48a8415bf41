"""Times hookrl and Stable-Baselines3 on the same work, back to back. Run it on an idle machine."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from work import WORK


def measure(python: str, library: str, work: str, threads: int) -> dict[str, Any]:
    variables = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")
    env = {**os.environ, **dict.fromkeys(variables, str(threads))}
    command = [python, str(Path(__file__).with_name("worker.py")), library, work]
    started = time.perf_counter()
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{library} failed on {work}:\n{done.stderr}")
    return {
        **json.loads(done.stdout.splitlines()[-1]),
        "wall_seconds": time.perf_counter() - started,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default=sys.executable, help="the Python that has the peers")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    pythons = {"sb3": arguments.peers, "hookrl": sys.executable, "hookrl+ShrinkQ": sys.executable}
    for name, work in WORK.items():
        rounds = [
            {lib: measure(python, lib, name, arguments.threads) for lib, python in pythons.items()}
            for _ in range(arguments.repeats)
        ]
        if len({run["updates"] for each in rounds for run in each.values()}) != 1:
            sys.exit(f"The libraries made different numbers of updates: {rounds}")
        medians = {
            lib: {
                key: statistics.median(each[lib][key] for each in rounds) for key in rounds[0][lib]
            }
            for lib in pythons
        }
        print(f"{work.title}: {work.steps:,} steps, {rounds[0]['sb3']['updates']:,} updates each")
        for library, run in medians.items():
            ratio = run["steps_per_second"] / medians["sb3"]["steps_per_second"]
            print(
                f"  {library:15} {run['steps_per_second']:7,.0f} steps/s  {ratio:5.1f}×  "
                f"compile {run['compile_seconds']:.1f} s  wall {run['wall_seconds']:.1f} s"
            )


if __name__ == "__main__":
    main()
