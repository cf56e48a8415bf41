"""Feeds a loop from environments in this process."""

import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hookrl.core.graph.engine import Engine
from hookrl.core.training.collector import Collector
from hookrl.core.training.host_envs import HostEnvs
from hookrl.core.training.links import HostLink
from hookrl.core.training.loop import Loop
from hookrl.core.training.opening import env_seeds
from hookrl.core.training.tensor_env import TensorEnv, TensorLink

Compile = Callable[[Callable[..., Any]], Callable[..., Any]]


class EnvFeed:
    """Its compiled pieces serve a `TensorEnv`, or whichever `HostEnvs` are attached."""

    def __init__(self, engine: Engine, loop: Loop, tensor_env: TensorEnv | None) -> None:
        self._engine, self._loop = engine, loop
        count = loop.num_envs
        self.link: Any = (
            TensorLink(engine, tensor_env, count) if tensor_env else HostLink(engine, count)
        )
        self.collector = Collector(engine, self.link)
        self.needs_reset = True
        self._close: Callable[[], Any] = lambda: None

    def attach(self, envs: HostEnvs) -> None:
        self._close()
        self.link.attach(envs)
        self._close = weakref.finalize(self, envs.close)
        self.needs_reset = True

    def close(self) -> None:
        self._close()

    def prepare(self, should_stop: Callable[[], bool]) -> None:
        """Called at the start of each `train`."""
        self.link.should_stop = should_stop
        if self.needs_reset:
            engine, count = self._engine, self._loop.num_envs
            self._loop.store.cut_episodes(tf.ones([count], tf.bool))
            self.collector.start(env_seeds(count, engine.config.seed or 0, int(engine.timestep)))
            self.needs_reset = False

    def failure(self) -> BaseException | None:
        """Called after a fault, which ends the open episodes: the environment's own exception."""
        error, self.link.error, self.needs_reset = self.link.error, None, True
        return error

    def piece(self, compiled: Compile) -> Callable[[], tf.Tensor]:
        """The phase COLLECT, with `compiled` around each of its parts that is all tensors."""
        act = compiled(self.collector.act)
        record = compiled(lambda *step: self._loop.record(*self.collector.observe(*step)))

        def collect() -> tf.Tensor:
            decided, sent = act()
            return record(decided, self.link.exchange(sent))

        return collect
