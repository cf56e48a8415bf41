"""Times hookrl and its peers on the same work, back to back. Run it on an idle machine.

It rewrites the first table of docs/speed.md, and docs/images/speed.png.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from work import WORK

RESULTS = Path(__file__).with_name("results.json")
DOCS = Path(__file__).parents[2] / "docs"
NAMES = {"sb3": "Stable-Baselines3", "sbx": "SBX", "hookrl+ShrinkQ": "hookrl with `ShrinkQ`"}
REPEATS = 3


def measure(python: str, library: str, work: str, threads: int) -> dict[str, Any]:
    env = {
        **os.environ,
        **dict.fromkeys(("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"), str(threads)),
    }
    # JAX has no such setting, and takes a thread for each core that it may use.
    cores = sorted(os.sched_getaffinity(0))[: threads if library == "sbx" else None]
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


def measure_row(name: str, pythons: dict[str, str], earlier: dict[str, Any]) -> dict[str, Any]:
    """Each library tries one thread and two. Its better run is the first of its three."""
    work = WORK[name]
    libraries = ["hookrl", *["hookrl+ShrinkQ"] * (name == "long-dqn"), *work.peers]
    runs: dict[str, list[dict[str, Any]]] = {library: [] for library in libraries}
    for _ in range(REPEATS):
        for library, made in runs.items():
            # Where the short row has settled the thread count for the same work, that one is used.
            same = name in ("long-dqn", "tensor-dqn") and earlier.get("dqn", {}).get(
                library.split("+")[0]
            )
            settled = made or same
            counts = [settled[0]["threads"]] if settled else [1, 2]
            tried = [
                measure(pythons.get(library, sys.executable), library, name, n) for n in counts
            ]
            made.append(max(tried, key=lambda run: run["steps_per_second"]))
    if len({run["updates"] for made in runs.values() for run in made}) != 1:
        sys.exit(f"The libraries made different numbers of updates: {runs}")
    if work.flops and name != "long-dqn":
        runs["limit"] = [measure(sys.executable, "limit", name, 2)]
    return runs


def median(runs: list[dict[str, Any]], key: str = "steps_per_second") -> float:
    return statistics.median(run[key] for run in runs)


def table(results: dict[str, Any]) -> str:
    lines = [
        "| work | library | threads | steps/s | hookrl is | start (s) | process (s) | peak MB |",
        "|---|---|--:|--:|--:|--:|--:|--:|",
    ]
    for name in (name for name in WORK if name in results):
        title = WORK[name].title
        for library, runs in results[name].items():
            if library == "limit":
                env, arithmetic = runs[0]["env_seconds"], runs[0]["arithmetic_seconds"]
                label = f"*limit: {env * 1e6:,.0f} µs of `env.step` + {arithmetic * 1e6:,.0f} µs of arithmetic*"  # noqa: E501
                cells = [label, 2, f"*{1 / (env + arithmetic):,.0f}*", "", "", "", ""]
            else:
                ratio = median(results[name]["hookrl"]) / median(runs)
                cells = [
                    NAMES.get(library, library),
                    runs[0]["threads"],
                    f"{median(runs):,.0f}",
                    ""
                    if library == "hookrl"
                    else f"**{ratio:.2f}×**"
                    if ratio < 2
                    else f"**{ratio:.1f}×**",
                    *(f"{median(runs, key):.1f}" for key in ("compile_seconds", "wall_seconds")),
                    f"{median(runs, 'peak_mb'):,.0f}",
                ]
            lines.append(f"| {title} | {' | '.join(map(str, cells))} |")
            title = ""
    return "\n".join(lines) + "\n"


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    names = [n for n in WORK if "limit" in results.get(n, {})]
    figure = Figure(figsize=(7, 0.65 * len(names) + 0.8), layout="constrained")
    axes = figure.add_subplot()
    for place, (library, color) in enumerate({"hookrl": "C0", "sbx": "C1", "sb3": "0.6"}.items()):
        rows = {i: results[name] for i, name in enumerate(names) if library in results[name]}
        ratios = [median(row[library]) / median(row["sb3"]) for row in rows.values()]
        places = [i + 0.28 * (place - 1) for i in rows]
        bars = axes.barh(places, ratios, 0.26, color=color, label=NAMES.get(library, library))
        axes.bar_label(bars, fmt="%.1f×", padding=3, fontsize=8)
    axes.set_yticks(range(len(names)), [WORK[name].title for name in names])
    axes.set_xlabel("steps per second, relative to Stable-Baselines3")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"measure only these again: {', '.join(WORK)}")
    parser.add_argument("--peers", required=True, help="a Python with Stable-Baselines3 and SBX")
    arguments = parser.parse_args()
    pythons = {"sb3": arguments.peers, "sbx": arguments.peers}
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in arguments.rows or WORK:
        results[name] = measure_row(name, pythons, results)
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")
        page = DOCS / "speed.md"
        page.write_text(re.sub(r"(?m)(^\|.*\n)+", table(results), page.read_text(), count=1))
        draw(results, DOCS / "images" / "speed.png")
        print(table({name: results[name]}), flush=True)


if __name__ == "__main__":
    main()
