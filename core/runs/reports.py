"""What a run tells of itself at each report: its metrics, and its progress."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import tqdm

from hookrl.core.base.text import format_return
from hookrl.core.loop.group import Group
from hookrl.core.loop.logged import DatasetFeed
from hookrl.core.ops.losses import warn_if_infinite_kl_divergence
from hookrl.core.ops.variables import prefixed
from hookrl.core.parts.parts import Parts
from hookrl.core.runs.evaluate import EvalResult, last_infos
from hookrl.core.runs.session import Session
from hookrl.core.teams.roster import Roster

_BAR = "{percentage:3.0f}%|{bar:24}| {desc}  {remaining} left"
_PLAIN_LINES = 10


def report(
    session: Session, roster: Roster, rate: float, evaluation: EvalResult | None
) -> dict[str, Any]:
    """A team's stats stand under `policies/<name>/`, and each agent's under `agents/<id>/`."""
    updates = [int(group.counters.num_grad_updates) for group in session.loop.learners]
    metrics = {
        "timestep": session.timestep,
        **session.scores.metrics(),
        "eval_return_mean": evaluation.mean_return if evaluation else math.nan,
        "steps_per_second": rate,
        "num_grad_updates": sum(updates),
        **session.feed.metrics(),
        **session.info_means.metrics(last_infos(evaluation) if evaluation else ()),
    }
    for name, group in session.groups.items():
        stats = group.stats.take() if isinstance(group, Group) else {}
        if stats and not isinstance(session.feed, DatasetFeed):
            stats = roster.parts[name].exploration.metrics(group.counters.timestep) | stats
        if math.isinf(stats.get("kl", 0.0)):
            warn_if_infinite_kl_divergence(stats["kl"])
        if roster.is_team:
            stats["episode_return_mean"] = session.scores.mean_return(session.seating.ids[name])
            stats["timestep"] = int(group.counters.timestep)
            stats["num_grad_updates"] = int(group.counters.num_grad_updates)
            stats = prefixed(f"policies/{name}/", stats)
        metrics |= {key: value for key, value in stats.items() if key not in metrics}
    evaluated: Mapping[Any, float] = evaluation.agent_returns if evaluation else {}
    for ids in session.seating.ids.values() if session.seating.are_named else ():
        for agent in ids:
            metrics[f"agents/{agent}/episode_return_mean"] = session.scores.mean_return([agent])
            metrics[f"agents/{agent}/eval_return_mean"] = evaluated.get(agent, math.nan)
    return metrics


def warn_of_no_update(parts: Parts, group: Group, name: str | None) -> None:
    experience = group.experience
    iteration = max(1, experience.fragment_length * group.num_lanes)
    needed = (experience.source.learning_starts // iteration + 1) * iteration
    whose = f" of {name!r}" if name else ""
    steps = "steps of its agents" if experience.may_wait else "steps"
    parts.warn_once(
        f"There has been no update yet, so training has changed no weight{whose}. The first comes "
        f"after {needed:,} {steps}. Train for longer, or lower num_envs, rollout_fragment_length "
        "or any num_steps_sampled_before_learning_starts.",
        topic="no update",
    )


class Progress:
    """Writes to the standard output as it is when this is made, or nothing if not `shown`."""

    def __init__(self, first: int, last: int, shown: bool) -> None:
        self._first, self._last, self._shown = first, last, shown
        self._stream = sys.stdout
        self._lines = 0
        self._bar: Any = None

    def say(self, text: str) -> None:
        if self._shown:
            self.close()
            print(text, file=self._stream, flush=True)

    def update(self, metrics: Mapping[str, Any]) -> None:
        if not self._shown:
            return
        total = max(1, self._last - self._first)
        done = min(total, metrics["timestep"] - self._first)
        text = self._describe(metrics)
        if self._stream.isatty() or _is_notebooks(self._stream):
            if self._bar is None:
                self._bar = tqdm.tqdm(
                    desc=text, total=total, initial=done, file=self._stream, bar_format=_BAR
                )
            self._bar.set_description_str(text, refresh=False)
            self._bar.update(done - self._bar.n)
        elif done * _PLAIN_LINES // total > self._lines:
            self._lines = done * _PLAIN_LINES // total
            self.say(text)

    def _describe(self, metrics: Mapping[str, Any]) -> str:
        parts = [f"{metrics['timestep']:,}/{self._last:,} steps"]
        if not math.isnan(metrics["episode_return_mean"]):
            parts.append(f"return {format_return(metrics['episode_return_mean'])}")
        else:
            if not math.isnan(metrics.get("loss", math.nan)):
                parts.append(f"loss {metrics['loss']:.4g}")
            if not math.isnan(metrics["eval_return_mean"]):
                parts.append(f"evaluation {format_return(metrics['eval_return_mean'])}")
        parts.append(f"{metrics['steps_per_second']:,.0f} steps/s")
        return "  ".join(parts)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _is_notebooks(stream: Any) -> bool:
    """A notebook is no terminal, and yet it redraws a line."""
    return type(stream).__module__.startswith("ipykernel")
