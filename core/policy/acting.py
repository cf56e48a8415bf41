"""Acting on NumPy values: checks them, and calls the actor with one tensor each way."""

import contextlib
import functools
import threading
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.agent.engine import Engine
from hookrl.core.agent.runtime import Scope
from hookrl.core.base.errors import DataError
from hookrl.core.batch.packing import Packing
from hookrl.core.ops.nests import row_specs
from hookrl.core.spaces.reader import check_finite
from hookrl.core.xla.compiling import BatchFunction
from hookrl.core.xla.direct_call import DirectCall


class Acting:
    """The actor for users and for evaluation. Columns are dicts of lists of batched leaves."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._eager = engine.config.execution == "eager"
        self.initial_state = [np.array(part) for part in engine.actor.initial_state()]
        self._functions: dict[Any, _PackedFunction] = {}
        self._uncounted = False
        self._side_calls = -1, 0
        self._logp = BatchFunction("compute_log_likelihoods", self._log_likelihoods, self._eager)

    def columns(self, given: Mapping[str, Any], batched: bool) -> dict[str, list[Any]]:
        """Checked columns from `obs`, `state_in`, `infos`, and any views or `info` columns."""
        engine, schema = self._engine, self._engine.schema
        if given.get("obs") is None:
            raise DataError("There is no observation: obs is missing or None.")
        obs = engine.observations.arrays(given["obs"], batched)
        rows = len(obs[0]) if batched else 1
        columns = {"obs": obs if batched else [leaf[None] for leaf in obs]}
        state = given.get("state_in")
        if state is None or not len(state):
            columns["state_in"] = [np.broadcast_to(x, (rows, *x.shape)) for x in self.initial_state]
        else:
            columns["state_in"] = _checked("state", state, self.initial_state, rows, batched)
        for name in schema.info:
            value = given.get(name)
            if value is None:
                value = self._from_infos(name, given.get("infos"), rows, batched)
            columns[name] = _checked(name, [value], [schema.inputs[name]], rows, batched)
        for name in schema.acting_reads:
            if name in schema.views and given.get(name) is not None:
                value = given[name]
                if name == "prev_actions":
                    value = engine.actions.from_env(
                        value if batched else _one_row(engine, value), name
                    )
                specs = schema.view_spec(name)
                leaves, is_batch = (
                    tree.flatten_up_to(specs, value),
                    batched or name == "prev_actions",
                )
                columns[name] = _checked(name, leaves, tree.flatten(specs), rows, is_batch)
        if "prev_rewards" not in columns:
            rewards = given.get("prev_rewards")
            columns["prev_rewards"] = [
                np.zeros(rows) if rewards is None else np.reshape(rewards, rows)
            ]
        return columns

    def _from_infos(self, name: str, infos: Any, rows: int, batched: bool) -> Any:
        default = self._engine.schema.info[name].default
        if isinstance(infos, Mapping) and name in infos:
            return infos[name]
        each = infos if isinstance(infos, list | tuple) else [{}] * rows
        values = [info.get(name, default) for info in each]
        if any(value is None for value in values):
            raise DataError(f"A hook reads info[{name!r}], so pass info={{{name!r}: ...}} too.")
        shape = self._engine.schema.inputs[name].shape
        values = [np.broadcast_to(value, shape) for value in values]
        return values if batched else values[0]

    def act(
        self,
        columns: dict[str, list[Any]],
        explore: bool,
        tick: int | None = None,
        batched: bool = True,
    ) -> tuple[Any, list[Any], dict[str, Any]]:
        """Actions, state and extras. With a `tick` to seed it, nothing is counted."""
        rows = len(columns["obs"][0])
        if tick is None and self._uncounted:
            tick = self._side_tick()
        if tick is not None:
            columns = {**columns, "tick": [np.full(rows, tick)]}
        single = rows == 1 and tick is None
        key = (explore, single, *sorted(columns))
        if key not in self._functions:
            function = functools.partial(self._act, explore=explore)
            self._functions[key] = _PackedFunction(
                function, self._specs(columns), self._eager, single
            )
        results = self._functions[key](columns, rows, batched)
        self._engine.runtime.faults.raise_for(results.pop("_fault").item(0))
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
        timestep = int(self._engine.timestep)
        earlier, calls = self._side_calls
        self._side_calls = timestep, calls + 1 if timestep == earlier else 0
        return zlib.crc32(repr(self._side_calls).encode()) >> 1

    def _specs(self, names: Any) -> dict[str, Any]:
        specs = {
            **self._engine.schema.acting_specs(),
            "state_in": row_specs(self._engine.actor.initial_state(), 0),
            "tick": tf.TensorSpec([], tf.int32),
        }
        return {name: specs[name] for name in names}

    def _act(self, inputs: dict[str, Any], explore: bool) -> dict[str, Any]:
        engine = self._engine
        timestep, rows = engine.timestep.read_value(), tf.shape(inputs["prev_rewards"])
        scope = Scope("act", timestep, timestep, explore)
        if "tick" in inputs:
            scope = Scope("evaluate", inputs["tick"][0], timestep, explore)
        decision = engine.actor.act(inputs, inputs["state_in"], scope)
        fault = tf.cast(engine.runtime.faults.code, tf.int32)
        if "tick" not in inputs:
            engine.timestep.assign_add(tf.cast(tf.where(fault == 0, rows[0], 0), tf.int64))
        return {
            **decision.extra,
            "policy_actions": decision.actions,
            "num_grad_updates": tf.fill(rows, tf.cast(engine.num_grad_updates, tf.int32)),
            "_env_actions": decision.env_actions,
            "_state": decision.state,
            "_fault": tf.fill(rows, fault),
        }

    def log_likelihoods(self, actions: Any, columns: dict[str, list[Any]]) -> Any:
        engine = self._engine
        inputs = {
            name: tree.unflatten_as(
                specs,
                [
                    np.asarray(x, spec.dtype.as_numpy_dtype)
                    for x, spec in zip(columns[name], tree.flatten(specs), strict=True)
                ],
            )
            for name, specs in self._specs(columns).items()
        }
        inputs["actions"] = engine.actions.from_env(actions)
        given, rows = len(tree.flatten(inputs["actions"])[0]), len(columns["obs"][0])
        if given != rows:
            raise DataError(f"There are {given} actions for {rows} observations.")
        logp = self._logp(inputs).numpy()
        engine.runtime.faults.raise_for(int(engine.runtime.faults.code))
        return logp

    def _log_likelihoods(self, inputs: dict[str, Any]) -> tf.Tensor:
        timestep = self._engine.timestep.read_value()
        scope = Scope("likelihood", timestep, timestep)
        dist = self._engine.actor.distribution(inputs, inputs["state_in"], scope)
        return dist.logp(inputs["actions"])


class _PackedFunction:
    """Each tensor that crosses from Python costs tens of microseconds, so columns travel packed."""

    def __init__(self, function: Any, specs: dict[str, Any], eager: bool, single: bool) -> None:
        self._function, self._inputs = function, Packing(specs)
        self._outputs = Packing({})
        self._single = DirectCall(self._run, self._inputs.allocate(1), eager) if single else None
        self._single_views = self._inputs.views(self._single.arrays) if self._single else {}
        self._lock = threading.RLock()
        self._batch = BatchFunction("compute_actions", lambda x: self._run(*x), eager)

    def _run(self, *matrices: tf.Tensor) -> list[tf.Tensor]:
        results = self._function(self._inputs.unpack(matrices))
        self._outputs = Packing(row_specs(results))
        return self._outputs.pack(results)

    def __call__(self, columns: dict[str, list[Any]], rows: int, batched: bool) -> dict[str, Any]:
        if self._single is None:
            matrices = self._inputs.allocate(rows)
            _write(columns, self._inputs.views(matrices))
            packed = self._batch(matrices)
        else:
            with self._lock:
                _write(columns, self._single_views)
                packed = self._single()
        return self._outputs.arrays([matrix.numpy() for matrix in packed], not batched)


def _write(columns: dict[str, list[Any]], views: dict[str, list[Any]]) -> None:
    for name, leaves in columns.items():
        for view, leaf in zip(views[name], leaves, strict=True):
            view[...] = leaf


def _one_row(engine: Engine, action: Any) -> Any:
    reader = engine.actions.reader
    return reader.nest([leaf[None] for leaf in reader.arrays(action, False, "prev_action")])


def _checked(name: str, leaves: Any, like: Any, rows: int, batched: bool) -> list[Any]:
    arrays = [np.asarray(leaf) if batched else np.asarray(leaf)[None] for leaf in leaves]
    needed = [(rows, *part.shape) for part in like]
    if [array.shape for array in arrays] != needed:
        shapes = [
            [shape[not batched :] for shape in each] for each in ([a.shape for a in arrays], needed)
        ]
        raise DataError(f"{name} has the shapes {shapes[0]}, and the policy needs {shapes[1]}.")
    for array in arrays:
        check_finite(array, name, batched)
    return arrays
