"""The execution modes: the same schedule and pieces, compiled whole, in parts, or not at all."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hookrl.core.base.errors import ConfigError, warn
from hookrl.core.loop.backlog import Backlog
from hookrl.core.loop.feeds import Feed
from hookrl.core.loop.loop import Loop
from hookrl.core.loop.schedule import COLLECT, HALT, Piece, Sink, run_schedule
from hookrl.core.ops.devices import current_device, is_on_cpu, placed_on
from hookrl.core.xla.callback import why_no_callback
from hookrl.core.xla.compiling import (
    COMPILE_ERRORS,
    Compiled,
    DirectCall,
    why_not_compiled,
)
from hookrl.core.xla.faster_ops import Convolutions
from hookrl.core.xla.host import on_one_thread
from hookrl.core.xla.programs import note_thread

Run = Callable[[tf.Tensor, tf.Tensor], Any]
_LARGE_SIZE = 12_000_000


class Workload(NamedTuple):
    """What the choice of a mode depends on: the config's `execution`, and what the hooks do.

    `size` is the weights that are trained times the rows of a batch.
    """

    execution: str = "auto"
    convolutions: Convolutions = Convolutions.NONE_OR_SMALL
    num_devices: int = 1
    size: int = 0

    @property
    def is_small(self) -> bool:
        """Whether one thread is faster than several."""
        return self.size < _LARGE_SIZE and self.convolutions is Convolutions.NONE_OR_SMALL


class Program:
    """Runs a sink's schedule in the mode that the config asks for, or the fastest that works."""

    def __init__(self, sink: Sink, feed: Feed, workload: Workload) -> None:
        self._sink, self._feed, self._workload = sink, feed, workload
        self._is_sharded, self._device = workload.num_devices > 1, current_device()
        self.mode, self.reason = workload.execution, "as the config says"
        started = time.perf_counter()
        if self.mode in ("auto", "fused"):
            self._try_fused()
        if self.mode == "stepwise":
            self._run = self._stepwise()
        elif self.mode == "eager":
            self._run = self._whole()
        self.compile_seconds = time.perf_counter() - started

    def run(self, until: int, max_updates: int) -> None:
        note_thread()
        with placed_on(self._device):
            self._run(tf.constant(until, tf.int64), tf.constant(max_updates, tf.int64))

    def leave_fused(self, reason: str) -> bool:
        """Go on stepwise, unless the config asks for fused. Returns whether it does."""
        if (self.mode, self._workload.execution) != ("fused", "auto"):
            return False
        with placed_on(self._device):
            self.mode, self.reason, self._run = "stepwise", reason, self._stepwise()
        return True

    def _whole(self) -> Run:
        pieces = [self._feed.piece(_inlined), *self._sink.pieces(_inlined, _inlined)]
        return functools.partial(_run_from_start, self._sink.start, pieces)

    def _try_fused(self) -> None:
        asked = self.mode == "fused"
        obstacle = "an XLA program runs on one device" if self._is_sharded else self._feed.unfusable
        if not (obstacle or asked):
            obstacle = self._why_images_are_not_fused()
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

    def _why_images_are_not_fused(self) -> str | None:
        if not self._xla_learns():
            return "XLA is slow at this kind of convolution"
        # Fusing gains less there, and OpenGL renders only on the thread that set it up.
        if self._workload.convolutions is Convolutions.LARGE and self._feed.may_mind_thread:
            return "an environment that renders large images may need the caller's thread"
        return None

    def _compile_whole(self) -> str | None:
        """Returns why XLA could not, if it could not."""
        whole, like = self._whole(), [np.zeros(2, np.int64)]
        call = DirectCall(lambda x: [whole(x[0], x[1])], like, eager=False, needs_xla=True)

        def run(*limits: Any) -> None:
            call.arrays[0][:] = limits
            with on_one_thread() if self._workload.is_small else contextlib.nullcontext():
                call()

        try:
            run(0, 0)
        except COMPILE_ERRORS as error:
            return why_not_compiled(error)
        self._run = run
        return None

    def _stepwise(self) -> Run:
        sink, compiled = self._sink, functools.partial(Compiled, eager=False, jit=True)
        if self._feed.calls_python:
            sink = Backlog(sink) if isinstance(sink, Loop) else sink
            collect = self._feed.stepwise_piece(sink)
        else:
            collect = self._feed.piece(compiled)
        others = self._in_one_call(sink.pieces(_inlined, _inlined))
        if others is None:
            others = sink.pieces(compiled, functools.partial(compiled, jit=self._xla_learns()))
        return functools.partial(_run_from_start, compiled(sink.start), [collect, *others])

    def _in_one_call(self, pieces: list[Piece]) -> list[Piece] | None:
        """Pieces that each go on until a step is due. `None` if XLA cannot compile them all."""
        if not (pieces and self._xla_learns()):
            return None

        def work(due: tf.Tensor) -> list[tf.Tensor]:
            return [run_schedule(due[0], pieces, first=COLLECT + 1)]

        call = DirectCall(work, [np.zeros(1, np.int64)], eager=False, needs_xla=True)

        def from_piece(number: int) -> int:
            call.arrays[0][0] = number
            return int(call.values()[0])

        try:
            from_piece(HALT)
        except COMPILE_ERRORS:
            return None
        return [functools.partial(from_piece, COLLECT + 1 + i) for i in range(len(pieces))]

    def _xla_learns(self) -> bool:
        is_slow = self._workload.convolutions is Convolutions.RARE and is_on_cpu()
        return not (is_slow or self._is_sharded)


def _run_from_start(start: Run, pieces: list[Piece], until: Any, max_updates: Any) -> Any:
    return run_schedule(start(until, max_updates), pieces)


def _inlined(piece: Callable[..., Any]) -> Callable[..., Any]:
    return piece
