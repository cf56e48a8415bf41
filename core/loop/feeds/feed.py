"""The base of feeds, which are where a loop's steps come from."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from hookrl.core.envs.final_infos import FinalInfos
from hookrl.core.envs.training_envs import TrainingEnvs
from hookrl.core.loop.schedule import Compile, Piece, Sink
from hookrl.core.xla.faults import Faults


class Feed:
    """Gives a loop its piece COLLECT, and owns the environments or runners that this takes.

    They are closed with it: when another takes its place, when it is dropped, or at exit.

    Attributes:
        variables: what a checkpoint keeps of it.
        calls_python: whether a fused program would need the callback.
        unfusable: why it cannot be part of a fused program, if it cannot.
    """

    calls_python = False
    unfusable: str | None = None

    def __init__(self, timestep: tf.Variable, faults: Sequence[Faults]) -> None:
        self._timestep, self._faults = timestep, faults
        self.variables: dict[str, tf.Variable] = {}
        self._close: Callable[[], Any] = lambda: None

    def _own(self, close: Callable[[], None]) -> None:
        """Close what it had before. `close` must not refer to the policy, or neither is freed."""
        self.close()
        self._close = weakref.finalize(self, close)

    def piece(self, compiled: Compile) -> Piece:
        """The piece, with `compiled` around each of its parts that is all tensors."""
        raise NotImplementedError

    def stepwise_piece(self, sink: Sink) -> Piece:
        """If it `calls_python`: the piece without the callback, which records into `sink`."""
        raise NotImplementedError

    def prepare(self, should_stop: Callable[[], bool]) -> None:
        """Called at the start of each `train`."""

    def close(self) -> None:
        """Let go of its environments. It may be called twice."""
        self._close()

    def training_envs(self) -> TrainingEnvs | None:
        """Its environments, if they are Python objects."""
        return None

    def final_infos(self, group: int) -> FinalInfos:
        """Those of the episodes that the group at that place has finished."""
        return FinalInfos()

    def doubts(self) -> dict[Any, str]:
        """What looks wrong about the environment so far, as `StepCheck.doubts` gives it."""
        return {}

    def open_episodes(self) -> tuple[list[Any] | None, dict[str, Any]]:
        """What it takes, beside `variables`, to go on in mid-episode: JSON, and arrays by name."""
        return [], {}

    def reopen_episodes(self, episodes: list[Any] | None, arrays: dict[str, Any]) -> str | None:
        """Take what `open_episodes` gave. Returns why new episodes start instead, if they do."""
        return None

    def has_failed(self) -> bool:
        """Whether `raise_fault` is about to raise the environment's own exception."""
        return False

    def raise_fault(self) -> None:
        """Raise what stopped the program, if anything did."""
        codes = [int(faults.code) for faults in self._faults]
        if not any(codes):
            return
        error = self._failure()
        for faults in self._faults:
            faults.code.assign(0)
        if error is not None:
            raise error
        # One policy's fault stops the step, which the others take for the environment's failure.
        code = max(codes)
        self._faults[codes.index(code)].raise_for(code, f"At step {int(self._timestep) + 1}: ")

    def _failure(self) -> BaseException | None:
        """Called after a fault: the environment's own exception, if that was the cause."""
        return None
