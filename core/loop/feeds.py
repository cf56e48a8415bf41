"""Feeds: where a loop's steps come from. This has their base, and that of local environments."""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

import tensorflow as tf

from hookrl.core.agent.engine import Engine
from hookrl.core.envs.host_envs import HostEnvs
from hookrl.core.envs.host_lanes import HostLink, Link
from hookrl.core.envs.opening import env_seeds
from hookrl.core.envs.tensor_env import TensorEnv, TensorLink
from hookrl.core.loop.collector import Collector
from hookrl.core.loop.loop import Compile, Piece


class Sink(Protocol):
    """What takes a feed's steps: a `Loop`, or a runner's recorder."""

    num_envs: int

    def start(self, until: tf.Tensor, max_updates: tf.Tensor) -> tf.Tensor: ...

    def record(self, step: dict[str, Any], live: tf.Tensor, stop: Any = False) -> tf.Tensor: ...

    def cut_episodes(self, which: tf.Tensor) -> None: ...

    def pieces(self, compiled: Compile, compiled_learner: Compile) -> list[Piece]: ...


class Feed:
    """Gives a loop its phase COLLECT, and owns the environments or runners that this takes.

    They are closed with it: when another takes its place, when it is dropped, or at exit.

    Attributes:
        variables: what a checkpoint keeps of it.
        calls_python: whether a fused program would need the callback.
        unfusable: why it cannot be part of a fused program, if it cannot.
    """

    calls_python = False
    unfusable: str | None = None

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.variables: dict[str, tf.Variable] = {}
        self._close: Callable[[], Any] = lambda: None

    def _own(self, close: Callable[[], None]) -> None:
        """Close what it had before. `close` must not refer to the policy, or neither is freed."""
        self.close()
        self._close = weakref.finalize(self, close)

    def piece(self, compiled: Compile) -> Piece:
        """The phase, with `compiled` around each of its parts that is all tensors."""
        raise NotImplementedError

    def prepare(self, should_stop: Callable[[], bool]) -> None:
        """Called at the start of each `train`."""

    def close(self) -> None:
        """Let go of its environments. It may be called twice."""
        self._close()

    def doubts(self) -> dict[Any, str]:
        """What looks wrong about the environment so far, as `StepCheck.doubts` gives it."""
        return {}

    def raise_fault(self) -> None:
        """Raise what stopped the program, if anything did."""
        faults = self._engine.runtime.faults
        if code := int(faults.code):
            error = self._failure()
            if error is not None:
                faults.code.assign(0)
                raise error
            faults.raise_for(code, f"At step {int(self._engine.timestep) + 1}: ")

    def _failure(self) -> BaseException | None:
        """Called after a fault: the environment's own exception, if that was the cause."""
        return None


class EnvFeed(Feed):
    """Its compiled pieces serve a `TensorEnv`, or whichever `HostEnvs` are attached."""

    def __init__(self, engine: Engine, sink: Sink, tensor_env: TensorEnv | None) -> None:
        super().__init__(engine)
        self._sink, count = sink, sink.num_envs
        self._link: Link = (
            TensorLink(engine, tensor_env, count) if tensor_env else HostLink(engine, count)
        )
        self.calls_python = tensor_env is None
        self.collector = Collector(engine, self._link)
        self.variables = {f"collector/{n}": v for n, v in self.collector.variables.items()}
        self.envs: HostEnvs | None = None
        self.needs_reset = True

    def attach(self, envs: HostEnvs) -> None:
        assert isinstance(self._link, HostLink)
        self._own(envs.close)
        self._link.attach(envs)
        self.envs, self.needs_reset = envs, True

    def doubts(self) -> dict[Any, str]:
        return self._link.check.doubts()

    def raise_fault(self) -> None:
        super().raise_fault()
        self._link.look()

    def prepare(self, should_stop: Callable[[], bool]) -> None:
        self._link.should_stop = should_stop
        if self.needs_reset:
            engine, count = self._engine, self._sink.num_envs
            self._sink.cut_episodes(tf.ones([count], tf.bool))
            entropy = *engine.runtime.identity, int(engine.timestep)
            self.collector.start(env_seeds(count, *entropy))
            self.needs_reset = False

    def _failure(self) -> BaseException | None:
        error, self._link.error, self.needs_reset = self._link.error, None, True
        return error

    def piece(self, compiled: Compile) -> Piece:
        act = compiled(self.collector.act)
        record = compiled(lambda *step: self._sink.record(*self.collector.observe(*step)))

        def collect() -> tf.Tensor:
            decided, sent = act()
            return record(decided, self._link.exchange(sent))

        return collect
