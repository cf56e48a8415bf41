"""Lanes whose environments are stepped in Python."""

from typing import Any

import tensorflow as tf
import tree

from hookrl.core.batch.packing import Packing
from hookrl.core.envs.host_envs import HostEnvs
from hookrl.core.envs.lanes import Lanes, LaneSpec, Outcome
from hookrl.core.envs.step_arrays import FILLER, TERMINATED, TRUNCATED, StepArrays
from hookrl.core.xla.callback import Callback
from hookrl.core.xla.faults import Faults

_FINE, _STOP, _FAILED = 0, 1, 2


class HostLanes(Lanes):
    """Calls Python directly where the program is Python, and through the callback under XLA."""

    def __init__(self, spec: LaneSpec, count: int, faults: Faults) -> None:
        super().__init__(spec, count)
        self._faults = faults
        self._arrays = StepArrays(spec, count, self.check)
        actions = spec.codecs.actions.reader.specs
        # In the same matrix as the actions, to save a copy.
        wide = any(leaf.dtype == tf.int64 for leaf in tree.flatten(actions))
        self._fault_dtype = tf.int64 if wide else tf.int32
        self._sent = Packing({"actions": actions, "fault": tf.TensorSpec([], self._fault_dtype)})
        self._sent_matrices = self._sent.allocate(count)
        views = self._sent.views(self._sent_matrices)
        self._actions, (self._fault,) = views["actions"], views["fault"]
        self._callback: Callback | None = None

    def attach(self, envs: HostEnvs) -> None:
        self.envs = envs
        envs.bind(self.spec.codecs.actions, self._arrays)

    def reset(self, seeds: list[int]) -> dict[str, list[Any]]:
        self.envs.reset(seeds)
        return self._arrays.inputs(first=True)

    def send(self, env_actions: Any) -> list[tf.Tensor]:
        # The fault stops a bad action, and as it comes out of the last step it orders the calls.
        fault = tf.cast(self._faults.code, self._fault_dtype)
        return self._sent.pack({"actions": env_actions, "fault": tf.fill([self.count], fault)})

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
        self._faults.note(status != _FAILED, Faults.ENVIRONMENT)
        columns["terminateds"] = tf.bitwise.bitwise_and(flags, TERMINATED) != 0
        columns["truncateds"] = tf.bitwise.bitwise_and(flags, TRUNCATED) != 0
        return Outcome(columns, flags != FILLER, status == _STOP)
