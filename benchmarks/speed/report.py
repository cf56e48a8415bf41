"""The tables and the chart of docs/speed.md, from what was measured."""

import statistics
from pathlib import Path
from typing import Any

from work import WORK

NAMES = {
    "sb3": "Stable-Baselines3",
    "sbx": "SBX",
    "hookrl+ShrinkQ": "hookrl with `ShrinkQ`",
    "command": "`hookrl train`",
}


def median(runs: list[dict[str, Any]], key: str = "steps_per_second") -> float:
    return statistics.median(run[key] for run in runs)


def _lines(headings: str, rows: list[list[Any]], texts: int) -> str:
    cells = headings.split("|")
    rule = "|" + "---|" * texts + "--:|" * (len(cells) - texts)
    lines = [f"| {' | '.join(map(str, row))} |" for row in [cells, *rows]]
    return "\n".join([lines[0], rule, *lines[1:]]) + "\n"


def comparison(results: dict[str, Any]) -> str:
    rows = []
    for name in (name for name in WORK if name in results):
        libraries = results[name]["libraries"]
        for library, runs in libraries.items():
            ratio = median(libraries["hookrl"]) / median(runs)
            rows.append(
                [
                    WORK[name].title if library == "hookrl" else "",
                    NAMES.get(library, library),
                    runs[0]["threads"],
                    f"{median(runs):,.0f}",
                    f"**{ratio:.{2 if ratio < 3 else 1}f}×**"
                    if library in WORK[name].peers
                    else "",
                    *(f"{median(runs, key):.1f}" for key in ("compile_seconds", "wall_seconds")),
                    f"{median(runs, 'peak_mb'):,.0f}",
                ]
            )
    return _lines("work|library|threads|steps/s|hookrl is|start (s)|process (s)|peak MB", rows, 2)


def breakdown(results: dict[str, Any]) -> str:
    rows = []
    for name in (name for name in WORK if "limit" in results.get(name, {})):
        row, own = results[name], results[name]["libraries"]["hookrl"]
        env, arithmetic = row["limit"]["env_seconds"], row["limit"]["arithmetic_seconds"]
        whole, idle = 1 / median(own), 1 / row["idle"]["steps_per_second"]
        parts = env, arithmetic, idle - env, whole - idle - arithmetic
        other = row.get("other_mode")
        rows.append(
            [
                WORK[name].title,
                own[0]["execution"],
                f"{1 / (env + arithmetic):,.0f}",
                f"{(env + arithmetic) / whole:.0%}",
                *(f"{part * 1e6:,.0f}" for part in parts),
                f"{median(own) / other['steps_per_second']:.2f}×" if other else "",
            ]
        )
    headings = (
        "work|mode|limit (steps/s)|share of it|`env.step`|arithmetic|collecting|rest of updating"
    )
    return _lines(f"{headings}|against the other mode", rows, 2)


def grid_table(results: dict[str, Any]) -> str:
    rows = []
    for name, cell in results.items():
        rates = {key: run["steps_per_second"] for key, run in cell.items() if key != "limit"}
        own, peer = rates["auto"], max(rates.get(f"sb3 on {n}", 0) for n in (1, 2))
        best = max((rates[key] for key in rates if key.startswith(("fused", "step"))), default=0)
        share = own * (cell["limit"]["env_seconds"] + cell["limit"]["arithmetic_seconds"])
        ratios = [f"{own / other:.2f}×" if other else "" for other in (peer, best)]
        rows.append([*name.split("/"), f"{own:,.0f}", f"{share:.0%}", *ratios])
    headings = "algorithm|observations|memory|copies|batch|steps/s|share of the limit"
    return _lines(f"{headings}|against Stable-Baselines3|against the best choice", rows, 3)


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    names = [n for n in WORK if "limit" in results.get(n, {}) and "sb3" in WORK[n].peers]
    # With an environment in the graph, the peer's environment is another.
    names = [name for name in names if not WORK[name].env.startswith("tensor/")]
    figure = Figure(figsize=(7, 0.65 * len(names) + 0.8), layout="constrained")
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
