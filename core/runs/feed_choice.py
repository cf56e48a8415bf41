"""Opens the session that suits what `train` was given, and keeps what it can of the last one."""

import contextlib
import time
from typing import Any

from hookrl.core.base.errors import HookRLError, warn
from hookrl.core.datasets.dataset import Dataset
from hookrl.core.envs.opening import closed_on_failure, open_training_envs, tensor_env_for
from hookrl.core.loop import dataset_feed
from hookrl.core.loop.dataset_feed import DatasetFeed
from hookrl.core.loop.feeds import EnvFeed, Feed
from hookrl.core.loop.loop import Loop
from hookrl.core.policy.dataset_columns import dataset_columns
from hookrl.core.policy.policy import Policy
from hookrl.core.runners.feed import RunnerFeed
from hookrl.core.runners.pool import RunnerPool
from hookrl.core.runners.recipe import RunnerRecipe
from hookrl.core.runs.session import Session


def open_session(policy: Policy, env: Any) -> Session:
    """The policy's session for `env`. Open episodes go on only in environments that it owns."""
    engine, session = policy._idle(), policy._training
    if session is not None and session.is_running:
        raise HookRLError("This policy is already being trained, so train cannot be called now.")
    engine.shards.devices  # noqa: B018  # Fails now if there are too few.
    if isinstance(env, Dataset):
        return _on_dataset(policy, env)
    if engine.algorithm.needs_dataset:
        raise HookRLError(
            f"{policy._origin[0]} learns from logged steps. Pass a dataset in place of the "
            "environment, or --dataset."
        )
    if session is not None and session.makes_copies and session.env == env:
        return session
    return (_on_runners if engine.config.num_env_runners else _on_local_envs)(policy, env)


def _on_local_envs(policy: Policy, env: Any) -> Session:
    engine, session = policy._engine, policy._training
    tensor_env = tensor_env_for(engine, env)
    envs = None if tensor_env else open_training_envs(engine, env)
    with closed_on_failure(envs):
        loop = _loop_for(policy, envs.num_envs if envs else engine.config.num_envs)
        if session is None or session.loop is not loop or not (envs and session.feed.calls_python):
            session = _begin(policy, loop, EnvFeed(engine, loop, tensor_env))
    if envs:
        session.feed.attach(envs)
    session.env = env if envs is None or envs.owned else None
    return session


def _on_runners(policy: Policy, env: Any) -> Session:
    started = time.perf_counter()
    pool = RunnerPool(RunnerRecipe(policy, env), policy.config.num_env_runners)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(pool.close)
        loop = _loop_for(policy, pool.count * pool.num_envs())
        session = _begin(policy, loop, RunnerFeed(policy._engine, loop, pool))
        on_failure.pop_all()
    session.env, session.driver.compile_seconds = env, time.perf_counter() - started
    return session


def _on_dataset(policy: Policy, dataset: Dataset) -> Session:
    engine, session = policy._engine, policy._training
    dataset_feed.refuse_on_policy(engine)
    columns = dataset_columns(engine, dataset)
    feed = session and session.feed
    if isinstance(feed, DatasetFeed) and feed.fingerprint == dataset_feed.fingerprint(columns):
        return session
    if session is not None and not isinstance(feed, DatasetFeed):
        warn("The dataset takes the place of replay.")
    loop = Loop(engine, dataset_feed.source_for(engine, len(columns["t"])), collects=False)
    return _begin(policy, loop, DatasetFeed(engine, loop, columns))


def _begin(policy: Policy, loop: Loop, feed: Feed) -> Any:
    session = Session(policy._engine, loop, feed)
    if policy._training is not None:
        policy._training.feed.close()
    policy._training = session
    return session


def _loop_for(policy: Policy, num_envs: int) -> Loop:
    engine, session = policy._engine, policy._training
    earlier: Loop | None = session.loop if session and session.loop.fragment_length else None
    if earlier is not None and earlier.num_envs == num_envs:
        return earlier
    source = engine.algorithm.source(engine.config, num_envs, engine.sequence_length)
    if earlier is not None and source._replayed:
        message = "Replay starts empty, as the number of environments has changed."
        warn(message)
    return Loop(engine, source)
