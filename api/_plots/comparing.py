"""The figures of a comparison: learning curves, intervals, and performance profiles."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hookrl._experiments import estimates
from hookrl._experiments.tables import Variant
from hookrl._plots.drawing import new_figure, plain_text
from hookrl._plots.runs import Run, curves

KINDS = ("curves", "intervals", "profiles")
_COLUMNS, _THRESHOLDS, _PROFILE_RESAMPLES = 3, 201, 2000


def draw(
    kinds: Sequence[str],
    variants: Sequence[Variant],
    samples: Mapping[str, list[Any]],
    runs: Mapping[str, Mapping[str, list[Run]]],
    metric: str,
    by_seconds: bool,
) -> Any:
    """The kinds lie one below another. `samples` has each variant's normalised scores."""
    columns, styles = min(len(runs), _COLUMNS), _styles(variants)
    heights = {
        "curves": 3.0 * math.ceil(len(runs) / columns),
        "intervals": 1.0 + 0.35 * len(variants),
        "profiles": 3.0,
    }
    ratios = [heights[kind] for kind in kinds]
    legend_height = 0.25 * math.ceil(len(variants) / 2) if kinds != ("intervals",) else 0
    with plain_text():
        figure = new_figure(max(7.5, 4.2 * columns), sum(ratios) + legend_height)
        parts = figure.subfigures(len(kinds), 1, height_ratios=ratios, squeeze=False)[:, 0]
        for kind, part in zip(kinds, parts, strict=True):
            if kind == "curves":
                _curves(part, runs, columns, styles, metric, by_seconds)
            elif kind == "intervals":
                _intervals(part, variants, styles)
            else:
                _profiles(part.subplots(), samples, styles)
        if legend_height:
            from matplotlib.lines import Line2D

            lines = [Line2D([], [], **style) for style in styles.values()]
            figure.legend(lines, list(styles), loc="outside upper center", ncols=2, frameon=False)
    return figure


def _styles(variants: Sequence[Variant]) -> dict[str, dict[str, Any]]:
    """There are only ten colours."""
    return {
        variant.label: {"color": f"C{place}", "linestyle": ("-", "--", ":", "-.")[place // 10 % 4]}
        for place, variant in enumerate(variants)
    }


def _curves(part: Any, runs: Any, columns: int, styles: Any, metric: str, by_seconds: bool) -> None:
    for number, (task, groups) in enumerate(runs.items(), 1):
        axes = part.add_subplot(math.ceil(len(runs) / columns), columns, number)
        for label, members in groups.items():
            if members := [run for run in members if run.has(metric)]:
                x, values = curves(members, metric, by_seconds)
                axes.plot(x, values.mean(0), marker="o" if len(x) == 1 else "", **styles[label])
                band = estimates.mean_interval(values)
                axes.fill_between(x, *band, color=styles[label]["color"], alpha=0.2, lw=0)
        axes.set_title(textwrap.fill(task, 44, max_lines=2), fontsize="medium")
        axes.set_xlabel("seconds of training" if by_seconds else "steps")
        axes.set_ylabel(f"{metric}, 95% interval" if (number - 1) % columns == 0 else "")
        axes.xaxis.set_major_formatter("{x:g}" if by_seconds else "{x:,.0f}")
        axes.locator_params("x", nbins=5)
        axes.grid(alpha=0.3)


def _intervals(part: Any, variants: Sequence[Variant], styles: Any) -> None:
    panels = part.subplots(1, min(2, len(variants)), sharey=True, squeeze=False)[0]
    panels[0].use_sticky_edges = False
    for place, each in enumerate(variants):
        shown = (each.iqm, each.interval), (each.improvement, each.improvement_interval)
        for axes, (value, interval) in zip(panels, shown, strict=False):
            if interval is not None:
                low, high = interval
                axes.barh(place, high - low, 0.6, low, color=styles[each.label]["color"], alpha=0.6)
                axes.vlines(value, place - 0.3, place + 0.3, color="black")
    labels = [textwrap.fill(each.label, 36, max_lines=2) for each in variants]
    panels[0].set_yticks(range(len(variants)), labels)
    panels[0].set_ylim(len(variants) - 0.5, -0.5)
    panels[0].set_xlabel("interquartile mean of\nnormalised scores")
    for axes in panels:
        axes.grid(axis="x", alpha=0.3)
    for axes in panels[1:]:
        axes.axvline(0.5, color="grey", linestyle=":")
        axes.set(xlim=(-0.02, 1.02), xlabel="probability of improvement\non the first")


def _profiles(axes: Any, samples: Mapping[str, list[Any]], styles: Any) -> None:
    scores = np.concatenate([sample for own in samples.values() for sample in own])
    margin = 0.02 * (np.ptp(scores) or 1)
    thresholds = np.linspace(scores.min() - margin, scores.max() + margin, _THRESHOLDS)
    shares = estimates.shares_above(thresholds)
    for label, own in samples.items():
        axes.step(thresholds, shares(*own), where="post", **styles[label])
        band = estimates.bootstrap(shares, own, _PROFILE_RESAMPLES)
        color = styles[label]["color"]
        axes.fill_between(thresholds, *band, step="post", color=color, alpha=0.2, lw=0)
    axes.set(xlabel="normalised score", ylabel="share of runs above it")
    axes.grid(alpha=0.3)
