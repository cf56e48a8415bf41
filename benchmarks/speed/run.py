"""Times hookrl and its peers on the same work, back to back. Run it on an idle machine.

It rewrites the first two tables of docs/speed.md, and docs/images/speed.png.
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

from report import breakdown, comparison, draw
from work import WORK

RESULTS = Path(__file__).with_name("results.json")
DOCS = Path(__file__).parents[2] / "docs"
REPEATS = 3
THREADS = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")
# The peers' work in these rows is that of another, which has settled their thread count.
SAME_FOR_PEERS = {
    "long-dqn": "dqn",
    "tensor-dqn": "dqn",
    "stepwise-dqn": "dqn",
    "stepwise-ppo": "ppo",
}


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


def measure_row(name: str, pythons: dict[str, str], earlier: dict[str, Any]) -> dict[str, Any]:
    """Each library tries one thread and two. Its better run is the first of its three."""
    work = WORK[name]
    own = ["hookrl", "hookrl+ShrinkQ", "command"] if name == "long-dqn" else ["hookrl"]
    runs: dict[str, list[dict[str, Any]]] = {library: [] for library in [*own, *work.peers]}
    short = earlier.get(SAME_FOR_PEERS.get(name, ""), {}).get("libraries", {})
    for _ in range(REPEATS):
        for library, made in runs.items():
            settled = made or (runs["hookrl"] if library in own else short.get(library))
            counts = [settled[0]["threads"]] if settled else [1, 2]
            python = pythons.get(library, sys.executable)
            tried = [measure(python, library, name, count) for count in counts]
            made.append(max(tried, key=lambda run: run["steps_per_second"]))
    check_same_work([run for made in runs.values() for run in made])
    row: dict[str, Any] = {"libraries": runs}
    if work.flops and name != "long-dqn":
        first = runs["hookrl"][0]
        other = "stepwise" if first["execution"] == "fused" else "fused"
        row["limit"] = measure(sys.executable, "limit", name, 2)
        row["idle"] = measure(sys.executable, "hookrl+idle", name, first["threads"])
        if work.execution == "auto":
            row["other_mode"] = measure(sys.executable, f"hookrl+{other}", name, first["threads"])
    return row


def publish(results: dict[str, Any]) -> None:
    page, tables = DOCS / "speed.md", iter([comparison(results), breakdown(results)])
    page.write_text(re.sub(r"(?m)(^\|.*\n)+", lambda _: next(tables), page.read_text(), count=2))
    draw(results, DOCS / "images" / "speed.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"measure only these again: {', '.join(WORK)}")
    parser.add_argument("--peers", required=True, help="a Python with Stable-Baselines3 and SBX")
    parser.add_argument("--rejax", help="a Python with rejax (default: that of --peers)")
    arguments = parser.parse_args()
    pythons = {"sb3": arguments.peers, "sbx": arguments.peers}
    pythons["rejax"] = arguments.rejax or arguments.peers
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in arguments.rows or WORK:
        results[name] = measure_row(name, pythons, results)
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")
        publish(results)
        print(comparison({name: results[name]}), flush=True)


if __name__ == "__main__":
    main()
