"""Acts in some lanes from Python, and keeps what their episodes carry from step to step."""

import collections
from typing import Any

import numpy as np
import tree

from hookrl.core.batch.sample_batch import NEXT
from hookrl.core.envs.lanes import LaneSpec
from hookrl.core.envs.step_arrays import FILLER, StepArrays
from hookrl.core.policy.numpy_actor import NumpyActor
from hookrl.core.spaces.reader import check_finite

# Most evaluations are over before compiling would pay.
_CALLS_BEFORE_COMPILING = 30_000


class LaneActor:
    """One policy's lanes in evaluation.

    Attributes:
        arrays: where the environments write.
        inputs: the leaves that the next actions are chosen from.
    """

    def __init__(self, acting: NumpyActor, spec: LaneSpec, lanes: int) -> None:
        self._acting, self._lanes = acting, lanes
        self._calls_by_rows = collections.Counter[int]()
        self.arrays = StepArrays(spec, lanes, spec.new_check())
        specs = tree.flatten(spec.codecs.actions.reader.specs)
        self._no_actions = [np.zeros((lanes, *x.shape), x.dtype.as_numpy_dtype) for x in specs]

    def start(self) -> None:
        """Call after a reset."""
        self.inputs = {**self.arrays.first_inputs(), "prev_rewards": [np.zeros(self._lanes)]}
        self._state = [np.repeat(x[None], self._lanes, 0) for x in self._acting.initial_state]

    def act(self, explore: bool, tick: int) -> list[Any]:
        """The leaves of the actions, of which those of lanes that sit out mean nothing."""
        acts = self.arrays.acting()
        actions = [leaf.copy() for leaf in self._no_actions]
        if rows := int(np.count_nonzero(acts)):
            self._calls_by_rows[rows] += 1
            compiled = self._calls_by_rows[rows] > _CALLS_BEFORE_COMPILING
            columns = {**self.inputs, "state_in": self._state}
            columns = {name: [x[acts] for x in leaves] for name, leaves in columns.items()}
            chosen, state, _ = self._acting.act(columns, explore, tick, compiled=compiled)
            for whole, part in zip(
                [*actions, *self._state], tree.flatten([chosen, state]), strict=True
            ):
                whole[acts] = part
        return actions

    def take_in(self, step: int) -> None:
        """Call after the environments have taken that step."""
        arrays, when = self.arrays, f"At step {step} of evaluation, the environment's"
        check_finite(arrays.rewards, f"{when} reward", batched=False)
        for leaf in arrays.views["new_obs"]:
            check_finite(leaf, f"{when} obs", batched=False)
        moved, starts = arrays.flags & FILLER == 0, arrays.starting()
        (rewards,) = self.inputs["prev_rewards"]
        rewards[moved], rewards[starts] = arrays.rewards[moved], 0.0
        for name in self.inputs.keys() - {"prev_rewards"}:
            views = zip(
                self.inputs[name], arrays.views[name], arrays.views[NEXT + name], strict=True
            )
            for kept, first, later in views:
                kept[moved], kept[starts] = later[moved], first[starts]
        for part, initial in zip(self._state, self._acting.initial_state, strict=True):
            part[starts] = initial
