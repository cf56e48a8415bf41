"""A session as JSON and arrays: all that an exact resume needs beside the policy."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.agent.engine import Engine
from hookrl.core.agent.state import assign_values
from hookrl.core.base.errors import CheckpointError, DataError, warn
from hookrl.core.base.npz_files import Rows, chunk_ranges
from hookrl.core.envs.host_envs import EnvList
from hookrl.core.envs.journal import Journal
from hookrl.core.loop.dataset_feed import DatasetFeed
from hookrl.core.loop.feeds import EnvFeed
from hookrl.core.runners.feed import RunnerFeed
from hookrl.core.runs.session import Session


def _variables(session: Session) -> dict[str, Any]:
    return {**session.loop.variables, **session.feed.variables}


def _fingerprint(session: Session) -> str | None:
    return session.feed.fingerprint if isinstance(session.feed, DatasetFeed) else None


def is_stored_steps(name: str) -> bool:
    """Whether an array is one of the store's rings, which may take most of the memory."""
    return name.startswith("store/") and name.count("/") == 2


def _rows_of(variable: tf.Variable, count: int) -> Rows:
    shape, dtype = (count, *variable.shape[1:]), np.dtype(variable.dtype.as_numpy_dtype)

    def chunks() -> Iterator[Any]:
        for rows in chunk_ranges(shape, dtype):
            yield tf.gather(variable, tf.range(rows.start, rows.stop, dtype=tf.int64)).numpy()

    return Rows(shape, dtype, chunks)


def _fill(variables: dict[str, Any], values: dict[str, Rows]) -> None:
    """The first rows of each ring, in place."""
    if set(variables) != set(values):
        raise DataError(f"It has {sorted(values)}, and they need {sorted(variables)}.")
    for name, variable in variables.items():
        shape, first = values[name].shape, 0
        if shape[0] > variable.shape[0] or shape[1:] != variable.shape[1:]:
            raise DataError(f"{name!r} has shape {shape}, and they need {variable.shape}.")
        for chunk in values[name].chunks():
            rows = tf.range(first, first + len(chunk), dtype=tf.int64)
            variable.scatter_nd_update(rows[:, None], chunk)
            first += len(chunk)


def take_snapshot(engine: Engine, session: Session) -> tuple[dict[str, Any], dict[str, Any]]:
    used = {f"store/{name}": rows for name, rows in session.loop.store.used_rows().items()}
    arrays: dict[str, Any] = {
        name: _rows_of(variable, used[name]) if name in used else np.asarray(variable.numpy())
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
    rings = {name: variables.pop(name) for name in list(variables) if is_stored_steps(name)}
    steps = {name: values.pop(name) for name in list(values) if is_stored_steps(name)}
    try:
        assign_values(variables, values)
        _fill(rings, steps)
    except DataError as error:
        raise CheckpointError(f"The run's stored steps don't fit its hooks. {error}") from error
    session.has_updated = bool(engine.num_grad_updates)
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
        warn(
            f"New episodes start here, so the run is not exactly as if it had never stopped: "
            f"{obstacle}."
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
        return "the episodes of a VectorEnv or of async copies cannot be replayed"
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
