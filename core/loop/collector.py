"""Acts in some environments, and keeps what each open episode carries from step to step."""

from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.agent.engine import Engine
from hookrl.core.agent.runtime import Scope
from hookrl.core.batch.sample_batch import NEXT
from hookrl.core.envs.host_lanes import Link
from hookrl.core.ops.nests import path_name, where_rows, zeros


class Collector:
    """One step is `act`, the link's `exchange`, and `observe`, which gives the step's columns."""

    def __init__(self, engine: Engine, link: Link) -> None:
        self._engine, self.link = engine, link
        self._fresh_state = [part[None] for part in engine.actor.initial_state()]
        count = link.num_envs
        carried = {
            "inputs": zeros(engine.actor.input_specs(), count),
            "state": [tf.repeat(part, count, 0) for part in self._fresh_state],
            "t": tf.zeros([count], tf.int32),
            "eps_id": tf.range(count) - count,
        }
        self._carried = tree.map_structure(lambda x: tf.Variable(x, trainable=False), carried)
        self.variables = {
            "/".join(map(str, path)): variable
            for path, variable in tree.flatten_with_path(self._carried)
        }
        self.variables |= {f"env/{name}": variable for name, variable in link.variables.items()}

    def _assign(self, values: dict[str, Any]) -> None:
        tree.map_structure(lambda variable, value: variable.assign(value), self._carried, values)

    def _read(self) -> dict[str, Any]:
        return dict(tree.map_structure(tf.convert_to_tensor, self._carried))

    def start(self, seeds: list[int]) -> None:
        """Begin a new episode in every environment."""
        leaves = self.link.reset(seeds)
        values = tree.map_structure(tf.zeros_like, self._read())
        for name, specs in self._engine.schema.inputs.items():
            typed = zip(leaves[name], tree.flatten(specs), strict=True)
            arrays = [np.asarray(leaf, spec.dtype.as_numpy_dtype) for leaf, spec in typed]
            values["inputs"][name] = tree.unflatten_as(specs, arrays)
        values["state"] = [tf.repeat(part, self.link.num_envs, 0) for part in self._fresh_state]
        values["eps_id"] = self._carried["eps_id"] + self.link.num_envs
        self._assign(values)

    def observations(self) -> list[Any]:
        """The leaves of the observations that the next actions will be chosen from."""
        return [leaf.numpy() for leaf in tree.flatten(self._carried["inputs"]["obs"])]

    def act(self) -> tuple[dict[str, Any], Any]:
        """What was decided, and what to hand to the link's `exchange`."""
        engine, carried = self._engine, self._read()
        timestep = engine.timestep.read_value()
        scope = Scope("act", timestep, timestep, explore=True)
        decision = engine.actor.act(carried["inputs"], carried["state"], scope)
        columns = {**decision.extra, "actions": decision.actions}
        stored = engine.schema.stored_specs()
        columns = {name: column for name, column in columns.items() if name in stored}
        return {"columns": columns, "state": decision.state}, self.link.send(decision.env_actions)

    def observe(self, decided: dict[str, Any], answer: Any) -> tuple[dict[str, Any], Any, Any]:
        """The step's columns, which environments really took it, and whether to stop."""
        engine, carried, count = self._engine, self._read(), self.link.num_envs
        returned, live, stop = self.link.receive(answer)
        self._check_finite(returned)
        live &= engine.runtime.faults.code.read_value() == 0
        names = engine.schema.inputs
        step = {
            **returned,
            **{name: carried["inputs"][name] for name in names},
            **decided["columns"],
            "state_in": engine.actor.memory(carried["state"]).recurrent,
            "t": carried["t"],
            "eps_id": carried["eps_id"],
            "num_grad_updates": tf.fill([count], tf.cast(engine.num_grad_updates, tf.int32)),
        }
        ended = returned["terminateds"] | returned["truncateds"]
        restarts = ended | ~live
        inputs = {
            name: where_rows(restarts, returned[name], returned[NEXT + name]) for name in names
        }
        self._assign(
            {
                "inputs": {**inputs, "prev_rewards": tf.where(restarts, 0.0, returned["rewards"])},
                "state": where_rows(restarts, self._fresh_state, list(decided["state"])),
                "t": tf.where(restarts, 0, carried["t"] + 1),
                "eps_id": carried["eps_id"] + tf.where(ended, count, 0),
            }
        )
        return step, live, stop

    def _check_finite(self, returned: dict[str, Any]) -> None:
        """A reset's observation was checked as it was written."""
        fields = {"reward": returned["rewards"], "obs": returned["new_obs"]}
        for name in self._engine.schema.info:
            fields[f"info[{name!r}]"] = [returned[name], returned[NEXT + name]]
        for field, value in fields.items():
            for path, leaf in tree.flatten_with_path(value):
                if leaf.dtype.is_floating:
                    name = path_name(field, path) if field == "obs" else field
                    message = f"The environment's {name} is NaN or infinite."
                    self._engine.runtime.faults.check(tf.math.is_finite(leaf), message)
