"""One runner: a copy of the policy that acts in its own environments, and never learns."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from hookrl.core.agent.engine import Engine
from hookrl.core.agent.state import assign_values
from hookrl.core.base.errors import HookRLWarning
from hookrl.core.envs.opening import open_training_envs, tensor_env_for
from hookrl.core.loop.feeds import EnvFeed
from hookrl.core.loop.fragments import FragmentLayout
from hookrl.core.loop.loop import COLLECT, HALT, Compile, Piece
from hookrl.core.loop.program import Driver


class Order(NamedTuple):
    """What the learner sends: act with these weights, from the time `first` of a fragment on."""

    weights: Mapping[str, Any]
    timestep: int
    num_grad_updates: int
    first: int


class Fragment(NamedTuple):
    """What comes back. `restarted` says that it doesn't go on from the one before."""

    matrices: list[Any]
    restarted: bool
    warnings: list[str]
    doubts: dict[Any, str]


class _Recorder:
    """Stands where a `Loop` would, and only writes the steps down."""

    def __init__(self, engine: Engine, num_envs: int) -> None:
        self._engine, self.num_envs = engine, num_envs
        self.length: int = engine.config.rollout_fragment_length
        self._layout = FragmentLayout(engine.schema)
        zeros = self._layout.zeros(self.length, num_envs)
        self.matrices = [tf.Variable(matrix, trainable=False) for matrix in zeros]
        self.time = tf.Variable(self.length, trainable=False, dtype=tf.int64)
        self.restarted = False

    def start(self, until: tf.Tensor, max_updates: tf.Tensor) -> tf.Tensor:
        return self._due()

    def _due(self) -> tf.Tensor:
        fine = self._engine.runtime.faults.code.read_value() == 0
        return tf.cast(tf.where(fine & (self.time < self.length), COLLECT, HALT), tf.int64)

    def record(self, step: dict[str, Any], live: tf.Tensor, stop: Any = False) -> tf.Tensor:
        rows = self._layout.pack({**step, "live": live})
        for matrix, row in zip(self.matrices, rows, strict=True):
            matrix.scatter_nd_update([[self.time.read_value()]], row[None])
        self.time.assign_add(1)
        self._engine.timestep.assign_add(tf.reduce_sum(tf.cast(live, tf.int64)))
        return self._due()

    def cut_episodes(self, which: tf.Tensor) -> None:
        self.restarted = True

    def pieces(self, compiled: Compile, compiled_learner: Compile) -> list[Piece]:
        return []


class Runner:
    """Acts with the same pieces, and in the same execution modes, as a run in one process."""

    def __init__(self, engine: Engine, env: Any, index: int) -> None:
        self._engine = engine
        engine.runtime.identity += (index + 1,)
        for name, variable in engine.state.variables().items():
            if name.endswith("seed_generator_state"):
                variable.assign_add([index + 1, 0])
        tensor_env = tensor_env_for(engine, env)
        self._warnings: list[str] = []
        with self._keeping_warnings():
            envs = None if tensor_env else open_training_envs(engine, env)
        self.num_envs = envs.num_envs if envs else engine.config.num_envs
        self._recorder = _Recorder(engine, self.num_envs)
        self._feed = EnvFeed(engine, self._recorder, tensor_env)
        if envs:
            self._feed.attach(envs)
        self._driver = Driver(engine, self._recorder, self._feed)
        self._weights = engine.state.weights()

    def collect(self, order: Order) -> Fragment:
        engine, recorder = self._engine, self._recorder
        assign_values(self._weights, order.weights)
        engine.num_grad_updates.assign(order.num_grad_updates)
        # Never backwards, as the timestep seeds the actions.
        engine.timestep.assign(max(order.timestep, int(engine.timestep)))
        with self._keeping_warnings():
            self._feed.prepare(lambda: False)
            recorder.time.assign(order.first)
            self._driver.run(0, 0)
            self._feed.raise_fault()
        messages, self._warnings = self._warnings, []
        restarted, recorder.restarted = recorder.restarted, False
        matrices = [matrix.numpy() for matrix in recorder.matrices]
        return Fragment(matrices, restarted, messages, self._feed.doubts())

    @contextlib.contextmanager
    def _keeping_warnings(self) -> Iterator[None]:
        """hookrl's own go to the learner, where the user sees them."""
        show = warnings.showwarning

        def keep(message: Any, category: type[Warning], *place: Any) -> None:
            if issubclass(category, HookRLWarning):
                self._warnings.append(str(message))
            else:
                show(message, category, *place)

        warnings.showwarning = keep  # type: ignore[assignment]
        try:
            yield
        finally:
            warnings.showwarning = show

    def close(self) -> None:
        self._feed.close()
