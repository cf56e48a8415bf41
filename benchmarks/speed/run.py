"""Times hookrl and its peers on the same work, back to back. Run it on an idle machine.

It rewrites the first table of docs/speed.md, and docs/images/speed.png.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from report import comparison, draw
from work import WORK

RESULTS = Path(__file__).with_name("results.json")
DOCS = Path(__file__).parents[2] / "docs"
REPEATS = 3
THREADS = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")


def measure(
    python: str, library: str, work: str, threads: int | None = None, cached: bool = False
) -> dict[str, Any]:
    """Without `threads` the library chooses. By default every start is a first one."""
    env = {key: value for key, value in os.environ.items() if key not in THREADS}
    env |= dict.fromkeys(THREADS if threads else (), str(threads))
    env |= {} if cached else {"HOOKRL_CACHE": "off"}
    # JAX has no such setting, and takes a thread for each core that it may use.
    cores = sorted(os.sched_getaffinity(0))[: threads if library in ("sbx", "rejax") else None]
    command = [python, str(Path(__file__).with_name("worker.py")), library, work]
    started = time.perf_counter()
    done = subprocess.run(
        command,
        env=env,
        capture_output=True,
        text=True,
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    )
    if done.returncode:
        sys.exit(f"{library} failed on {work}:\n{done.stderr}")
    seconds = time.perf_counter() - started
    return {**json.loads(done.stdout.splitlines()[-1]), "wall_seconds": seconds, "threads": threads}


def check_same_work(runs: list[dict[str, Any]]) -> None:
    rates = [run["updates_per_step"] for run in runs]
    if max(rates) > 1.01 * min(rates):
        sys.exit(f"The libraries made different numbers of updates: {runs}")


def measure_row(name: str, pythons: dict[str, str]) -> dict[str, Any]:
    """A peer tries one thread and two, and its better run is the first of its three."""
    runs: dict[str, list[dict[str, Any]]] = {x: [] for x in ["hookrl", *WORK[name].peers]}
    for _ in range(REPEATS):
        for library, made in runs.items():
            # hookrl and RLtools choose for themselves.
            counts: list[Any] = [None] if library in ("hookrl", "rltools") else [1, 2]
            counts = [made[0]["threads"]] if made else counts
            python = pythons.get(library, sys.executable)
            tried = [measure(python, library, name, count) for count in counts]
            made.append(max(tried, key=lambda run: run["steps_per_second"]))
    check_same_work([run for made in runs.values() for run in made])
    return {"libraries": runs, "limit": measure(sys.executable, "limit", name)}


def publish(results: dict[str, Any]) -> None:
    page, table = DOCS / "speed.md", comparison(results)
    page.write_text(re.sub(r"(?m)(^\|.*\n)+", lambda _: table, page.read_text(), count=1))
    draw(results, DOCS / "images" / "speed.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"measure only these again: {', '.join(WORK)}")
    parser.add_argument("--peers", required=True, help="a Python with all peers but rejax")
    parser.add_argument("--rejax", help="a Python with rejax (default: that of --peers)")
    arguments = parser.parse_args()
    pythons = dict.fromkeys(("sb3", "sbx", "rltools"), arguments.peers)
    pythons["rejax"] = arguments.rejax or arguments.peers
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in arguments.rows or WORK:
        results[name] = measure_row(name, pythons)
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")
        publish(results)
        print(comparison({name: results[name]}).splitlines()[-1], flush=True)


if __name__ == "__main__":
    main()
