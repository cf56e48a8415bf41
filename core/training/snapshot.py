"""A session as JSON and arrays: all that an exact resume needs beside the policy."""

import warnings
from typing import Any

import numpy as np
import tree

from hookrl.core.base.errors import CheckpointError, DataError
from hookrl.core.graph.engine import Engine
from hookrl.core.graph.state import assign_values
from hookrl.core.training.dataset_feed import DatasetFeed
from hookrl.core.training.feeds import EnvFeed
from hookrl.core.training.host_envs import EnvList
from hookrl.core.training.journal import Journal
from hookrl.core.training.runner_feed import RunnerFeed
from hookrl.core.training.session import Session


def _variables(session: Session) -> dict[str, Any]:
    return {**session.loop.variables, **session.feed.variables}


def _fingerprint(session: Session) -> str | None:
    return session.feed.fingerprint if isinstance(session.feed, DatasetFeed) else None


def take_snapshot(engine: Engine, session: Session) -> tuple[dict[str, Any], dict[str, Any]]:
    used = {f"store/{name}": rows for name, rows in session.loop.store.used_rows().items()}
    arrays = {
        name: np.asarray(variable[: used[name]] if name in used else variable.numpy())
        for name, variable in _variables(session).items()
    }
    feed, episodes = session.feed, []
    failed = isinstance(feed, EnvFeed) and feed.needs_reset
    if isinstance(feed, EnvFeed) and isinstance(feed.envs, EnvList) and not failed:
        for index, journal in enumerate(feed.envs.journals):
            steps = None if journal.actions is None else len(journal.actions)
            random_state = tree.map_structure(
                lambda x: np.asarray(x).tolist(), journal.random_state
            )
            episodes.append({"seed": journal.seed, "random_state": random_state, "steps": steps})
            for i, leaves in enumerate(zip(*map(tree.flatten, journal.actions or []), strict=True)):
                arrays[f"actions/{index}/{i}"] = np.array(leaves)
    data = {
        "timestep": int(engine.timestep),
        "num_envs": session.loop.num_envs,
        "episode_count": session.episode_count,
        "recent_episodes": list(session.recent),
        "open_episodes": None if failed else episodes,
        "dataset": _fingerprint(session),
    }
    return data, arrays


def restore_snapshot(
    engine: Engine, session: Session, data: dict[str, Any], arrays: dict[str, Any]
) -> None:
    if data["num_envs"] != session.loop.num_envs:
        raise CheckpointError(
            f"The run had {data['num_envs']} environments, and this is {session.loop.num_envs}. "
            "Pass the same kind of env as it was trained on."
        )
    if data.get("dataset") != _fingerprint(session):
        had = "another dataset" if data.get("dataset") else "an environment"
        raise CheckpointError(f"The run was trained on {had}. Pass the same again.")
    variables = _variables(session)
    values = {name: array for name, array in arrays.items() if not name.startswith("actions/")}
    for name in (f"store/{name}" for name in session.loop.store.used_rows()):
        if name in values and values[name].shape[1:] == variables[name].shape[1:]:
            unused = max(0, variables[name].shape[0] - len(values[name]))
            values[name] = np.pad(values[name], [(0, unused), (0, 0)])
    try:
        assign_values(variables, values)
    except DataError as error:
        raise CheckpointError(f"The run's stored steps don't fit its hooks. {error}") from error
    session.episode_count = data["episode_count"]
    session.recent.extend(map(tuple, data["recent_episodes"]))
    feed = session.feed
    obstacle = (
        "the episodes of runners cannot be replayed" if isinstance(feed, RunnerFeed) else None
    )
    if isinstance(feed, EnvFeed):
        obstacle = _reopen_episodes(engine, feed, data["open_episodes"], arrays)
        feed.needs_reset = obstacle is not None
    if obstacle:
        warnings.warn(
            f"New episodes start here, so the run is not exactly as if it had never stopped: "
            f"{obstacle}.",
            RuntimeWarning,
            stacklevel=2,
        )


def _reopen_episodes(
    engine: Engine, feed: EnvFeed, episodes: list[Any] | None, arrays: dict[str, Any]
) -> str | None:
    """Replay each open episode. Returns why that failed, if it did."""
    if episodes is None:
        return "the environment had failed"
    if (envs := feed.envs) is None:
        return None  # A TensorEnv's state is among the variables.
    if not (isinstance(envs, EnvList) and episodes):
        return "the episodes of a VectorEnv cannot be replayed"
    expected = feed.collector.observations()
    for index, episode in enumerate(episodes):
        if episode["steps"] is None:
            return "an episode was too long to record"
        leaves = [
            arrays.get(f"actions/{index}/{i}") for i in range(len(engine.actions.reader.paths))
        ]
        actions = [envs.action(leaves, step) for step in range(episode["steps"])]
        journal = Journal(episode["seed"], episode["random_state"], actions)
        try:
            obs = journal.replay(envs.envs[index])
        except Exception as error:  # In another state, the old actions may well be illegal.
            return f"replaying an episode's actions raised {error!r}"
        seen = [] if obs is None else engine.observations.arrays(obs, batched=False)
        if not seen or any((a != b[index]).any() for a, b in zip(seen, expected, strict=True)):
            return "replaying an episode's actions gave other observations"
        envs.journals[index] = journal
    return None
