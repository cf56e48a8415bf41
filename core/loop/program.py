"""The execution modes: the same schedule and pieces, compiled whole, one by one, or not at all."""

import functools
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hookrl.core.agent.engine import Engine
from hookrl.core.base.errors import ConfigError, warn
from hookrl.core.loop.feeds import Feed, Sink
from hookrl.core.loop.loop import Compile, run_schedule
from hookrl.core.xla import callback
from hookrl.core.xla.compiling import COMPILE_ERRORS, Compiled, trace, why_not_compiled

_CONVOLUTIONS = {"Conv2D", "Conv3D", "DepthwiseConv2dNative", "Conv2DBackpropInput", "Conv"}


class Driver:
    """Runs a loop's schedule in the mode that the config asks for, or the fastest that works."""

    def __init__(self, engine: Engine, sink: Sink, feed: Feed) -> None:
        self._engine, self._sink, self._feed = engine, sink, feed
        self._convolves = bool(engine.findings.op_types & _CONVOLUTIONS)
        self.mode, self.reason = engine.config.execution, "as the config says"
        started = time.perf_counter()
        if self.mode in ("auto", "fused"):
            self._try_fused()
        if self.mode != "fused":
            compiled = functools.partial(Compiled, eager=self.mode == "eager", jit=True)
            self._run = self._program(compiled, functools.partial(compiled, jit=self._xla_learns()))
        self.compile_seconds = time.perf_counter() - started

    def _program(self, compiled: Compile, compiled_learner: Compile) -> Callable[..., Any]:
        start = compiled(self._sink.start)
        pieces = [self._feed.piece(compiled), *self._sink.pieces(compiled, compiled_learner)]
        return lambda until, max_updates: run_schedule(start(until, max_updates), pieces)

    def _try_fused(self) -> None:
        asked, sharded = self.mode == "fused", self._engine.shards.count > 1
        obstacle = "an XLA program runs on one device" if sharded else self._feed.unfusable
        if not obstacle and self._convolves and not asked:
            obstacle = "convolutions are slower inside an XLA loop"
        if not obstacle and self._feed.calls_python and (missing := _no_callback()):
            if asked:
                warn(f"Training stepwise: {missing}.")
            obstacle, asked = missing, False
        obstacle = obstacle or self._compile_whole()
        if obstacle and asked:
            message = f"execution cannot be fused: {obstacle}. Use stepwise or auto."
            raise ConfigError(message, "execution")
        if obstacle:
            self.mode, self.reason = "stepwise", obstacle
        elif not asked:
            self.mode, self.reason = "fused", "XLA compiles every hook"

    def _compile_whole(self) -> str | None:
        """Returns why XLA could not, if it could not."""
        nothing = [tf.constant(0, tf.int64)] * 2
        self._run = trace(self._program(_inlined, _inlined), nothing, jit=True)
        try:
            self._run(*nothing)
        except COMPILE_ERRORS as error:
            return why_not_compiled(error)
        return None

    def _xla_learns(self) -> bool:
        """On a CPU, TensorFlow's own kernels beat XLA's at the gradients of convolutions."""
        suits = not self._convolves or bool(tf.config.list_logical_devices("GPU"))
        return suits and self._engine.shards.count == 1

    def run(self, until: int, max_updates: int) -> None:
        policy = self._engine.policy
        policy._in_fused_program = self.mode == "fused"
        try:
            self._run(tf.constant(until, tf.int64), tf.constant(max_updates, tf.int64))
        finally:
            policy._in_fused_program = False


def _inlined(piece: Callable[..., Any]) -> Callable[..., Any]:
    return piece


def _no_callback() -> str | None:
    if tf.config.list_logical_devices("GPU"):
        return "the callback into Python works only on a CPU"
    return callback.unavailable()
