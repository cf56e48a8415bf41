"""Draws the returns on DeepMind Control against the time that training has taken."""

from pathlib import Path
from typing import Any

import numpy as np
from environments import CONTROL
from tasks import TASKS

ALGORITHMS = ("sac", "simba", "tdmpc2")
_REPORTS = 5  # For each point.


def recent_returns(run: dict[str, Any]) -> tuple[Any, Any]:
    """Minutes, and the mean return since the point before.

    A run has 100 episodes of one length, so each mean of its curve is that of all episodes so far.
    """
    steps, means = np.transpose([[0, 0], *run["curve"][_REPORTS - 1 :: _REPORTS]])
    return steps[1:] / steps[-1] * run["seconds"] / 60, np.diff(steps * means) / np.diff(steps)


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    envs = list(dict.fromkeys(task.env for task in TASKS if task.env.startswith(CONTROL)))
    figure = Figure(figsize=(12, 3.2), layout="constrained")
    for env, axes in zip(envs, figure.subplots(1, len(envs), sharey=True), strict=True):
        for place, algorithm in enumerate(ALGORITHMS):
            if runs := results.get(f"{algorithm} {env}"):
                minutes, returns = np.stack([recent_returns(each) for each in runs], 1)
                minutes, colour = minutes.mean(0), f"C{place}"
                axes.plot(minutes, returns.mean(0), ".-", color=colour, label=algorithm)
                axes.fill_between(minutes, returns.min(0), returns.max(0), color=colour, alpha=0.15)
        axes.set(title=env.removeprefix(CONTROL).removesuffix("-v0"), xlim=0, ylim=(0, 1000))
    figure.axes[0].legend(loc="lower right")
    figure.supxlabel("minutes of training, with a point for each 5,000 steps")
    figure.supylabel("return while exploring")
    figure.savefig(path, dpi=90)
