"""Acting on NumPy values: the actor, as users and evaluation call it."""

import contextlib
import functools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.agent.actor import Actor
from hookrl.core.agent.counters import Counters
from hookrl.core.agent.scopes import Scope
from hookrl.core.base.errors import DataError
from hookrl.core.batch.schema import Schema
from hookrl.core.ops.devices import current_device, placed_on
from hookrl.core.ops.nests import row_specs
from hookrl.core.policy.acting_columns import ActingColumns, Columns
from hookrl.core.policy.packed_function import PackedFunction
from hookrl.core.spaces.codecs import Codecs
from hookrl.core.xla.compiling import BatchFunction
from hookrl.core.xla.faults import Faults


class NumpyActor:
    """The actor for users and for evaluation. `columns.read` gives what its methods take."""

    def __init__(
        self,
        actor: Actor,
        schema: Schema,
        codecs: Codecs,
        counters: Counters,
        faults: Faults,
        eager: bool,
    ) -> None:
        self._actor, self._schema, self._actions = actor, schema, codecs.actions
        self._counters, self._faults, self._eager = counters, faults, eager
        self.initial_state = [np.array(part) for part in actor.history.initial_state()]
        self.columns = ActingColumns(schema, codecs, self.initial_state)
        self._functions: dict[Any, PackedFunction] = {}
        self._device = current_device()
        self._uncounted = False
        self._side_calls = -1, 0
        self._logp = BatchFunction("compute_log_likelihoods", self._log_likelihoods, eager)

    def act(
        self,
        columns: Columns,
        explore: bool,
        tick: int | None = None,
        batched: bool = True,
        compiled: bool = False,
    ) -> tuple[Any, list[Any], dict[str, Any]]:
        """Actions, state and extras. With a `tick` to seed it, nothing is counted.

        `compiled` is worth its while for very many calls with the same number of rows.
        """
        rows = len(columns["obs"][0])
        if tick is None and self._uncounted:
            tick = self._side_tick()
        if tick is not None:
            columns = {**columns, "tick": [np.full(rows, tick)]}
        fixed_rows = rows if compiled or (rows == 1 and tick is None) else None
        key = (explore, fixed_rows, *sorted(columns))
        if key not in self._functions:
            function = functools.partial(self._act, explore=explore)
            with placed_on(self._device):
                specs = self._specs(columns)
                self._functions[key] = PackedFunction(function, specs, self._eager, fixed_rows)
        results = self._functions[key](columns, rows, batched)
        self._faults.raise_for(results.pop("_fault").item(0))
        return results.pop("_env_actions"), results.pop("_state"), results

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """While training runs, its steps alone move the timestep."""
        outer, self._uncounted = self._uncounted, True
        try:
            yield
        finally:
            self._uncounted = outer

    def _side_tick(self) -> int:
        """A seed for each call that is made at one timestep, the same again after a resume."""
        timestep = int(self._counters.timestep)
        earlier, calls = self._side_calls
        self._side_calls = timestep, calls + 1 if timestep == earlier else 0
        return zlib.crc32(repr(self._side_calls).encode()) >> 1

    def _specs(self, names: Any) -> dict[str, Any]:
        specs = {
            **self._schema.acting_specs(),
            "state_in": row_specs(self._actor.history.initial_state(), 0),
            "tick": tf.TensorSpec([], tf.int32),
        }
        return {name: specs[name] for name in names}

    def _act(self, inputs: dict[str, Any], explore: bool) -> dict[str, Any]:
        timestep, rows = self._counters.timestep.read_value(), tf.shape(inputs["prev_rewards"])
        scope = Scope("act", timestep, timestep, explore)
        if "tick" in inputs:
            scope = Scope("evaluate", inputs["tick"][0], timestep, explore)
        decision = self._actor.act(inputs, inputs["state_in"], scope)
        fault = tf.cast(self._faults.code, tf.int32)
        if "tick" not in inputs:
            self._counters.timestep.assign_add(tf.cast(tf.where(fault == 0, rows[0], 0), tf.int64))
        return {
            **decision.extra,
            "policy_actions": decision.actions,
            "num_grad_updates": tf.fill(rows, tf.cast(self._counters.num_grad_updates, tf.int32)),
            "_env_actions": decision.env_actions,
            "_state": decision.state,
            "_fault": tf.fill(rows, fault),
        }

    def log_likelihoods(self, actions: Any, columns: Columns) -> Any:
        inputs = {}
        for name, specs in self._specs(columns).items():
            pairs = zip(columns[name], tree.flatten(specs), strict=True)
            leaves = [np.asarray(leaf, spec.dtype.as_numpy_dtype) for leaf, spec in pairs]
            inputs[name] = tree.unflatten_as(specs, leaves)
        inputs["actions"] = self._actions.from_env(actions)
        given, rows = len(tree.flatten(inputs["actions"])[0]), len(columns["obs"][0])
        if given != rows:
            raise DataError(f"There are {given} actions for {rows} observations.")
        logp = self._logp(inputs).numpy()
        self._faults.raise_any()
        return logp

    def _log_likelihoods(self, inputs: dict[str, Any]) -> tf.Tensor:
        timestep = self._counters.timestep.read_value()
        scope = Scope("likelihood", timestep, timestep)
        dist = self._actor.distribution(inputs, inputs["state_in"], scope)
        return dist.logp(inputs["actions"])
