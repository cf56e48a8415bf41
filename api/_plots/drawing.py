"""`plot`: seeds of one setting as a band, and settings side by side."""

import math
import numbers
import os
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hookrl._plots.health import health_panels
from hookrl._plots.runs import Run, curves, group_runs, sources_of
from hookrl.core.base.errors import HookRLError, import_extra, warn
from hookrl.core.base.text import format_return

Groups = Mapping[str, Sequence[Run]]
_RETURN = "episode_return_mean"
_RETURNS = (_RETURN, "eval_return_mean")
_HEALTH_COLUMNS = 3


def plot(
    folders: Any,
    metric: str | Sequence[str] = _RETURN,
    labels: Sequence[str] | None = None,
    *,
    health: bool = False,
    baseline: Any = None,
) -> Any:
    """Draw runs, and return the matplotlib figure. A notebook shows it; `savefig` writes it.

    Each environment gets a column of panels. Runs that differ only in their seed are one line,
    their mean, in a band from the lowest to the highest. One that is unfinished is a dotted line.

    Args:
        folders: a run folder, a sweep, a folder of runs or a `TrainResult`; or a list of those.
            Or the CSV files of `hookrl eval --trace`, whose first episodes it draws step by step.
        metric: a column of `metrics.csv`, or a list of them, each of which gets a row of panels.
        labels: a name for each of `folders`. Default: the algorithm and its hooks.
        health: whether to draw one page of returns, losses, entropy or ε, value estimates and the
            learning rate, in place of `metric`.
        baseline: a return to draw as a line: a number, or the result of `evaluate`. Or a rule or a
            policy, which then plays the episodes of the runs' evaluations.
    """
    sources, labels = sources_of(folders, labels)
    metrics = [metric] if isinstance(metric, str) else list(metric)
    if not (sources and metrics):
        raise HookRLError("plot needs at least one run and one metric.")
    if any(map(_is_trace, sources)):
        if (
            health
            or baseline is not None
            or metrics != [_RETURN]
            or not all(map(_is_trace, sources))
        ):
            raise HookRLError("A trace is drawn as it is, and only beside other traces.")
        from hookrl._plots.traces import draw_traces

        with plain_text():
            return draw_traces(list(map(Path, sources)), labels, new_figure)
    if health and metrics != [_RETURN]:
        raise HookRLError("The health view chooses its own metrics. Ask for one or the other.")
    by_env = group_runs(sources, labels)
    if baseline is not None and not (
        set(metrics) & set(_RETURNS) and len(by_env) == 1 and not health
    ):
        raise HookRLError("A baseline is a line in a plot of one environment's returns.")
    with plain_text():
        figure = _health(by_env) if health else _side_by_side(by_env, metrics)
        if baseline is not None:
            _draw_baseline(figure, _return_of(baseline, by_env))
    return figure


def _is_trace(source: Any) -> bool:
    is_path = isinstance(source, str | os.PathLike)
    return is_path and Path(source).suffix.lower() == ".csv" and not Path(source).is_dir()


def plain_text() -> Any:
    """Names are the user's text, in which $ is a dollar sign."""
    return import_extra("matplotlib", "plot", "A plot").rc_context({"text.parse_math": False})


def _return_of(baseline: Any, by_env: Mapping[str, Groups]) -> float:
    """A rule or a policy plays the episodes that the first run was evaluated in."""
    if isinstance(baseline, numbers.Real) or hasattr(baseline, "mean_return"):
        return float(getattr(baseline, "mean_return", baseline))
    from hookrl.core.envs.ids import recorded_env

    run = next(run for groups in by_env.values() for own in groups.values() for run in own)
    described = run.described
    try:
        env = recorded_env(described.get("eval_env") or described.get("env"), run.name)
    except HookRLError as error:
        raise HookRLError(f"{error}\nIn Python, give plot the result of evaluate.") from None
    return evaluated_as_in(described, baseline, env)


def evaluated_as_in(run: Mapping[str, Any], baseline: Any, env: Any) -> float:
    from hookrl.core.runs.evaluate import evaluate
    from hookrl.core.runs.play import RUNNING_SEED

    episodes, limit = run.get("eval_episodes", 5), run.get("eval_max_episode_steps")
    return evaluate(baseline, env, episodes, seed=RUNNING_SEED, max_episode_steps=limit).mean_return


def _draw_baseline(figure: Any, value: float) -> None:
    for axes in (each for each in figure.axes if each.get_ylabel() in _RETURNS):
        line, legend = axes.axhline(value, color="black", linestyle="--", lw=1), axes.get_legend()
        names = [
            *(text.get_text() for text in legend.get_texts()),
            f"baseline: {format_return(value)}",
        ]
        axes.legend([*legend.legend_handles, line], names, fontsize="small")


def new_figure(width: float, height: float) -> Any:
    from hookrl._plots.figures import NotebookFigure

    return NotebookFigure(figsize=(width, height), dpi=110, layout="constrained")


def _side_by_side(by_env: Mapping[str, Groups], metrics: list[str]) -> Any:
    figure = new_figure(6.4 * len(by_env), 1.2 + 2.6 * len(metrics))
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
    figure = new_figure(4 * _HEALTH_COLUMNS, 0.6 + 2.6 * rows)
    for number, (title, metrics) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, _HEALTH_COLUMNS, number)
        _draw(axes, groups, metrics, names_groups=len(groups) > 1)
        axes.set_title(title, fontsize="medium")
        axes.locator_params("x", nbins=4)
    settings = "; ".join(label + _band(own) for label, own in groups.items())
    figure.suptitle("\n".join(filter(None, [env, settings])))
    figure.supxlabel("environment steps", fontsize="medium")
    return figure


def _split(runs: Sequence[Run]) -> tuple[list[Run], list[Run]]:
    """Those that have come furthest, and those that would cut their curve short."""
    furthest = max(run.timestep for run in runs)
    return [x for x in runs if x.timestep == furthest], [x for x in runs if x.timestep < furthest]


def _band(runs: Sequence[Run]) -> str:
    whole, short = _split(runs)
    parts = [f"mean and range of {len(whole)} runs"] if len(whole) > 1 else []
    parts += ["unfinished"] if not all(run.is_finished for run in whole) else []
    if short:
        kind = "shorter" if all(run.is_finished for run in short) else "unfinished"
        parts.append(f"{len(short)} {kind}, dotted")
    return f": {'; '.join(parts)}" if parts else ""


def _draw(axes: Any, groups: Groups, metrics: list[str], names_groups: bool) -> None:
    """A setting keeps its colour in every panel."""
    lines, names = [], []
    for place, (label, runs) in enumerate(groups.items()):
        for order, metric in enumerate(metrics):
            if not (own := [run for run in runs if run.has(metric)]):
                continue
            whole, short = _split(own)
            steps, values = curves(whole, metric)
            color = f"C{place if names_groups else order}"
            style = ("-", "--", ":", "-.")[order % 4] if names_groups else "-"
            marker = "o" if len(steps) == 1 else ""
            lines += axes.plot(steps, values.mean(0), color=color, linestyle=style, marker=marker)
            axes.fill_between(steps, values.min(0), values.max(0), color=color, alpha=0.2, lw=0)
            for run in short:
                axes.plot(*run.series(metric), color=color, linestyle=":", lw=1, marker=".", ms=2)
            parts = [label] if names_groups else []
            if len(metrics) > 1:
                parts.append(metric)
            names.append(", ".join(parts) + (_band(own) if len(metrics) == 1 else ""))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    if lines and (names_groups or len(metrics) > 1):
        axes.legend(lines, names, fontsize="small")
