"""Picks from a policy's parts what each part of a loop needs."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from hookrl.core.agent.parts import Agent
from hookrl.core.base.env_ids.pettingzoo_ids import has_agents
from hookrl.core.base.errors import ConfigError, HookError
from hookrl.core.batch.packing import Packing
from hookrl.core.config.engine_keys import AlgorithmConfig
from hookrl.core.envs.host_envs import HostEnvs
from hookrl.core.envs.host_lanes import HostLanes, HostLink
from hookrl.core.envs.lanes import Lanes, LaneSpec, Link
from hookrl.core.envs.opening import FirstCopy, first_copy, open_training_envs, tensor_env_for
from hookrl.core.envs.tensor_env import TensorEnv
from hookrl.core.envs.tensor_lanes import TensorLanes
from hookrl.core.loop.clock import Clock
from hookrl.core.loop.experience import Experience, Loan
from hookrl.core.loop.feeds.collector import Collector
from hookrl.core.loop.feeds.env_feed import EnvFeed
from hookrl.core.loop.feeds.feed import Feed
from hookrl.core.loop.group import Group
from hookrl.core.loop.loop import Loop
from hookrl.core.loop.program import Program, Workload
from hookrl.core.loop.schedule import Sink
from hookrl.core.loop.target_updates import TargetUpdates
from hookrl.core.models.catalog import CatalogModel
from hookrl.core.replay.sources import Source, batch_size_key

_LEAST_CAPACITY, _MOST_BYTES = 100_000, 2 * 10**9


def lane_spec_for(agent: Agent, ids: tuple[Any, ...] = ()) -> LaneSpec:
    is_raw = agent.config.observation_filter == "NoFilter" or agent.networks.units.edition.is_old
    scales_bytes = isinstance(agent.networks.model, CatalogModel) and is_raw
    return LaneSpec(agent.codecs, agent.schema, scales_bytes, ids)


def loop_on_lanes(agent: Agent, count: int) -> Loop:
    sources = sources_for(agent, agent.config, count)
    return _alone(agent, group_for(agent, sources, agent.config.rollout_fragment_length))


def loop_on_dataset(agent: Agent, rows: int) -> Loop:
    """Its source has room for the whole dataset, and makes one update in each iteration."""
    config = agent.config.replace(
        {"replay_buffer_config.capacity": rows},
        n_step=agent.config.dataset_n_step or agent.config.n_step,
        updates_per_iteration=1,
        num_steps_sampled_before_learning_starts=0,
    )
    sources = sources_for(agent, config, 1)
    if len(agent.hooks.implementations("make_source")) > 1:
        # A dataset's steps count updates, whatever a hook makes of the config.
        sources.shared.updates = 1
    return _alone(agent, group_for(agent, sources, fragment_length=0))


def _alone(agent: Agent, group: Group) -> Loop:
    return Loop(Clock(agent.counters.timestep, [agent.faults]), [group])


class Sources(NamedTuple):
    """The source of a policy, and those of its objectives that have their own."""

    shared: Source
    own: dict[str, Source]


def sources_for(agent: Agent, config: AlgorithmConfig, count: int) -> Sources:
    if config.get("replay_buffer_config", {}).get("capacity", 0) is None:
        config = config.replace({"replay_buffer_config.capacity": _whole_run(agent)})
    source = _source(agent, config, count)
    agent.learner.check_divides(source.batch_size, source.sequence_length, batch_size_key(source))
    sizes = source.num_envs, agent.networks.sequence_length
    own = {
        each.name: _checked(each.make_source(config, *sizes), f"The source of {each.name!r}")
        for each in agent.learner.objectives
        if each.make_source
    }
    return Sources(source, own)


def _whole_run(agent: Agent) -> int:
    """A capacity that doesn't depend on the machine, so that a run can be resumed on any."""
    step = Packing({**agent.schema.stored_specs(), **agent.schema.postprocessed}).row_bytes
    return max(_LEAST_CAPACITY, min(int(agent.counters.planned), _MOST_BYTES // step))


def _source(agent: Agent, config: AlgorithmConfig, count: int) -> Source:
    length = agent.networks.sequence_length
    source = agent.hooks.call("make_source", config=config, num_envs=count, sequence_length=length)
    return _checked(source, agent.hooks.blame("make_source"))


def _checked(source: Any, who: str) -> Source:
    if not isinstance(source, Source):
        raise HookError(f"{who} must give a hookrl.Source, not {source!r}.")
    return source


def group_for(
    agent: Agent, sources: Sources, fragment_length: int, loan: Loan | None = None
) -> Group:
    learner, counters, config = agent.learner, agent.counters, agent.config
    rewards = agent.clipper, agent.networks.units.returns, config.gamma
    experience = Experience(sources.shared, *rewards, fragment_length, sources.own, loan)
    every = max(each.every for each in learner.objectives if each.is_algorithms)
    targets = TargetUpdates(agent.networks.targets, counters, config, every)
    stats = agent.findings.stats
    return Group(experience, learner, targets, counters, agent.streams, agent.faults, stats)


def env_feed_for(agent: Agent, sink: Sink, count: int, tensor_env: TensorEnv | None) -> EnvFeed:
    """Without a `TensorEnv`, the feed needs `attach` before it can run."""
    spec, timestep, streams = lane_spec_for(agent), agent.counters.timestep, agent.streams
    lanes: Lanes
    if tensor_env is None:
        lanes = HostLanes(spec, count, agent.faults)
        link: Link = HostLink([lanes])
    else:
        lanes = TensorLanes(spec, count, tensor_env, lambda: streams.seed("environment", timestep))
        link = Link()
    stored = agent.schema.stored_specs()
    collector = Collector(agent.actor, lanes, agent.counters, agent.faults, stored)
    return EnvFeed(sink, {"": collector}, link, timestep, streams, [agent.faults])


def program_for(agents: Sequence[Agent], sink: Sink, feed: Feed) -> Program:
    modes = {agent.config.execution for agent in agents} - {"auto"} or {"auto"}
    if len(modes) > 1:
        raise ConfigError(
            f"A team trains in one program, and its policies ask for execution "
            f"{' and '.join(sorted(modes))}. Give them the same, or auto.",
            "execution",
        )
    convolutions = max(agent.findings.convolutions for agent in agents)
    devices = max(agent.config.num_devices for agent in agents)
    return Program(sink, feed, Workload(modes.pop(), convolutions, devices))


@dataclasses.dataclass(frozen=True)
class LocalEnvs:
    """The environments that one process trains on. One of `tensor` and `host` is `None`."""

    tensor: TensorEnv | None
    host: HostEnvs | None
    count: int


def open_local_envs(agent: Agent, env: Any) -> LocalEnvs | FirstCopy:
    """A PettingZoo environment comes as its first copy, as one policy may not be all it needs."""
    if tensor_env := tensor_env_for(env, agent.codecs, agent.config):
        return LocalEnvs(tensor_env, None, agent.config.num_envs)
    first = first_copy(env, agent.codecs.observation_space)
    if has_agents(first.env):
        return first
    envs = open_training_envs(first, agent.codecs, agent.config)
    return LocalEnvs(None, envs, envs.num_envs)
