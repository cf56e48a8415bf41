"""Opens the session that suits what `train` was given, and keeps what it can of the last one."""

import contextlib
import time
from typing import Any

from hookrl.core.base.errors import HookRLError, warn
from hookrl.core.datasets.columns import fingerprint_of
from hookrl.core.datasets.dataset import Dataset
from hookrl.core.envs.opening import closed_on_failure
from hookrl.core.loop.dataset_feed import DatasetFeed, store_dataset
from hookrl.core.loop.env_feed import EnvFeed
from hookrl.core.loop.feed import Feed
from hookrl.core.loop.loop import Loop
from hookrl.core.loop.wiring import (
    env_feed_for,
    loop_on_dataset,
    loop_on_lanes,
    open_local_envs,
    program_for,
)
from hookrl.core.policy.policy import Policy, internals_of
from hookrl.core.replay.sources import Replay
from hookrl.core.runners.feed import RunnerFeed
from hookrl.core.runners.pool import RunnerPool
from hookrl.core.runners.recipe import RunnerRecipe
from hookrl.core.runs.session import Session, slot_of


def open_session(policy: Policy, env: Any) -> Session:
    """The policy's session for `env`. Open episodes go on only in environments that it owns."""
    internals, session = internals_of(policy).idle(), slot_of(policy).session
    if session is not None and session.is_running:
        raise HookRLError("This policy is already being trained, so train cannot be called now.")
    internals.agent.learner.shards.devices()  # Fails now if there are too few.
    if isinstance(env, Dataset):
        return _on_dataset(policy, env)
    if policy.algorithm.needs_dataset:
        raise HookRLError(
            f"{internals.provenance.algorithm} learns from logged steps. Pass a dataset in place "
            "of the environment, or --dataset."
        )
    if session is not None and session.makes_copies and session.env == env:
        return session
    if policy.config.num_env_runners:
        return _on_runners(policy, env)
    return _on_local_envs(policy, env)


def open_empty_dataset_session(policy: Policy, fingerprint: str, rows: int) -> Session:
    """A session with room for a dataset's steps, which the caller then puts into its store."""
    agent = internals_of(policy).agent
    agent.learner.shards.devices()
    loop = loop_on_dataset(agent, rows)
    return _begin(policy, loop, DatasetFeed(loop, agent.faults, fingerprint))


def _on_local_envs(policy: Policy, env: Any) -> Session:
    agent, session = internals_of(policy).agent, slot_of(policy).session
    envs = open_local_envs(agent, env)
    with closed_on_failure(envs.host):
        loop = _loop_for(policy, envs.count)
        # A program that calls Python can step any other environments as well.
        if (
            session is None
            or session.loop is not loop
            or not (envs.host and session.feed.calls_python)
        ):
            session = _begin(policy, loop, env_feed_for(agent, loop, envs.count, envs.tensor))
    if envs.host:
        assert isinstance(session.feed, EnvFeed)
        session.feed.attach(envs.host)
    session.env = env if envs.host is None or envs.host.owned else None
    return session


def _on_runners(policy: Policy, env: Any) -> Session:
    agent, started = internals_of(policy).agent, time.perf_counter()
    pool = RunnerPool(RunnerRecipe(policy, env), policy.config.num_env_runners)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(pool.close)
        loop = _loop_for(policy, pool.count * pool.num_envs())
        weights, runs_ahead = agent.state.weights(), policy.config.async_env_runners
        feed = RunnerFeed(loop, pool, weights, agent.faults, agent.warn_once, runs_ahead)
        session = _begin(policy, loop, feed)
        on_failure.pop_all()
    session.env = env
    session.program.compile_seconds = time.perf_counter() - started
    return session


def _on_dataset(policy: Policy, dataset: Dataset) -> Session:
    internals, session = internals_of(policy), slot_of(policy).session
    if not issubclass(policy.algorithm.source, Replay):
        raise HookRLError(
            f"{internals.provenance.algorithm} learns from its own latest steps, so it cannot "
            "train on a dataset. Use an algorithm with replay."
        )
    columns = internals.datasets.read(dataset)
    fingerprint = fingerprint_of(columns)
    if session is not None:
        if not isinstance(session.feed, DatasetFeed):
            warn("The dataset takes the place of replay.")
        elif session.feed.fingerprint == fingerprint:
            return session
    loop = loop_on_dataset(internals.agent, len(columns["t"]))
    feed = DatasetFeed(loop, internals.agent.faults, fingerprint)
    store_dataset(loop.groups[0], columns, eager=policy.config.execution == "eager")
    feed.raise_fault()
    return _begin(policy, loop, feed)


def _begin(policy: Policy, loop: Loop, feed: Feed) -> Session:
    internals, slot = internals_of(policy), slot_of(policy)
    program = program_for(internals.agent, loop, feed)
    if slot.session is not None:
        slot.session.feed.close()
    slot.session = Session(loop, feed, program, internals.activity, policy.config.num_env_runners)
    return slot.session


def _loop_for(policy: Policy, num_lanes: int) -> Loop:
    """The last session's loop if it has as many lanes, so that its stored steps stay."""
    earlier = slot_of(policy).session
    if earlier is not None and not isinstance(earlier.feed, DatasetFeed):
        if earlier.group.num_lanes == num_lanes:
            return earlier.loop
        if isinstance(earlier.group.experience.source, Replay):
            warn("Replay starts empty, as the number of environments has changed.")
    return loop_on_lanes(internals_of(policy).agent, num_lanes)
