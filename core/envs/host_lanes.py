"""Links between the graph and environments: their base, and the one to Python."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
import tree

from hookrl.core.agent.engine import Engine
from hookrl.core.batch.packing import Packing
from hookrl.core.envs.host_envs import HostEnvs
from hookrl.core.envs.step_arrays import FILLER, TERMINATED, TRUNCATED, StepArrays
from hookrl.core.envs.step_check import StepCheck
from hookrl.core.xla.callback import Callback
from hookrl.core.xla.faults import Faults

_FINE, _STOP, _FAILED = 0, 1, 2


class Outcome(NamedTuple):
    """One step of every environment.

    `columns` has the pairs of inputs as in `StepArrays`, `rewards`, `terminateds` and
    `truncateds`. An environment that is not `live` spent the step on its autoreset.
    """

    columns: dict[str, Any]
    live: tf.Tensor
    stop: tf.Tensor


class Link:
    """A step is `send`, `exchange` and `receive`, of which only `exchange` may leave the graph."""

    check: StepCheck

    def __init__(self, engine: Engine, num_envs: int) -> None:
        self._engine, self.num_envs = engine, num_envs
        self.variables: dict[str, tf.Variable] = {}
        self.should_stop: Callable[[], bool] = lambda: False
        self.error: BaseException | None = None

    def reset(self, seeds: list[int]) -> dict[str, list[Any]]:
        """Start new episodes, and return the leaves of the first inputs."""
        raise NotImplementedError

    def look(self) -> None:
        """Called between two calls of the program, to check what it could not by itself."""

    def send(self, env_actions: Any) -> Any:
        return env_actions

    def exchange(self, sent: Any) -> Any:
        return sent

    def receive(self, answer: Any) -> Outcome:
        raise NotImplementedError


class HostLink(Link):
    """Calls Python directly where the driver is Python, and through the callback under XLA."""

    def __init__(self, engine: Engine, num_envs: int) -> None:
        super().__init__(engine, num_envs)
        self._arrays = StepArrays(engine, num_envs)
        self.check = self._arrays.check
        actions = engine.actions.reader.specs
        # In the same matrix as the actions, to save a copy.
        wide = any(spec.dtype == tf.int64 for spec in tree.flatten(actions))
        self._fault_dtype = tf.int64 if wide else tf.int32
        self._sent = Packing({"actions": actions, "fault": tf.TensorSpec([], self._fault_dtype)})
        self._sent_matrices = self._sent.allocate(num_envs)
        views = self._sent.views(self._sent_matrices)
        self._actions, (self._fault,) = views["actions"], views["fault"]
        self._callback: Callback | None = None

    def attach(self, envs: HostEnvs) -> None:
        self.envs = envs
        envs.bind(self._engine.actions, self._arrays)

    def reset(self, seeds: list[int]) -> dict[str, list[Any]]:
        self.envs.reset(seeds)
        return self._arrays.inputs(first=True)

    def send(self, env_actions: Any) -> list[tf.Tensor]:
        # The fault stops a bad action, and as it comes out of the last step it orders the calls.
        fault = tf.cast(self._engine.runtime.faults.code, self._fault_dtype)
        return self._sent.pack({"actions": env_actions, "fault": tf.fill([self.num_envs], fault)})

    def exchange(self, sent: list[tf.Tensor]) -> list[tf.Tensor]:
        if not tf.executing_eagerly():
            if self._callback is None:
                self._callback = Callback(self._step, self._sent_matrices, self._arrays.matrices)
            return self._callback(sent)
        for matrix, tensor in zip(self._sent_matrices, sent, strict=True):
            matrix[...] = tensor.numpy()
        self._step()
        return [tf.constant(matrix.copy()) for matrix in self._arrays.matrices]

    def _step(self) -> None:
        status = _FAILED
        try:
            if not self._fault[0]:
                self.envs.step(self._actions)
                status = _STOP if self.should_stop() else _FINE
        except BaseException as error:  # Raised again once the program has stopped.
            self.error = error
        self._arrays.status[0] = status

    def receive(self, answer: list[tf.Tensor]) -> Outcome:
        columns = self._arrays.packing.unpack(answer)
        flags, status = columns.pop("flags"), columns.pop("status")[0]
        self._engine.runtime.faults.note(status != _FAILED, Faults.ENVIRONMENT)
        columns["terminateds"] = tf.bitwise.bitwise_and(flags, TERMINATED) != 0
        columns["truncateds"] = tf.bitwise.bitwise_and(flags, TRUNCATED) != 0
        return Outcome(columns, flags != FILLER, status == _STOP)
