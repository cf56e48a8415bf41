"""Acts in some lanes, and keeps what each open episode carries from step to step."""

from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.agent.actor import Actor
from hookrl.core.agent.counters import Counters
from hookrl.core.agent.scopes import Scope
from hookrl.core.batch.sample_batch import NEXT
from hookrl.core.envs.lanes import Lanes
from hookrl.core.loop.schedule import Step
from hookrl.core.ops.nests import by_path, path_name, where_rows, zeros
from hookrl.core.ops.values import prefixed
from hookrl.core.xla.faults import Faults


class Collector:
    """One step is `act`, the lanes' `exchange`, and `observe`, which gives the step's columns."""

    def __init__(self, actor: Actor, lanes: Lanes, counters: Counters, faults: Faults) -> None:
        self._actor, self.lanes, self._counters, self._faults = actor, lanes, counters, faults
        self._schema, history = lanes.spec.schema, actor.history
        self._fresh_state = [part[None] for part in history.initial_state()]
        carried = {
            "inputs": zeros(history.input_specs(), lanes.count),
            "state": [tf.repeat(part, lanes.count, 0) for part in self._fresh_state],
            "t": tf.zeros([lanes.count], tf.int32),
            "eps_id": tf.range(lanes.count) - lanes.count,
        }
        self._carried = tree.map_structure(lambda x: tf.Variable(x, trainable=False), carried)
        self.variables = {
            **by_path("inputs", self._carried["inputs"]),
            **by_path("memory", history.memory_of(self._carried["state"])),
            "t": self._carried["t"],
            "eps_id": self._carried["eps_id"],
            **prefixed("env/", lanes.variables),
        }

    def _assign(self, values: dict[str, Any]) -> None:
        tree.map_structure(lambda variable, value: variable.assign(value), self._carried, values)

    def _read(self) -> dict[str, Any]:
        return dict(tree.map_structure(tf.convert_to_tensor, self._carried))

    def start(self, seeds: list[int]) -> None:
        """Begin a new episode in every lane."""
        leaves = self.lanes.reset(seeds)
        values = tree.map_structure(tf.zeros_like, self._read())
        for name, specs in self._schema.inputs.items():
            typed = zip(leaves[name], tree.flatten(specs), strict=True)
            arrays = [np.asarray(leaf, spec.dtype.as_numpy_dtype) for leaf, spec in typed]
            values["inputs"][name] = tree.unflatten_as(specs, arrays)
        values["state"] = [tf.repeat(part, self.lanes.count, 0) for part in self._fresh_state]
        values["eps_id"] = self._carried["eps_id"] + self.lanes.count
        self._assign(values)

    def observations(self) -> list[Any]:
        """The leaves of the observations that the next actions will be chosen from."""
        return [leaf.numpy() for leaf in tree.flatten(self._carried["inputs"]["obs"])]

    def act(self) -> tuple[dict[str, Any], Any]:
        """What was decided, and what to hand to the lanes' `exchange`."""
        carried = self._read()
        timestep = self._counters.timestep.read_value()
        scope = Scope("act", timestep, timestep, explore=True)
        decision = self._actor.act(carried["inputs"], carried["state"], scope)
        columns = {**decision.extra, "actions": decision.actions}
        stored = self._schema.stored_specs()
        columns = {name: column for name, column in columns.items() if name in stored}
        return {"columns": columns, "state": decision.state}, self.lanes.send(decision.env_actions)

    def observe(self, decided: dict[str, Any], answer: Any) -> tuple[Step, tf.Tensor]:
        """The step, and whether training is to stop."""
        carried, count = self._read(), self.lanes.count
        returned, live, stop = self.lanes.receive(answer)
        self._check_finite(returned)
        live &= self._faults.are_none()
        names = self._schema.inputs
        step = {
            **returned,
            **{name: carried["inputs"][name] for name in names},
            **decided["columns"],
            "state_in": self._actor.history.memory_of(carried["state"]).recurrent,
            "t": carried["t"],
            "eps_id": carried["eps_id"],
            "num_grad_updates": tf.fill(
                [count], tf.cast(self._counters.num_grad_updates, tf.int32)
            ),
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
        return Step(step, live), stop

    def _check_finite(self, returned: dict[str, Any]) -> None:
        """A reset's observation was checked as it was written."""
        fields = {"reward": returned["rewards"], "obs": returned["new_obs"]}
        for name in self._schema.info:
            fields[f"info[{name!r}]"] = [returned[name], returned[NEXT + name]]
        for field, value in fields.items():
            for path, leaf in tree.flatten_with_path(value):
                if leaf.dtype.is_floating:
                    name = path_name(field, path) if field == "obs" else field
                    message = f"The environment's {name} is NaN or infinite."
                    self._faults.check(tf.math.is_finite(leaf), message)
