"""The tables and the chart of docs/speed.md, from what was measured."""

import statistics
from pathlib import Path
from typing import Any

from work import WORK

NAMES = {"sb3": "Stable-Baselines3", "sbx": "SBX", "rejax": "rejax", "rltools": "RLtools"}


def median(runs: list[dict[str, Any]], key: str = "steps_per_second") -> float:
    return statistics.median(run[key] for run in runs)


def _lines(headings: str, rows: list[list[Any]], texts: int) -> str:
    cells = headings.split("|")
    rule = "|" + "---|" * texts + "--:|" * (len(cells) - texts)
    lines = [f"| {' | '.join(map(str, row))} |" for row in [cells, *rows]]
    return "\n".join([lines[0], rule, *lines[1:]]) + "\n"


def _share(rate: float, limit: dict[str, float]) -> str:
    return f"{rate * (limit['env_seconds'] + limit['arithmetic_seconds']):.0%}"


def comparison(results: dict[str, Any]) -> str:
    rows = []
    for name in (name for name in WORK if name in results):
        libraries = results[name]["libraries"]
        own = libraries["hookrl"]
        ratios = [median(own) / median(libraries[x]) if x in libraries else 0 for x in NAMES]
        rows.append(
            [
                WORK[name].title,
                f"{median(own):,.0f}",
                *(f"**{x:.{2 if x < 3 else 1}f}×**" if x else "" for x in ratios),
                _share(median(own), results[name]["limit"]),
                f"{median(own, 'compile_seconds'):.0f}",
            ]
        )
    return _lines(f"work|steps/s|{'|'.join(NAMES.values())}|share of the limit|start (s)", rows, 1)


def grid_table(results: dict[str, Any]) -> str:
    rows = []
    for name, cell in results.items():
        rates = {key: run["steps_per_second"] for key, run in cell.items() if key != "limit"}
        own, peer = rates["auto"], max(rates.get(f"sb3 on {n}", 0) for n in (1, 2))
        best = max((rates[key] for key in rates if key.startswith(("fused", "step"))), default=0)
        ratios = [f"{own / other:.2f}×" if other else "" for other in (peer, best)]
        rows.append([*name.split("/"), f"{own:,.0f}", _share(own, cell["limit"]), *ratios])
    headings = "algorithm|observations|memory|copies|batch|steps/s|share of the limit"
    return _lines(f"{headings}|against Stable-Baselines3|against the best choice", rows, 3)


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    names = [n for n in WORK if n in results and "sb3" in WORK[n].peers]
    # With an environment in the graph, the peer's environment is another.
    names = [name for name in names if not WORK[name].env.startswith("tensor/")]
    figure = Figure(figsize=(7, 0.55 * len(names) + 0.8), layout="constrained")
    axes = figure.add_subplot()
    for place, (library, color) in enumerate({"hookrl": "C0", "sbx": "C1", "sb3": "0.6"}.items()):
        rows = {i: results[name]["libraries"] for i, name in enumerate(names)}
        rows = {i: row for i, row in rows.items() if library in row}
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
