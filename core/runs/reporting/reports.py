"""The metrics of one report, and the warning about a run that has made no update."""

import math
from collections.abc import Mapping
from typing import Any

from hookrl.core.agent.parts import Agent
from hookrl.core.loop.feeds.dataset_feed import DatasetFeed
from hookrl.core.loop.group import Group
from hookrl.core.ops.losses import warn_if_infinite_kl_divergence
from hookrl.core.ops.values import prefixed
from hookrl.core.runs.playing.eval_result import EvalResult
from hookrl.core.runs.session import Session


def report(
    session: Session,
    agents: Mapping[str, Agent],
    is_team: bool,
    rate: float,
    evaluation: EvalResult | None,
) -> dict[str, Any]:
    """A team's stats stand under `policies/<name>/`, and each agent's under `agents/<id>/`."""
    updates = [int(group.counters.num_grad_updates) for group in session.loop.learners]
    metrics = {
        "timestep": session.timestep,
        **session.scores.metrics(),
        "eval_return_mean": evaluation.mean_return if evaluation else math.nan,
        "steps_per_second": rate,
        "num_grad_updates": sum(updates),
        **session.info_means.metrics(evaluation),
    }
    for name, group in session.groups.items():
        stats = group.stats.take() if isinstance(group, Group) else {}
        if stats and not isinstance(session.feed, DatasetFeed):
            stats = agents[name].exploration.metrics(group.counters.timestep) | stats
        if math.isinf(stats.get("kl", 0.0)):
            warn_if_infinite_kl_divergence(stats["kl"])
        if is_team and session.seating:
            stats["episode_return_mean"] = session.scores.mean_return(session.seating[name])
            stats["timestep"] = int(group.counters.timestep)
            stats["num_grad_updates"] = int(group.counters.num_grad_updates)
            stats = prefixed(f"policies/{name}/", stats)
        metrics |= {key: value for key, value in stats.items() if key not in metrics}
    evaluated: Mapping[Any, float] = evaluation.agent_returns if evaluation else {}
    for ids in (session.seating or {}).values():
        for agent in ids:
            metrics[f"agents/{agent}/episode_return_mean"] = session.scores.mean_return([agent])
            metrics[f"agents/{agent}/eval_return_mean"] = evaluated.get(agent, math.nan)
    return metrics


def warn_of_no_update(agent: Agent, group: Group, name: str | None) -> None:
    experience = group.experience
    iteration = max(1, experience.fragment_length * group.num_lanes)
    needed = (experience.source.learning_starts // iteration + 1) * iteration
    whose = f" of {name!r}" if name else ""
    steps = "steps of its agents" if experience.has_agents else "steps"
    agent.warn_once(
        f"There has been no update yet, so training has changed no weight{whose}. The first comes "
        f"after {needed:,} {steps}. Train for longer, or lower num_envs, rollout_fragment_length "
        "or any num_steps_sampled_before_learning_starts.",
        topic="no update",
    )
