"""Acting on NumPy values: `compute_actions` and its relatives."""

import functools
import threading
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.base.errors import DataError
from hookrl.core.batch.packing import Packing
from hookrl.core.ops.devices import placed_on
from hookrl.core.ops.nests import row_specs
from hookrl.core.parts.parts import Parts
from hookrl.core.parts.scopes import Scope
from hookrl.core.spaces.reader import check_cast, check_finite
from hookrl.core.xla.compiling import BatchFunction, DirectCall
from hookrl.core.xla.copies import Copies

Columns = dict[str, list[Any]]


class NumpyActor:
    """The actor for users. `read` gives the columns that its other methods take.

    Attributes:
        initial_state: the `state` of one episode at its start.
    """

    def __init__(self, parts: Parts) -> None:
        self._parts, self._eager = parts, parts.config.execution == "eager"
        self._actor, self._schema, self._codecs = parts.actor, parts.schema, parts.codecs
        self._counters, self._faults = parts.counters, parts.faults
        self.initial_state = [np.array(part) for part in parts.actor.history.initial_state()]
        self._functions: dict[Any, _PackedFunction] = {}
        self._side_calls = -1, 0
        self._logp = BatchFunction("compute_log_likelihoods", self._log_likelihoods, self._eager)

    def read(self, given: Mapping[str, Any], batched: bool) -> Columns:
        """From `obs`, `state_in`, `infos`, and any views or `info` columns."""
        self._parts.idle()
        return self._read(given, batched)

    def _read(self, given: Mapping[str, Any], batched: bool) -> Columns:
        schema, initial = self._schema, self.initial_state
        if given.get("obs") is None:
            raise DataError("There is no observation: obs is missing or None.")
        obs = self._codecs.observations.arrays(given["obs"], batched)
        rows = len(obs[0]) if batched else 1
        columns = {"obs": obs if batched else [leaf[None] for leaf in obs]}
        state = given.get("state_in")
        if state is None or not len(state):
            columns["state_in"] = [np.broadcast_to(x, (rows, *x.shape)) for x in initial]
        else:
            columns["state_in"] = _checked("state", state, initial, rows, batched)
        for name in schema.info:
            value = given.get(name)
            if value is None:
                value = self._from_infos(name, given.get("infos"), rows, batched)
            columns[name] = _checked(name, [value], [schema.inputs[name]], rows, batched)
            dtype = schema.inputs[name].dtype.as_numpy_dtype
            check_cast(columns[name][0], dtype, f"info[{name!r}]", batched)
        for name in schema.acting_reads:
            if name in schema.views and given.get(name) is not None:
                columns[name] = self._view(name, given[name], rows, batched)
        if "prev_rewards" not in columns:
            rewards = given.get("prev_rewards")
            rewards = np.zeros(rows) if rewards is None else np.reshape(rewards, rows)
            columns["prev_rewards"] = [rewards]
        return columns

    def _view(self, name: str, value: Any, rows: int, batched: bool) -> list[Any]:
        if name == "prev_actions":
            if not batched:
                reader = self._codecs.actions.reader
                value = reader.nest([x[None] for x in reader.arrays(value, False, "prev_action")])
            value, batched = self._codecs.actions.from_env(value, name), True
        specs = self._schema.view_spec(name)
        return _checked(name, tree.flatten_up_to(specs, value), tree.flatten(specs), rows, batched)

    def _from_infos(self, name: str, infos: Any, rows: int, batched: bool) -> Any:
        default = self._schema.info[name].default
        if isinstance(infos, Mapping) and name in infos:
            return infos[name]
        each = infos if isinstance(infos, list | tuple) else [{}] * rows
        values = [info.get(name, default) for info in each]
        if any(value is None for value in values):
            raise DataError(f"A hook reads info[{name!r}], so pass info={{{name!r}: ...}} too.")
        shape = self._schema.inputs[name].shape
        values = [np.broadcast_to(value, shape) for value in values]
        return values if batched else values[0]

    def act(
        self, columns: Columns, explore: bool, tick: int | None = None, batched: bool = True
    ) -> tuple[Any, list[Any], dict[str, Any]]:
        """Actions, state and extras. With a `tick` to seed it, nothing is counted."""
        rows = len(columns["obs"][0])
        if tick is None and self._parts.activity.is_training:  # Its steps alone count.
            tick = self._side_tick()
        if tick is not None:
            columns = {**columns, "tick": [np.full(rows, tick)]}
        fixed_rows = 1 if rows == 1 and tick is None else None
        key = (explore, fixed_rows, *sorted(columns))
        if key not in self._functions:
            function = functools.partial(self._act, explore=explore)
            with placed_on(self._parts.device):
                specs = self._specs(columns)
                self._functions[key] = _PackedFunction(function, specs, self._eager, fixed_rows)
        results = self._functions[key](columns, rows, batched)
        self._faults.raise_for(results.pop("_fault").item(0))
        return results.pop("_env_actions"), results.pop("_state"), results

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
        inputs["actions"] = self._codecs.actions.from_env(actions)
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


class DetachedActor(NumpyActor):
    """Acts on one observation with copies of the variables, and so never waits for a learner.

    It compiles at once. In eager execution it has the variables themselves.
    """

    def __init__(self, parts: Parts, explore: bool) -> None:
        super().__init__(parts)
        self._copies, self._lock = Copies(), threading.Lock()
        specs = self._specs([*self._schema.inputs, "prev_rewards", "state_in", "tick"])

        def act(inputs: dict[str, Any]) -> dict[str, Any]:
            self._faults.code.assign(0)
            return self._act(inputs, explore)

        with placed_on(parts.device):
            self._function = _PackedFunction(act, specs, self._eager, 1, self._copies.use_in)
        if not self._eager:
            parts.python_calls.is_muted = True
            try:
                self._function({}, 1, False)
            finally:
                parts.python_calls.is_muted = False

    def read(self, given: Mapping[str, Any], batched: bool) -> Columns:
        return self._read(given, batched)

    def decide(self, columns: Columns, number: int) -> tuple[Any, list[Any], dict[str, Any]]:
        """The action, the state and the extras. `number` seeds it."""
        with self._lock:
            results = self._function({**columns, "tick": [number % 2**31]}, 1, False)
        if fault := results.pop("_fault").item(0):
            raise self._faults.error_for(fault)
        return (
            self._codecs.actions.value(results.pop("_env_actions")),
            results.pop("_state"),
            results,
        )

    def refresh(self) -> None:
        with self._lock, placed_on(self._parts.device):
            self._copies.refresh()


def _checked(name: str, leaves: Any, like: Any, rows: int, batched: bool) -> list[Any]:
    arrays = [np.asarray(leaf) if batched else np.asarray(leaf)[None] for leaf in leaves]
    found = [array.shape for array in arrays]
    needed = [(rows, *part.shape) for part in like]
    if found != needed:
        if not batched:
            found = [shape[1:] for shape in found]
            needed = [shape[1:] for shape in needed]
        raise DataError(f"{name} has the shapes {found}, and the policy needs {needed}.")
    for array in arrays:
        check_finite(array, name, batched)
    return arrays


class _PackedFunction:
    """Each tensor that crosses from Python costs tens of microseconds, so columns travel packed.

    With a fixed number of `rows` it is compiled, and each call takes a fraction of the time.
    """

    def __init__(
        self,
        function: Any,
        specs: dict[str, Any],
        eager: bool,
        rows: int | None,
        change: Any = lambda graph: graph,
    ) -> None:
        self._function, self._inputs = function, Packing(specs)
        self._outputs = Packing({})
        self._fixed = (
            DirectCall(self._run, self._inputs.allocate(rows), eager, change=change)
            if rows
            else None
        )
        self._fixed_views = self._inputs.views(self._fixed.arrays) if self._fixed else {}
        self._lock = threading.RLock()
        self._batch = BatchFunction("compute_actions", lambda x: self._run(*x), eager)

    def _run(self, *matrices: tf.Tensor) -> list[tf.Tensor]:
        results = self._function(self._inputs.unpack(matrices))
        self._outputs = Packing(row_specs(results))
        return self._outputs.pack(results)

    def __call__(self, columns: dict[str, list[Any]], rows: int, batched: bool) -> dict[str, Any]:
        if self._fixed is None:
            matrices = self._inputs.allocate(rows)
            _write(columns, self._inputs.views(matrices))
            packed = self._batch(matrices)
        else:
            with self._lock:
                _write(columns, self._fixed_views)
                packed = self._fixed()
        return self._outputs.arrays([matrix.numpy() for matrix in packed], not batched)


def _write(columns: dict[str, list[Any]], views: dict[str, list[Any]]) -> None:
    for name, leaves in columns.items():
        for view, leaf in zip(views[name], leaves, strict=True):
            view[...] = leaf
