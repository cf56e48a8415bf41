"""Lanes: streams of steps that a graph acts in. Each agent of each copy is one lane."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hookrl.core.envs.games import ACTS, FILLER, RECAST, STARTS, TERMINATED, TRUNCATED
from hookrl.core.envs.host_envs import HostEnvs
from hookrl.core.envs.step_arrays import LaneSpec, StepArrays
from hookrl.core.spaces.agents import NAMELESS
from hookrl.core.xla.callback import Callback
from hookrl.core.xla.faults import Faults

_FINE, _STOP, _FAILED = 0, 1, 2


class Seating(NamedTuple):
    """How the agents of some copies of an environment are shared out as lanes.

    Attributes:
        ids: those of each policy's agents, by its name.
        order: those of all agents.
    """

    ids: dict[str, tuple[Any, ...]]
    order: tuple[Any, ...]
    copies: int = 1
    turn_based: bool = False

    def lanes(self, name: str) -> int:
        return self.copies * len(self.ids[name])

    @property
    def may_wait(self) -> bool:
        """Whether lanes may sit steps out, so that their steps don't count the environment's."""
        return self.are_named

    @property
    def are_named(self) -> bool:
        """Whether results and files show the agents' ids."""
        return self.order != NAMELESS


class Outcome(NamedTuple):
    """One step of every lane.

    Attributes:
        columns: the pairs of inputs as in `StepArrays`, `rewards`, `terminateds` and `truncateds`.
        live: which lanes have completed a transition.
        starts: which begin an episode.
        acts: which act next, if they may wait.
        recast: which have acted in a game that goes on with other agents, likewise.
    """

    columns: dict[str, Any]
    live: tf.Tensor
    starts: tf.Tensor
    stop: tf.Tensor
    acts: tf.Tensor | None = None
    recast: tf.Tensor | None = None


class Lanes:
    """One policy's lanes. A step is `send`, the `exchange` of a `Link`, and `receive`.

    Attributes:
        variables: the state of the environments, where that is in the graph.
    """

    def __init__(self, spec: LaneSpec) -> None:
        self.spec, self.count = spec, spec.count
        self.check = spec.new_check()
        self.variables: dict[str, tf.Variable] = {}

    def reset(self, seeds: list[int]) -> dict[str, list[Any]]:
        """Start new episodes, unless the link has, and return the leaves of the first inputs."""
        raise NotImplementedError

    def look(self) -> None:
        """Called between two calls of the program, to check what it could not by itself."""

    def send(self, env_actions: Any) -> Any:
        return env_actions

    def receive(self, answer: Any) -> Outcome:
        raise NotImplementedError


class Link:
    """The part of a step that may leave the graph, for the lanes of all policies at once.

    Attributes:
        envs: the environments in Python that it steps, if any.
        should_stop: asked after each step that is taken in Python.
        error: what such a step raised, until the program has stopped.
    """

    def __init__(self) -> None:
        self.envs: HostEnvs | None = None
        self.should_stop: Callable[[], bool] = lambda: False
        self.error: BaseException | None = None

    def attach(self, envs: HostEnvs, limit: float | None = None, seed: int = 0) -> None:
        raise NotImplementedError

    def exchange(self, sent: list[Any]) -> list[Any]:
        """From what each policy's lanes `send` to what they `receive`."""
        return sent


class HostLanes(Lanes):
    """Lanes that Python steps. This packs their actions, and unpacks what comes back."""

    def __init__(self, spec: LaneSpec, faults: Faults) -> None:
        super().__init__(spec)
        self._faults, self.arrays = faults, StepArrays(spec, self.check)
        self.sent_specs = [tf.TensorSpec(x.shape, x.dtype) for x in self.arrays.sent]

    def reset(self, seeds: list[int]) -> dict[str, list[Any]]:
        views = self.arrays.views
        return {name: [leaf.copy() for leaf in views[name]] for name in self.spec.schema.inputs}

    def send(self, env_actions: Any) -> list[tf.Tensor]:
        # The fault stops a bad action, and as it comes out of the last step it orders the calls.
        fault = tf.fill([self.count], tf.cast(self._faults.code, self.arrays.fault.dtype))
        return self.arrays.sending.pack({"actions": env_actions, "fault": fault})

    def receive(self, answer: list[tf.Tensor]) -> Outcome:
        columns = self.arrays.packing.unpack(answer)
        flags, status = columns.pop("flags"), columns.pop("status")[0]

        def has(bit: int) -> tf.Tensor:
            return tf.bitwise.bitwise_and(flags, bit) != 0

        self._faults.note(status != _FAILED, Faults.ENVIRONMENT)
        columns.update(terminateds=has(TERMINATED), truncateds=has(TRUNCATED))
        turns = (has(ACTS), has(RECAST)) if self.spec.may_wait else ()
        return Outcome(columns, ~has(FILLER), has(STARTS), status == _STOP, *turns)


class HostLink(Link):
    """Calls Python directly where the program is Python, and through the callback under XLA.

    Attributes:
        sent: the matrices of all lanes' actions, and `answers` those of their outcomes.
    """

    def __init__(self, lanes: Sequence[StepArrays]) -> None:
        super().__init__()
        self._lanes = lanes
        self.sent = [matrix for each in lanes for matrix in each.sent]
        self.answers = [matrix for each in lanes for matrix in each.matrices]
        self._callback: Callback | None = None
        self._beginning: Callback | None = None

    def attach(self, envs: HostEnvs, limit: float | None = None, seed: int = 0) -> None:
        self.envs = envs
        envs.bind(self._lanes, limit, seed)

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
        self._write(sent)
        self._step()

    def begin_step_on(self, sent: Sequence[Any]) -> None:
        """Let the environments start on the step that `step_on` will be asked for."""
        self._write(sent)
        self._begin()

    def begin(self, sent: list[tf.Tensor], may_begin: tf.Tensor) -> Any:
        """`begin_step_on` for tensors. It gives a 0, which what is to follow must depend on."""
        if tf.executing_eagerly():
            if may_begin:
                self.begin_step_on([tensor.numpy() for tensor in sent])
            return 0
        if self._beginning is None:
            flag, zero = np.zeros(1, bool), np.zeros(1, np.int64)
            inputs = [*self.sent, flag]
            self._beginning = Callback(lambda: self._begin() if flag[0] else None, inputs, [zero])
        return self._beginning([*sent, may_begin[None]])[0][0]

    def _begin(self) -> None:
        if self.envs and not any(each.fault[0] for each in self._lanes):
            with contextlib.suppress(Exception):  # The step itself meets it again.
                self.envs.begin_step()

    def _write(self, sent: Sequence[Any]) -> None:
        for matrix, values in zip(self.sent, sent, strict=True):
            matrix[...] = values

    def by_policy(self, answers: Sequence[Any]) -> list[Any]:
        """Tensors like `answers`, as what each policy's lanes `receive`."""
        in_order = iter(answers)
        return [[next(in_order) for _ in each.matrices] for each in self._lanes]

    def _step(self) -> None:
        status = _FAILED
        try:
            for each in self._lanes:
                if each.fault[0]:
                    break
            else:
                assert self.envs is not None
                self.envs.step()
                status = _STOP if self.should_stop() else _FINE
        except BaseException as error:  # Raised again once the program has stopped.
            self.error = error
        for each in self._lanes:
            each.status[0] = status
