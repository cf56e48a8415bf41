"""Collects from environments in Python with one compiled call a step."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.envs.host_lanes import HostLink
from hookrl.core.loop.schedule import COLLECT
from hookrl.core.ops.state_variables import zero_variable
from hookrl.core.xla.control_flow import results_when
from hookrl.core.xla.direct_call import DirectCall


class Stepper:
    """The piece COLLECT. Each call records a step, and chooses the next actions if those are due.

    `act()` gives what was decided, which is like `decided`, and what to send. `record(decided,
    answers)` gives the piece that is due.
    """

    def __init__(
        self,
        act: Callable[[], tuple[list[Any], list[Any]]],
        record: Callable[[list[Any], list[Any]], tf.Tensor],
        decided: Sequence[Any],
        link: HostLink,
    ) -> None:
        self._act, self._record, self._link = act, record, link
        self._decided = tree.map_structure(lambda x: zero_variable(x.shape, x.dtype), decided)
        self._call = DirectCall(self._advance, [np.zeros(1, np.int64), *link.answers], eager=False)

    def __call__(self) -> int:
        """Take steps until another piece is due, and return its number."""
        call, link = self._call, self._link
        has_answers, *answers = call.arrays
        has_answers[0] = 0
        while True:
            due, *sent = call.values()
            if due != COLLECT:
                return int(due)
            link.step_on(sent)
            for given, answer in zip(answers, link.answers, strict=True):
                given[...] = answer
            has_answers[0] = 1

    def _advance(self, has_answers: tf.Tensor, *answers: tf.Tensor) -> list[tf.Tensor]:
        def record() -> list[tf.Tensor]:
            decided = tree.map_structure(lambda x: x.read_value(), self._decided)
            return [self._record(decided, self._link.by_policy(answers))]

        def act() -> list[tf.Tensor]:
            decided, sent = self._act()
            pairs = zip(tree.flatten(self._decided), tree.flatten(decided), strict=True)
            for variable, value in pairs:
                variable.assign(value)
            return tree.flatten(sent)

        (due,) = results_when(has_answers[0] != 0, record, [tf.constant(COLLECT, tf.int64)])
        nothing = [tf.zeros(matrix.shape, matrix.dtype) for matrix in self._link.sent]
        return [due, *results_when(due == COLLECT, act, nothing)]
