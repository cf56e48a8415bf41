"""Feeds a loop from environments in this process, or in its own worker processes."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hookrl.core.agent.counters import RandomStreams
from hookrl.core.envs.host_envs import EnvList, HostEnvs
from hookrl.core.envs.host_lanes import HostLanes
from hookrl.core.envs.opening import env_seeds
from hookrl.core.envs.training_envs import TrainingEnvs
from hookrl.core.loop.collector import Collector
from hookrl.core.loop.feed import Feed
from hookrl.core.loop.open_episodes import describe_episodes, replay_episodes
from hookrl.core.loop.schedule import Compile, Piece, Sink
from hookrl.core.xla.faults import Faults


class EnvFeed(Feed):
    """Its compiled pieces serve a `TensorEnv`, or whichever `HostEnvs` are attached.

    Attributes:
        needs_reset: whether the next `train` starts new episodes.
    """

    def __init__(
        self,
        sink: Sink,
        collector: Collector,
        timestep: tf.Variable,
        streams: RandomStreams,
        faults: Faults,
    ) -> None:
        super().__init__(timestep, faults)
        self._sink, self._collector, self._streams = sink, collector, streams
        self._lanes, self.variables = collector.lanes, collector.variables
        self.calls_python = isinstance(self._lanes, HostLanes)
        self.envs: HostEnvs | None = None
        self.needs_reset = True

    def attach(self, envs: HostEnvs) -> None:
        assert isinstance(self._lanes, HostLanes)
        self._own(envs.close)
        self._lanes.attach(envs)
        self.envs, self.needs_reset = envs, True

    def prepare(self, should_stop: Callable[[], bool]) -> None:
        self._lanes.should_stop = should_stop
        if self.needs_reset:
            count = self._lanes.count
            self._sink.cut_episodes([tf.ones([count], tf.bool)])
            self._collector.start(env_seeds(count, *self._streams.identity, int(self._timestep)))
            self.needs_reset = False

    def piece(self, compiled: Compile) -> Piece:
        @compiled
        def record(decided: dict[str, Any], answer: Any) -> tf.Tensor:
            step, stop = self._collector.observe(decided, answer)
            return self._sink.record([step], stop)

        act = compiled(self._collector.act)

        def collect() -> tf.Tensor:
            decided, sent = act()
            return record(decided, self._lanes.exchange(sent))

        return collect

    def training_envs(self) -> TrainingEnvs | None:
        return None if self.envs is None else TrainingEnvs(self.envs.num_envs, self.envs.ask)

    def doubts(self) -> dict[Any, str]:
        return self._lanes.check.doubts()

    def raise_fault(self) -> None:
        super().raise_fault()
        self._lanes.look()

    def _failure(self) -> BaseException | None:
        error, self._lanes.error = self._lanes.error, None
        self.needs_reset = True
        return error

    def open_episodes(self) -> tuple[list[Any] | None, dict[str, Any]]:
        if self.needs_reset:
            return None, {}
        if isinstance(self.envs, EnvList):
            return describe_episodes(self.envs)
        return [], {}

    def reopen_episodes(self, episodes: list[Any] | None, arrays: dict[str, Any]) -> str | None:
        if episodes is None:
            obstacle: str | None = "the environment had failed"
        elif self.envs is None:
            obstacle = None  # A TensorEnv's state is among the variables.
        elif isinstance(self.envs, EnvList) and episodes:
            codecs, expected = self._lanes.spec.codecs, self._collector.observations()
            obstacle = replay_episodes(self.envs, codecs, episodes, arrays, expected)
        else:
            obstacle = "the episodes of a VectorEnv or of async copies cannot be replayed"
        self.needs_reset = obstacle is not None
        return obstacle
