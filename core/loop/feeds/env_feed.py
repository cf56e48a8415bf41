"""Feeds a loop from environments in this process, or in its own worker processes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from hookrl.core.agent.counters import RandomStreams
from hookrl.core.envs.final_infos import FinalInfos
from hookrl.core.envs.host_envs import EnvList, HostEnvs
from hookrl.core.envs.host_lanes import HostLanes, HostLink
from hookrl.core.envs.lanes import Link
from hookrl.core.envs.multi_agent.agent_envs import AgentEnvs
from hookrl.core.envs.multi_agent.open_games import describe_games, replay_games
from hookrl.core.envs.opening import env_seeds
from hookrl.core.envs.training_envs import TrainingEnvs
from hookrl.core.loop.feeds.agent_collector import AgentCollector
from hookrl.core.loop.feeds.collector import Collector
from hookrl.core.loop.feeds.feed import Feed
from hookrl.core.loop.feeds.open_episodes import describe_episodes, replay_episodes
from hookrl.core.loop.feeds.stepper import Stepper
from hookrl.core.loop.schedule import Compile, Piece, Sink
from hookrl.core.ops.nests import batch_specs
from hookrl.core.ops.values import prefixed
from hookrl.core.xla.faster_ops.one_kernel import as_one_kernel
from hookrl.core.xla.faults import Faults

_DUE = tf.TensorSpec([], tf.int64)


class EnvFeed(Feed):
    """Its compiled pieces serve a `TensorEnv`, or whichever `HostEnvs` are attached.

    `collectors` has one for each group of the sink, by the prefix of its variables' names.

    Attributes:
        needs_reset: whether the next `prepare` starts new episodes.
    """

    def __init__(
        self,
        sink: Sink,
        collectors: Mapping[str, Collector],
        link: Link,
        timestep: tf.Variable,
        streams: RandomStreams,
        faults: Sequence[Faults],
    ) -> None:
        super().__init__(timestep, faults)
        self._sink, self._link, self._streams = sink, link, streams
        self._collectors = list(collectors.values())
        self._lanes = [collector.lanes for collector in self._collectors]
        for prefix, collector in collectors.items():
            self.variables |= prefixed(prefix, collector.variables)
        self.calls_python = isinstance(link, HostLink)
        self.envs: HostEnvs | None = None
        self.needs_reset = True

    def attach(self, envs: HostEnvs) -> None:
        assert isinstance(self._link, HostLink)
        self._own(envs.close)
        self._link.attach(envs)
        self.envs, self.needs_reset = envs, True

    def prepare(self, should_stop: Callable[[], bool]) -> None:
        self._link.should_stop = should_stop
        # A step that failed, or that was replayed, has left its info and logged no episode.
        for group in range(len(self._lanes)):
            self.final_infos(group).clear()
        if self.needs_reset:
            self._sink.cut_episodes([tf.ones([each.count], tf.bool) for each in self._lanes])
            copies = self.envs.num_envs if self.envs else self._lanes[0].count
            seeds = env_seeds(copies, *self._streams.identity, int(self._timestep))
            self._link.reset(seeds)
            for collector in self._collectors:
                collector.start(seeds)
            self.needs_reset = False

    def piece(self, compiled: Compile) -> Piece:
        def in_the_graph() -> tf.Tensor:
            decided, sent = self._act()
            return self._record(self._sink, decided, self._link.exchange(sent))

        def around_python() -> tf.Tensor:
            sent_specs = [each.sent_specs for each in self._lanes if isinstance(each, HostLanes)]
            decided, sent = as_one_kernel(self._act, (self._decision_specs(), sent_specs))
            answers = self._link.exchange(sent)
            return as_one_kernel(lambda: self._record(self._sink, decided, answers), _DUE)

        return compiled(around_python if self.calls_python else in_the_graph)

    def stepwise_piece(self, sink: Sink) -> Piece:
        assert isinstance(self._link, HostLink)
        record = functools.partial(self._record, sink)
        return Stepper(self._act, record, self._decision_specs(), self._link)

    def _decision_specs(self) -> list[Any]:
        return [batch_specs(x.decision_specs(), x.lanes.count) for x in self._collectors]

    def _act(self) -> tuple[list[Any], list[Any]]:
        """For each collector, what it has decided; and for each, what it sends."""
        acted = [collector.act() for collector in self._collectors]
        return [decided for decided, _ in acted], [sent for _, sent in acted]

    def _record(self, sink: Sink, decided: list[Any], answers: list[Any]) -> tf.Tensor:
        parts = zip(self._collectors, decided, answers, strict=True)
        observed = [collector.observe(*own) for collector, *own in parts]
        return sink.record([step for step, _ in observed], stop=observed[0][1])

    def training_envs(self) -> TrainingEnvs | None:
        return None if self.envs is None else TrainingEnvs(self.envs.num_envs, self.envs.ask)

    def final_infos(self, group: int) -> FinalInfos:
        lanes = self._lanes[group]
        return lanes.arrays.final_infos if isinstance(lanes, HostLanes) else FinalInfos()

    def doubts(self) -> dict[Any, str]:
        return {topic: x for lanes in self._lanes for topic, x in lanes.check.doubts().items()}

    def has_failed(self) -> bool:
        return self._link.error is not None

    def raise_fault(self) -> None:
        super().raise_fault()
        for lanes in self._lanes:
            lanes.look()

    def _failure(self) -> BaseException | None:
        error, self._link.error = self._link.error, None
        self.needs_reset = True
        return error

    def open_episodes(self) -> tuple[list[Any] | None, dict[str, Any]]:
        if self.needs_reset:
            return None, {}
        if isinstance(self.envs, AgentEnvs):
            return describe_games(self.envs)
        if isinstance(self.envs, EnvList):
            return describe_episodes(self.envs)
        return [], {}

    def reopen_episodes(self, episodes: list[Any] | None, arrays: dict[str, Any]) -> str | None:
        if episodes is None:
            obstacle: str | None = "the environment had failed"
        elif self.envs is None:
            obstacle = None  # A TensorEnv's state is among the variables.
        elif isinstance(self.envs, AgentEnvs):
            obstacle = replay_games(self.envs, episodes, arrays) or self._other_observations()
        elif isinstance(self.envs, EnvList) and episodes:
            codecs, expected = self._lanes[0].spec.codecs, self._collectors[0].observations()
            obstacle = replay_episodes(self.envs, codecs, episodes, arrays, expected)
        else:
            obstacle = "the episodes of a VectorEnv or of async copies cannot be replayed"
        self.needs_reset = obstacle is not None
        return obstacle

    def _other_observations(self) -> str | None:
        for collector in self._collectors:
            if isinstance(collector, AgentCollector) and not collector.sees_what_was_replayed():
                return "replaying an episode's actions gave other observations"
        return None
