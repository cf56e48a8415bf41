"""The execution modes: the same schedule and pieces, compiled whole, one by one, or not at all."""

import functools
import time
import warnings
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hookrl.core.base.errors import ConfigError
from hookrl.core.graph.compiling import COMPILE_ERRORS, Compiled, trace, why_not_compiled
from hookrl.core.graph.engine import Engine
from hookrl.core.training import callback
from hookrl.core.training.feeds import Compile, EnvFeed
from hookrl.core.training.loop import Loop, run_schedule

_CONVOLUTIONS = {"Conv2D", "Conv3D", "DepthwiseConv2dNative", "Conv2DBackpropInput", "Conv"}


class Driver:
    """Runs a loop's schedule in the mode that the config asks for, or the fastest that works."""

    def __init__(self, engine: Engine, loop: Loop, feed: EnvFeed) -> None:
        self._engine, self._loop, self._feed = engine, loop, feed
        self.mode, self.reason = engine.config.execution, "as the config says"
        started = time.perf_counter()
        if self.mode in ("auto", "fused"):
            self._try_fused()
        if self.mode != "fused":
            compiled = functools.partial(Compiled, eager=self.mode == "eager", jit=True)
            self._run = self._program(compiled, functools.partial(compiled, jit=self._xla_learns()))
        self.compile_seconds = time.perf_counter() - started

    def _program(self, compiled: Compile, compiled_learner: Compile) -> Callable[..., Any]:
        loop = self._loop
        start, begin, sample, end = map(compiled, (loop.start, loop.begin, loop.sample, loop.end))
        learn = compiled_learner(loop.learn)
        pieces = [self._feed.piece(compiled), begin, lambda: learn(*sample()), end]
        return lambda until, max_updates: run_schedule(start(until, max_updates), pieces)

    def _try_fused(self) -> None:
        asked = self.mode == "fused"
        obstacle = None if asked else self._slower_when_fused()
        if not obstacle and self._feed.link.calls_python:
            obstacle = _no_callback()
        if obstacle and asked:
            warnings.warn(f"Training stepwise: {obstacle}.", RuntimeWarning, stacklevel=2)
        if not obstacle:
            nothing = [tf.constant(0, tf.int64)] * 2
            self._run = trace(self._program(_inlined, _inlined), nothing, jit=True)
            try:
                self._run(*nothing)
            except COMPILE_ERRORS as error:
                obstacle = why_not_compiled(error)
                if asked:
                    message = f"execution cannot be fused: {obstacle}. Use stepwise or auto."
                    raise ConfigError(message, "execution") from error
        if obstacle:
            self.mode, self.reason = "stepwise", obstacle
        elif not asked:
            self.mode, self.reason = "fused", "XLA compiles every hook"

    def _slower_when_fused(self) -> str | None:
        if self._engine.findings.op_types & _CONVOLUTIONS:
            return "convolutions are slower inside an XLA loop"
        return None

    def _xla_learns(self) -> bool:
        """On a CPU, TensorFlow's own kernels beat XLA's at the gradients of convolutions."""
        return not self._slower_when_fused() or bool(tf.config.list_logical_devices("GPU"))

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
