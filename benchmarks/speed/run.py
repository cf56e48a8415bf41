"""Times hookrl and its peers on the same work, back to back. Run it on an idle machine.

It rewrites the first table of docs/speed.md, and docs/images/speed.png.
"""

import argparse
import contextlib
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


def started(
    python: str, library: str, work: str, threads: int | None = None, cached: bool = False
) -> subprocess.Popen[str]:
    """Without `threads` the library chooses. By default every start is a first one."""
    env = {key: value for key, value in os.environ.items() if key not in THREADS}
    env |= dict.fromkeys(THREADS if threads else (), str(threads)) | {"TF_CPP_MIN_LOG_LEVEL": "3"}
    env |= {} if cached else {"HOOKRL_CACHE": "off"}
    # JAX has no such setting, and takes a thread for each core that it may use.
    cores = sorted(os.sched_getaffinity(0))[: threads if library in ("sbx", "rejax") else None]
    return subprocess.Popen(
        [python, str(Path(__file__).with_name("worker.py")), library, work],
        env=env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    )


def next_result(worker: subprocess.Popen[str]) -> dict[str, Any]:
    for line in worker.stdout:
        if line.startswith("{"):
            return json.loads(line)
    sys.exit(f"{' '.join(worker.args)} failed.")


def measure(
    python: str, library: str, work: str, threads: int | None = None, cached: bool = False
) -> dict[str, Any]:
    start = time.perf_counter()
    with started(python, library, work, threads, cached) as worker:
        result = next_result(worker)
    return {**result, "wall_seconds": time.perf_counter() - start, "threads": threads}


def in_turns(sides: dict[str, tuple[Any, ...]], rounds: int) -> dict[str, dict[str, Any]]:
    """Each side's median round. All stay alive and take turns, so they meet the same noise."""
    with contextlib.ExitStack() as stack:
        workers, results = {}, {name: [] for name in sides}
        for name, arguments in sides.items():
            workers[name] = stack.enter_context(started(*arguments, cached=True))
        for worker in workers.values():
            next_result(worker)
        for name in [*sides] * rounds:
            print(file=workers[name].stdin, flush=True)
            results[name].append(next_result(workers[name]))
    ranked = {
        name: sorted(own, key=lambda x: x["steps_per_second"]) for name, own in results.items()
    }
    return {name: own[rounds // 2] for name, own in ranked.items()}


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
