"""Draw learning curves: seeds of one setting as a band, and settings side by side."""

import argparse
import json
import textwrap
from pathlib import Path
from typing import Any

from hookrl.core.base.errors import HookRLError, did_you_mean, import_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", type=Path, nargs="+", metavar="DIR", help="runs, or folders of them"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("curves.png"), metavar="FILE", help=".png or .svg"
    )
    parser.add_argument("--metric", default="episode_return_mean", help="a column of metrics.csv")


def _setting(run: dict[str, Any], folder: Path) -> tuple[str, str, str]:
    """A run's environment, its label, and all else that must be the same among seeds."""
    from hookrl.core.base.run_layout import policies_in

    try:
        env, policies = run["env_name"], policies_in(run)
        names = [
            [each["algorithm"]["name"], *(x["name"] for x in each["hooks"])] for each in policies
        ]
        label = ", ".join(dict.fromkeys(map(" + ".join, names)))
        if "team" in run:
            label += f", a team of {len(policies)}"
        # Runs from before and after a change of defaults are one setting.
        config = [{**each["config"], "seed": None, "defaults_version": None} for each in policies]
    except (KeyError, TypeError, AttributeError) as error:
        raise HookRLError(
            f"The run.json of {folder} is damaged: its env, algorithm, hooks or config is missing "
            "or of the wrong type."
        ) from error
    rest = [run.get(key) for key in ("observation_space", "dataset", "eval_env_name", "team")]
    return str(env or "unnamed environment"), label, json.dumps([config, rest], sort_keys=True)


def group_runs(folders: list[Path]) -> dict[str, dict[str, list[Path]]]:
    """Runs by environment and then by label. Those that differ only in their seed share a label."""
    from hookrl.core.base.run_layout import is_run, read_run

    groups: dict[tuple[str, str, str], list[Path]] = {}
    for given in folders:
        inner = [] if is_run(given) else sorted(filter(is_run, given.glob("[!.]*")))
        for folder in inner or [given]:
            members = groups.setdefault(_setting(read_run(folder), folder), [])
            if folder not in members:
                members.append(folder)
    panels: dict[str, dict[str, list[Path]]] = {}
    for (env, name, _), members in groups.items():
        if sum(key[:2] == (env, name) for key in groups) > 1:
            name += f" ({members[0]}, …)" if len(members) > 1 else f" ({members[0]})"
        while name in panels.setdefault(env, {}):
            name += "′"
        panels[env][name] = members
    return panels


def curves(folders: list[Path], metric: str) -> tuple[Any, Any]:
    """The timesteps that all the runs have reached, and each run's values at them."""
    import numpy as np

    from hookrl.core.base.metrics_file import heading, read_metrics

    series = []
    for folder in folders:
        rows = read_metrics(folder)
        column = heading(metric) if rows and heading(metric) in rows[0] else metric
        if rows and column not in rows[0]:
            raise HookRLError(f"{folder} has no metric {metric}.{did_you_mean(metric, rows[0])}")
        try:
            points = [(int(row["timestep"]), float(row[column])) for row in rows if row[column]]
        except ValueError as error:
            raise HookRLError(f"In the metrics.csv of {folder}, under {metric}: {error}.") from None
        if not points:
            raise HookRLError(f"{folder} has no value of {metric} yet.")
        series.append(np.transpose(points))
    first, last = max(x[0] for x, _ in series), min(x[-1] for x, _ in series)
    steps = np.unique(np.concatenate([x[(first <= x) & (x <= last)] for x, _ in series]))
    return steps, np.array([np.interp(steps, x, y) for x, y in series])


def run(arguments: argparse.Namespace) -> None:
    from hookrl.core.base.archive import atomic_file, writing

    out, panels = arguments.out, group_runs(arguments.folders)
    if out.suffix.lower() not in (".png", ".svg"):
        raise HookRLError(f"--out must end in .png or .svg, and is {out}.")
    matplotlib = import_extra("matplotlib", "plot", "hookrl plot")
    from matplotlib.figure import Figure

    # Names are the user's text, in which $ is a dollar sign.
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(6.4 * len(panels), 3.8), layout="constrained")
        for number, (env, groups) in enumerate(panels.items(), 1):
            axes, lines, labels = figure.add_subplot(1, len(panels), number), [], []
            for label, members in groups.items():
                steps, values = curves(members, arguments.metric)
                lines += axes.plot(steps, values.mean(0), marker="o" if len(steps) == 1 else "")
                color = lines[-1].get_color()
                axes.fill_between(steps, values.min(0), values.max(0), color=color, alpha=0.2, lw=0)
                if len(members) > 1:
                    label += f": mean and range of {len(members)} seeds"
                labels.append(label)
            axes.set(
                title=textwrap.fill(env, 60, max_lines=3),
                xlabel="environment steps",
                ylabel=arguments.metric,
            )
            axes.xaxis.set_major_formatter("{x:,.0f}")
            axes.grid(alpha=0.3)
            axes.legend(lines, labels, fontsize="small")
        with writing(out):
            out.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(out) as file:
            figure.savefig(file, format=out.suffix[1:].lower(), dpi=110)
    print(f"Wrote {out}.")
