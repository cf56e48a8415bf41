"""Lanes whose environments are stepped in Python."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tree

from hookrl.core.batch.packing import Packing
from hookrl.core.envs.host_envs import HostEnvs
from hookrl.core.envs.lanes import Lanes, LaneSpec, Link, Outcome
from hookrl.core.envs.step_arrays import (
    ACTS,
    FILLER,
    RECAST,
    STARTS,
    TERMINATED,
    TRUNCATED,
    StepArrays,
)
from hookrl.core.xla.callbacks.callback import Callback
from hookrl.core.xla.faults import Faults

_FINE, _STOP, _FAILED = 0, 1, 2
# A column of agents' outcomes: whether the game goes on with other agents than have just acted.
IS_RECAST = "agents/recast"


class HostLanes(Lanes):
    """Packs actions for Python, and unpacks what that wrote into `arrays`.

    Attributes:
        sent: the matrices in which Python finds `actions` and `fault`.
    """

    def __init__(self, spec: LaneSpec, count: int, faults: Faults) -> None:
        super().__init__(spec, count)
        self._faults = faults
        self.arrays = StepArrays(spec, count, self.check)
        actions = spec.codecs.actions.reader.specs
        # In the same matrix as the actions, to save a copy.
        wide = any(leaf.dtype == tf.int64 for leaf in tree.flatten(actions))
        self._fault_dtype = tf.int64 if wide else tf.int32
        self._packing = Packing({"actions": actions, "fault": tf.TensorSpec([], self._fault_dtype)})
        self.sent = self._packing.allocate(count)
        self.sent_specs = [tf.TensorSpec(matrix.shape, matrix.dtype) for matrix in self.sent]
        views = self._packing.views(self.sent)
        self.actions, (self.fault,) = views["actions"], views["fault"]

    def reset(self, seeds: list[int]) -> dict[str, list[Any]]:
        return self.arrays.first_inputs()

    def send(self, env_actions: Any) -> list[tf.Tensor]:
        # The fault stops a bad action, and as it comes out of the last step it orders the calls.
        fault = tf.cast(self._faults.code, self._fault_dtype)
        return self._packing.pack({"actions": env_actions, "fault": tf.fill([self.count], fault)})

    def receive(self, answer: list[tf.Tensor]) -> Outcome:
        columns = self.arrays.packing.unpack(answer)
        flags, status = columns.pop("flags"), columns.pop("status")[0]

        def has(bit: int) -> tf.Tensor:
            return tf.bitwise.bitwise_and(flags, bit) != 0

        self._faults.note(status != _FAILED, Faults.ENVIRONMENT)
        columns.update(terminateds=has(TERMINATED), truncateds=has(TRUNCATED))
        if self.spec.agents:
            columns[IS_RECAST] = has(RECAST)
            return Outcome(columns, ~has(FILLER), status == _STOP, has(STARTS), has(ACTS))
        return Outcome(columns, flags != FILLER, status == _STOP)


class HostLink(Link):
    """Calls Python directly where the program is Python, and through the callback under XLA.

    Attributes:
        sent: the matrices of all lanes' actions, and `answers` those of their outcomes.
    """

    def __init__(self, lanes: Sequence[HostLanes]) -> None:
        super().__init__()
        self._lanes = lanes
        self.sent = [matrix for each in lanes for matrix in each.sent]
        self.answers = [matrix for each in lanes for matrix in each.arrays.matrices]
        self._actions = [leaf for each in lanes for leaf in each.actions]
        self._callback: Callback | None = None

    def attach(self, envs: HostEnvs) -> None:
        self.envs = envs
        for each in self._lanes:
            envs.bind(each.spec.codecs.actions, each.arrays)

    def reset(self, seeds: list[int]) -> None:
        self.envs.reset(seeds)

    def exchange(self, sent: list[Any]) -> list[Any]:
        tensors = [tensor for each in sent for tensor in each]
        if tf.executing_eagerly():
            self.step_on([tensor.numpy() for tensor in tensors])
            answers = [tf.constant(matrix.copy()) for matrix in self.answers]
        else:
            if self._callback is None:
                self._callback = Callback(self._step, self.sent, self.answers)
            answers = self._callback(tensors)
        return self.by_policy(answers)

    def step_on(self, sent: Sequence[Any]) -> None:
        """Take a step from Python, and leave its outcome in `answers`."""
        for matrix, values in zip(self.sent, sent, strict=True):
            matrix[...] = values
        self._step()

    def by_policy(self, answers: Sequence[Any]) -> list[Any]:
        """Tensors like `answers`, as what each policy's lanes `receive`."""
        in_order = iter(answers)
        return [[next(in_order) for _ in each.arrays.matrices] for each in self._lanes]

    def _step(self) -> None:
        status = _FAILED
        try:
            for each in self._lanes:
                if each.fault[0]:
                    break
            else:
                self.envs.step(self._actions)
                status = _STOP if self.should_stop() else _FINE
        except BaseException as error:  # Raised again once the program has stopped.
            self.error = error
        for each in self._lanes:
            each.arrays.status[0] = status
