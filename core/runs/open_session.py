"""Opens the session that suits what `train` was given, and keeps what it can of the last one."""

import contextlib
import time
from typing import Any

from hookrl.core.base.env_ids.pettingzoo_ids import has_agents
from hookrl.core.base.errors import ConfigError, HookRLError
from hookrl.core.datasets.columns import fingerprint_of
from hookrl.core.datasets.dataset import Dataset
from hookrl.core.envs.opening import FirstCopy, closed_on_failure, first_copy
from hookrl.core.loop.feeds.dataset_feed import DatasetFeed, store_dataset
from hookrl.core.loop.feeds.env_feed import EnvFeed
from hookrl.core.loop.feeds.feed import Feed
from hookrl.core.loop.loop import Loop
from hookrl.core.loop.wiring import (
    LocalEnvs,
    env_feed_for,
    loop_on_dataset,
    loop_on_lanes,
    open_local_envs,
    program_for,
)
from hookrl.core.ops.devices import placed_on
from hookrl.core.policy.policy import Policy, internals_of
from hookrl.core.replay.sources import Replay
from hookrl.core.runners.feed import RunnerFeed
from hookrl.core.runners.pool import RunnerPool
from hookrl.core.runners.recipe import RunnerRecipe
from hookrl.core.runners.runner import NO_RUNNERS_FOR_AGENTS
from hookrl.core.runs.open_team_session import link_teammates, open_team_session
from hookrl.core.runs.session import Session, slot_of
from hookrl.core.teams.roster import Roster
from hookrl.core.xla.programs.freeing import make_room


def open_session(roster: Roster, env: Any) -> Session:
    """The session for `env`. Open episodes go on only in environments that it owns."""
    make_room()  # A program that has been freed is compiled again as it runs.
    with placed_on(_device_of(roster)):
        return _session_for(roster, env)


def _device_of(roster: Roster) -> str | None:
    """A team has one program, which XLA cannot compile for variables on several devices."""
    by_name = {name: each.agent.device for name, each in roster.internals.items()}
    first = next(iter(by_name.values()))
    if len(set(by_name.values())) > 1:
        internals_of(roster.first).agent.warn_once(
            f"The team's policies are on different devices, {by_name}, so training is slow. Give "
            "them the same device."
        )
    return first


def _session_for(roster: Roster, env: Any) -> Session:
    session = slot_of(roster).session
    if session is not None and session.is_running:
        raise HookRLError("This policy is already being trained, so train cannot be called now.")
    for name, internals in roster.internals.items():
        internals.idle().agent.learner.shards.devices()  # Fails now if there are too few.
        learns_online = name in roster.trained and not isinstance(env, Dataset)
        if learns_online and internals.agent.algorithm.needs_dataset:
            raise HookRLError(
                f"{internals.provenance.algorithm} learns from logged steps. Pass a dataset in "
                "place of the environment, or --dataset."
            )
    if isinstance(env, Dataset):
        return _on_dataset(roster.only_policy("a dataset"), env)
    if session is not None and session.makes_copies and session.env == env:
        link_teammates(roster, session.seating)
        return session
    if roster.is_team or has_agents(env):
        return open_team_session(roster, env, first_copy(env))
    if roster.first.config.num_env_runners:
        return _on_runners(roster.first, env)
    envs = open_local_envs(internals_of(roster.first).agent, env)
    if isinstance(envs, FirstCopy):
        return open_team_session(roster, env, envs)
    return _on_local_envs(roster.first, env, envs)


def open_empty_dataset_session(policy: Policy, fingerprint: str, rows: int) -> Session:
    """A session with room for a dataset's steps, which the caller then puts into its store."""
    agent = internals_of(policy).agent
    agent.learner.shards.devices()
    with placed_on(agent.device):
        loop = loop_on_dataset(agent, rows)
        return _begin(policy, loop, DatasetFeed(loop, fingerprint))


def _on_local_envs(policy: Policy, env: Any, envs: LocalEnvs) -> Session:
    agent, session = internals_of(policy).agent, _session_of(policy)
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
    if policy.agents is not None:
        raise ConfigError(NO_RUNNERS_FOR_AGENTS, "num_env_runners")
    pool = RunnerPool(RunnerRecipe(policy, env), policy.config.num_env_runners)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(pool.close)
        loop = _loop_for(policy, pool.count * pool.num_envs())
        weights, runs_ahead = agent.acting_variables(), policy.config.async_env_runners
        feed = RunnerFeed(loop, pool, weights, agent.warn_once, runs_ahead)
        session = _begin(policy, loop, feed)
        on_failure.pop_all()
    session.env = env
    session.program.compile_seconds = time.perf_counter() - started
    return session


def _on_dataset(policy: Policy, dataset: Dataset) -> Session:
    internals, session = internals_of(policy), _session_of(policy)
    if not issubclass(policy.algorithm.source, Replay):
        raise HookRLError(
            f"{internals.provenance.algorithm} learns from its own latest steps, so it cannot "
            "train on a dataset. Use an algorithm with replay."
        )
    columns = internals.datasets.read(dataset)
    fingerprint = fingerprint_of(columns)
    if (
        session
        and isinstance(session.feed, DatasetFeed)
        and session.feed.fingerprint == fingerprint
    ):
        return session
    loop = loop_on_dataset(internals.agent, len(columns["t"]))
    feed = DatasetFeed(loop, fingerprint)
    store_dataset(loop.learners[0], columns, eager=policy.config.execution == "eager")
    feed.raise_fault()
    return _begin(policy, loop, feed)


def _session_of(policy: Policy) -> Session | None:
    return slot_of(Roster.alone(policy)).session


def _begin(policy: Policy, loop: Loop, feed: Feed) -> Session:
    internals = internals_of(policy)
    schema = internals.agent.schema
    if policy.agents is not None and (schema.agent_columns or schema.other_reads):
        raise HookRLError(
            f"The policy's hooks read the agents {list(policy.agents)}, so it needs their "
            "PettingZoo environment."
        )
    program = program_for([internals.agent], loop, feed)
    session = Session(loop, feed, program, [internals.activity], policy.config.num_env_runners)
    return slot_of(Roster.alone(policy)).begin(session)


def _loop_for(policy: Policy, num_lanes: int) -> Loop:
    """The last session's loop if it has as many lanes. Else a new one, which gets its replay."""
    earlier = _session_of(policy)
    is_on_lanes = earlier is not None and not isinstance(earlier.feed, DatasetFeed)
    if earlier and is_on_lanes and (earlier.copies, earlier.seating) == (num_lanes, None):
        return earlier.loop
    return loop_on_lanes(internals_of(policy).agent, num_lanes)
