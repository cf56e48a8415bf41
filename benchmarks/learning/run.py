"""Makes the learning tables and their curves, in docs/learning.md and docs/images/learning.png."""

import argparse
import contextlib
import dataclasses
import json
import math
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import against_time
import filelock
import numpy as np
from one_run import RUNS, folder_of, run_of
from tasks import SECTIONS, TASKS, Task

from hookrl._experiments.runs import run_all
from hookrl._experiments.workers import Failure, Workers

RESULTS = Path(__file__).with_name("results.json")
DOCS = Path(__file__).parents[2] / "docs"
REMARKS = {
    "return": "",
    "success": ": % of goals",
    "cost": ": cost of an episode",
    "wins": ": % won",
    "losses": ": % lost",
}


def read_results() -> dict[str, Any]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


@contextlib.contextmanager
def changing_results() -> Iterator[dict[str, Any]]:
    """Under a lock, as another call may be measuring other rows."""
    with filelock.FileLock(RUNS / "results.lock"):
        yield (results := read_results())
        lines = [f"{json.dumps(name)}: {json.dumps(results[name])}" for name in sorted(results)]
        RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def verdict(task: Task, mean: float, results: dict[str, Any]) -> str:
    """The row's target, and whether its mean misses it."""

    def mean_of(name: str) -> float:
        return float(np.mean([each["return"] for each in results[name]]))

    try:
        least = task.target(mean_of) if callable(task.target) else task.target
    except KeyError as missing:
        return f"needs the row {missing}"
    most = task.ceiling
    limits = [
        f"{sign} {round(x, 2 if abs(x) < 1 else 1):g}"
        for sign, x in (("≥", least), ("≤", most))
        if x is not None
    ]
    missed = (least is not None and mean < least) or (most is not None and mean > most)
    return ", ".join(limits) + (" (missed)" if missed else "")


def row(task: Task, returns: list[float], seconds: float, results: dict[str, Any]) -> str:
    digits = 2 if 0 < abs(np.mean(returns)) < 1 else 1
    cells = [
        task.label,
        task.env + (", offline" if task.is_offline else REMARKS[task.measure]),
        f"{task.steps:,}",
        len(returns),
        f"{np.mean(returns):.{digits}f} ± {np.std(returns):.{digits}f}",
        f"{min(returns):.{digits}f}",
        verdict(task, float(np.mean(returns)), results),
        task.published,
        f"{seconds:.0f}",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def table(tasks: list[Task], results: dict[str, Any]) -> str:
    lines = [
        "| algorithm | environment | steps | seeds | result | lowest seed | target | published | seconds |",  # noqa: E501
        "|---|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for task in tasks:
        if task.name not in results:
            continue
        runs = results[task.name]
        if chosen := runs[0].get("chosen"):
            task = dataclasses.replace(task, algorithm=chosen)
        seconds = float(np.mean([each["seconds"] for each in runs]))
        if task.halfway_target is not None:
            half = dataclasses.replace(
                task, steps=task.steps // 2, target=task.halfway_target, published=""
            )
            lines.append(row(half, [each["halfway"] for each in runs], seconds / 2, results))
        lines.append(row(task, [each["return"] for each in runs], seconds, results))
        for note in (note for note in task.replayed_with if note in runs[0]):
            other = dataclasses.replace(task, note=note, target=None, published="")
            lines.append(row(other, [each[note] for each in runs], seconds, results))
    return "\n".join(lines) + "\n"


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    tasks = [task for task in TASKS if task.name in results and task.has_curve]
    rows = math.ceil(len(tasks) / 4)
    figure = Figure(figsize=(13, 2.5 * rows), layout="constrained")
    for number, task in enumerate(tasks, 1):
        axes = figure.add_subplot(rows, 4, number)
        for each in results[task.name]:
            steps, means = np.transpose(each["curve"])
            axes.plot(steps / 1000, means, linewidth=1)
        axes.set_title(f"{task.label}\n{task.env}", fontsize=9)
    figure.supxlabel("thousand steps")
    figure.supylabel("mean return of the last 100 training episodes")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=80)


def whole_rows(results: dict[str, Any]) -> dict[str, Any]:
    """The seeds that finished would flatter a row if another has failed."""
    short = [task.name for task in TASKS if 0 < len(results.get(task.name, [])) < task.seeds]
    for name in short:
        print(f"{name} is left out, as it lacks a seed.")
    return {name: runs for name, runs in results.items() if name not in short}


def publish(results: dict[str, Any]) -> None:
    page, tables = DOCS / "learning.md", (table(tasks, results) for tasks in SECTIONS.values())
    page.write_text(
        re.sub(r"(?m)(^\|.*\n)+", lambda _: next(tables), page.read_text(), count=len(SECTIONS))
    )
    draw(results, DOCS / "images" / "learning.png")
    against_time.draw(results, DOCS / "images" / "against-time.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="measure only the rows that match this")
    parser.add_argument("--again", action="store_true", help="drop the runs that those rows have")
    parser.add_argument(
        "--jobs", type=int, help="runs to make at once (default: one for each core)"
    )
    arguments = parser.parse_args()
    chosen = {task.name: task for task in TASKS if re.search(arguments.only, task.name)}
    for task in chosen.values() if arguments.again else ():
        shutil.rmtree(folder_of(task), ignore_errors=True)
        with changing_results() as results:
            results.pop(task.name, None)
    results = read_results()
    runs = [
        run_of(task, seed)
        for task in chosen.values()
        for seed in range(task.seeds)
        if seed not in [each["seed"] for each in results.get(task.name, [])]
    ]
    with Workers(arguments.jobs) as workers:
        for run, result in run_all(runs, workers, shown=True):
            if not isinstance(result, Failure):
                task, measured = chosen[run.kind], {"seed": run.seed, **result["row"]}
                with changing_results() as results:
                    own = [*results.get(task.name, []), measured]
                    results[task.name] = sorted(own, key=lambda each: each["seed"])
    publish(whole_rows(read_results()))


if __name__ == "__main__":
    main()
