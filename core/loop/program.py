"""The execution modes: the same schedule and pieces, compiled whole, one by one, or not at all."""

import functools
import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import tensorflow as tf

from hookrl.core.base.errors import ConfigError, warn
from hookrl.core.loop.feeds.feed import Feed
from hookrl.core.loop.schedule import Compile, Sink, run_schedule
from hookrl.core.xla.callback import why_no_callback
from hookrl.core.xla.compiling import COMPILE_ERRORS, Compiled, trace, why_not_compiled

_CONVOLUTIONS = {"Conv2D", "Conv3D", "DepthwiseConv2dNative", "Conv2DBackpropInput", "Conv"}


class Workload(NamedTuple):
    """What the choice of a mode depends on: the config's `execution`, and what the hooks do."""

    execution: str = "auto"
    op_types: Collection[str] = ()
    num_devices: int = 1


class Program:
    """Runs a sink's schedule in the mode that the config asks for, or the fastest that works."""

    def __init__(self, sink: Sink, feed: Feed, workload: Workload) -> None:
        self._sink, self._feed = sink, feed
        self._convolves = bool(_CONVOLUTIONS.intersection(workload.op_types))
        self._is_sharded = workload.num_devices > 1
        self.mode, self.reason = workload.execution, "as the config says"
        started = time.perf_counter()
        if self.mode in ("auto", "fused"):
            self._try_fused()
        if self.mode != "fused":
            compiled = functools.partial(Compiled, eager=self.mode == "eager", jit=True)
            self._run = self._schedule(
                compiled, functools.partial(compiled, jit=self._xla_learns())
            )
        self.compile_seconds = time.perf_counter() - started

    def _schedule(self, compiled: Compile, compiled_learner: Compile) -> Callable[..., Any]:
        start = compiled(self._sink.start)
        pieces = [self._feed.piece(compiled), *self._sink.pieces(compiled, compiled_learner)]
        return lambda until, max_updates: run_schedule(start(until, max_updates), pieces)

    def _try_fused(self) -> None:
        asked = self.mode == "fused"
        obstacle = "an XLA program runs on one device" if self._is_sharded else self._feed.unfusable
        if not obstacle and self._convolves and not asked:
            obstacle = "convolutions are slower inside an XLA loop"
        if not obstacle and self._feed.calls_python and (missing := why_no_callback()):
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
        self._run = trace(self._schedule(_inlined, _inlined), nothing, jit=True)
        try:
            self._run(*nothing)
        except COMPILE_ERRORS as error:
            return why_not_compiled(error)
        return None

    def _xla_learns(self) -> bool:
        """On a CPU, TensorFlow's own kernels beat XLA's at the gradients of convolutions."""
        suits = not self._convolves or bool(tf.config.list_logical_devices("GPU"))
        return suits and not self._is_sharded

    def run(self, until: int, max_updates: int) -> None:
        self._run(tf.constant(until, tf.int64), tf.constant(max_updates, tf.int64))


def _inlined(piece: Callable[..., Any]) -> Callable[..., Any]:
    return piece
