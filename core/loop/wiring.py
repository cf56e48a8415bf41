"""Picks from a policy's parts what each part of a loop needs."""

import dataclasses
from typing import Any

from hookrl.core.agent.parts import Agent
from hookrl.core.base.errors import HookError
from hookrl.core.config.engine_keys import AlgorithmConfig
from hookrl.core.envs.host_envs import HostEnvs
from hookrl.core.envs.host_lanes import HostLanes
from hookrl.core.envs.lanes import Lanes, LaneSpec
from hookrl.core.envs.opening import open_training_envs, tensor_env_for
from hookrl.core.envs.tensor_env import TensorEnv
from hookrl.core.envs.tensor_lanes import TensorLanes
from hookrl.core.loop.clock import Clock
from hookrl.core.loop.collector import Collector
from hookrl.core.loop.env_feed import EnvFeed
from hookrl.core.loop.experience import Experience
from hookrl.core.loop.feed import Feed
from hookrl.core.loop.group import Group
from hookrl.core.loop.loop import Loop
from hookrl.core.loop.program import Program, Workload
from hookrl.core.loop.schedule import Sink
from hookrl.core.loop.target_updates import TargetUpdates
from hookrl.core.models.catalog import CatalogModel
from hookrl.core.replay.sources import Source, batch_size_key


def lane_spec_for(agent: Agent) -> LaneSpec:
    scales_bytes = isinstance(agent.networks.model, CatalogModel)
    return LaneSpec(agent.codecs, agent.schema, scales_bytes)


def loop_on_lanes(agent: Agent, count: int) -> Loop:
    source = _source(agent, agent.config, count)
    return _loop(agent, source, agent.config, agent.config.rollout_fragment_length)


def loop_on_dataset(agent: Agent, rows: int) -> Loop:
    """Its source has room for the whole dataset, and makes one update in each iteration."""
    config = agent.config.replace(
        {"replay_buffer_config.capacity": rows},
        updates_per_iteration=1,
        num_steps_sampled_before_learning_starts=0,
    )
    source = _source(agent, config, 1)
    if len(agent.hooks.implementations("make_source")) > 1:
        source.updates = 1  # A dataset's steps count updates, whatever a hook makes of the config.
    return _loop(agent, source, config, fragment_length=0)


def _source(agent: Agent, config: AlgorithmConfig, count: int) -> Source:
    length = agent.networks.sequence_length
    if not agent.hooks.is_used("make_source"):
        return _checked(agent.algorithm.source(config, count, length), "The algorithm")
    source = agent.hooks.call("make_source", config=config, num_envs=count, sequence_length=length)
    return _checked(source, agent.hooks.blame("make_source"))


def _checked(source: Any, who: str) -> Source:
    if not isinstance(source, Source):
        raise HookError(f"{who} must give a hookrl.Source, not {source!r}.")
    return source


def _loop(agent: Agent, source: Source, config: AlgorithmConfig, fragment_length: int) -> Loop:
    learner, counters, faults = agent.learner, agent.counters, agent.faults
    learner.check_divides(source.batch_size, source.sequence_length, batch_size_key(source))
    sizes = source.num_envs, agent.networks.sequence_length
    own = {
        each.name: _checked(each.make_source(config, *sizes), f"The source of {each.name!r}")
        for each in learner.objectives
        if each.make_source
    }
    experience = Experience(source, agent.normalizer, config.gamma, fragment_length, own)
    every = max(each.every for each in learner.objectives if each.is_algorithms)
    targets = TargetUpdates(agent.networks.targets, counters, agent.config, every)
    stats = agent.findings.stats
    group = Group(experience, learner, targets, counters, agent.streams, faults, stats)
    return Loop(Clock(counters.timestep, faults), [group])


def env_feed_for(agent: Agent, sink: Sink, count: int, tensor_env: TensorEnv | None) -> EnvFeed:
    """Without a `TensorEnv`, the feed needs `attach` before it can run."""
    spec, timestep, streams = lane_spec_for(agent), agent.counters.timestep, agent.streams
    lanes: Lanes
    if tensor_env is None:
        lanes = HostLanes(spec, count, agent.faults)
    else:
        lanes = TensorLanes(spec, count, tensor_env, lambda: streams.seed("environment", timestep))
    collector = Collector(agent.actor, lanes, agent.counters, agent.faults)
    return EnvFeed(sink, collector, timestep, streams, agent.faults)


def program_for(agent: Agent, sink: Sink, feed: Feed) -> Program:
    config = agent.config
    workload = Workload(config.execution, agent.findings.op_types, config.num_devices)
    return Program(sink, feed, workload)


@dataclasses.dataclass(frozen=True)
class LocalEnvs:
    """The environments that one process trains on. One of `tensor` and `host` is `None`."""

    tensor: TensorEnv | None
    host: HostEnvs | None
    count: int


def open_local_envs(agent: Agent, env: Any) -> LocalEnvs:
    if tensor_env := tensor_env_for(env, agent.codecs, agent.config):
        return LocalEnvs(tensor_env, None, agent.config.num_envs)
    envs = open_training_envs(env, agent.codecs, agent.config, agent.warn_once)
    return LocalEnvs(None, envs, envs.num_envs)
