"""`plot`: seeds of one setting as a band, and settings side by side."""

import math
import os
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from hookrl._plots.health import health_panels
from hookrl._plots.runs import Run, curves, group_runs
from hookrl.core.base.errors import HookRLError, import_extra, warn

Groups = Mapping[str, Sequence[Run]]
_RETURN = "episode_return_mean"
_HEALTH_COLUMNS = 3


def plot(
    folders: Any,
    metric: str | Sequence[str] = _RETURN,
    labels: Sequence[str] | None = None,
    *,
    health: bool = False,
) -> Any:
    """Draw runs, and return the matplotlib figure. A notebook shows it; `savefig` writes it.

    Each environment gets a column of panels. Runs that differ only in their seed are one line,
    their mean, in a band from the lowest to the highest.

    Args:
        folders: a run folder, a folder of runs or a `TrainResult`; or a list of those.
        metric: a column of `metrics.csv`, or a list of them, each of which gets a row of panels.
        labels: a name for each of `folders`. Default: the algorithm and its hooks.
        health: whether to draw one page of returns, losses, entropy or ε, value estimates and the
            learning rate, in place of `metric`.
    """
    is_one = isinstance(folders, str | os.PathLike) or hasattr(folders, "metrics")
    sources = [folders] if is_one else list(folders)
    metrics = [metric] if isinstance(metric, str) else list(metric)
    labels = [labels] if isinstance(labels, str) else labels
    if not (sources and metrics):
        raise HookRLError("plot needs at least one run and one metric.")
    if labels is not None and len(labels) != len(sources):
        raise HookRLError(f"There are {len(labels)} labels for {len(sources)} folders.")
    if health and metrics != [_RETURN]:
        raise HookRLError("The health view chooses its own metrics. Ask for one or the other.")
    by_env = group_runs(sources, labels)
    matplotlib = import_extra("matplotlib", "plot", "A plot")
    # Names are the user's text, in which $ is a dollar sign.
    with matplotlib.rc_context({"text.parse_math": False}):
        return _health(by_env) if health else _side_by_side(by_env, metrics)


def _figure(width: float, height: float) -> Any:
    from hookrl._plots.figures import NotebookFigure

    return NotebookFigure(figsize=(width, height), dpi=110, layout="constrained")


def _side_by_side(by_env: Mapping[str, Groups], metrics: list[str]) -> Any:
    figure = _figure(6.4 * len(by_env), 1.2 + 2.6 * len(metrics))
    grid = figure.subplots(len(metrics), len(by_env), sharex="col", squeeze=False)
    runs = [run for groups in by_env.values() for own in groups.values() for run in own]
    for row, metric in zip(grid, metrics, strict=True):
        lacking = [run for run in runs if not run.has(metric)]
        if len(lacking) == len(runs):
            lacking[0].series(metric)  # It names the cause.
        elif lacking:
            warn(f"{lacking[0].name} has no value of {metric}, so that panel leaves it out.")
        for axes, groups in zip(row, by_env.values(), strict=True):
            _draw(axes, groups, [metric], names_groups=True)
            axes.set_ylabel(metric)
    for top, bottom, env in zip(grid[0], grid[-1], by_env, strict=True):
        top.set_title(textwrap.fill(env, 60, max_lines=3))
        bottom.set_xlabel("environment steps")
        bottom.locator_params("x", nbins=6)
    return figure


def _health(by_env: Mapping[str, Groups]) -> Any:
    if len(by_env) > 1:
        raise HookRLError(f"The health view is of one environment, and got {', '.join(by_env)}.")
    ((env, groups),) = by_env.items()
    runs = [run for own in groups.values() for run in own]
    panels = health_panels(list(dict.fromkeys(name for run in runs for name in run.metrics)))
    if not panels:
        raise HookRLError(f"{runs[0].name} has no metrics yet.")
    rows = math.ceil(len(panels) / _HEALTH_COLUMNS)
    figure = _figure(4 * _HEALTH_COLUMNS, 0.6 + 2.6 * rows)
    for number, (title, metrics) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, _HEALTH_COLUMNS, number)
        _draw(axes, groups, metrics, names_groups=len(groups) > 1)
        axes.set_title(title, fontsize="medium")
        axes.locator_params("x", nbins=4)
    settings = "; ".join(label + _band(own) for label, own in groups.items())
    figure.suptitle("\n".join(filter(None, [env, settings])))
    figure.supxlabel("environment steps", fontsize="medium")
    return figure


def _band(runs: Sequence[Run]) -> str:
    return f": mean and range of {len(runs)} runs" if len(runs) > 1 else ""


def _draw(axes: Any, groups: Groups, metrics: list[str], names_groups: bool) -> None:
    """A setting keeps its colour in every panel."""
    lines, names = [], []
    for place, (label, runs) in enumerate(groups.items()):
        for order, metric in enumerate(metrics):
            if not (own := [run for run in runs if run.has(metric)]):
                continue
            steps, values = curves(own, metric)
            color = f"C{place if names_groups else order}"
            style = ("-", "--", ":", "-.")[order % 4] if names_groups else "-"
            marker = "o" if len(steps) == 1 else ""
            lines += axes.plot(steps, values.mean(0), color=color, linestyle=style, marker=marker)
            axes.fill_between(steps, values.min(0), values.max(0), color=color, alpha=0.2, lw=0)
            parts = [label] if names_groups else []
            if len(metrics) > 1:
                parts.append(metric)
            names.append(", ".join(parts) + (_band(own) if len(metrics) == 1 else ""))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    if lines and (names_groups or len(metrics) > 1):
        axes.legend(lines, names, fontsize="small")
