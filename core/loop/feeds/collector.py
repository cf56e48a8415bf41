"""Acts in some lanes, and keeps what each open episode carries from step to step."""

from collections.abc import Collection
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.agent.actor import Actor
from hookrl.core.agent.counters import Counters
from hookrl.core.agent.scopes import Scope
from hookrl.core.batch.sample_batch import NEXT
from hookrl.core.envs.lanes import Lanes, Outcome
from hookrl.core.loop.schedule import Step
from hookrl.core.ops.nests import by_path, path_name, row_specs, where_rows, zeros
from hookrl.core.ops.state_variables import state_variable
from hookrl.core.ops.values import prefixed
from hookrl.core.xla.faults import Faults


class Collector:
    """One step is `act`, the link's `exchange`, and `observe`, which gives the step's columns.

    `stored` names the columns that are kept, and `stream` the random numbers of its actions.
    """

    def __init__(
        self,
        actor: Actor,
        lanes: Lanes,
        counters: Counters,
        faults: Faults,
        stored: Collection[str],
        stream: str = "act",
    ) -> None:
        self._stored, self._stream = stored, stream
        self._actor, self.lanes, self._counters, self._faults = actor, lanes, counters, faults
        self._schema, history = lanes.spec.schema, actor.history
        self._fresh_state = [part[None] for part in history.initial_state()]
        carried = {
            "inputs": zeros(history.input_specs(), lanes.count),
            "state": [tf.repeat(part, lanes.count, 0) for part in self._fresh_state],
            "t": tf.zeros([lanes.count], tf.int32),
            "eps_id": tf.range(lanes.count) - lanes.count,
        }
        self._carried = tree.map_structure(state_variable, carried)
        self.variables = {
            **by_path("inputs", self._carried["inputs"]),
            **by_path("memory", history.memory_of(self._carried["state"])),
            "t": self._carried["t"],
            "eps_id": self._carried["eps_id"],
            **prefixed("env/", lanes.variables),
        }

    def decision_specs(self) -> dict[str, Any]:
        """The specs of one lane's part of what `act` has decided."""
        decided = self._schema.decided.items()
        columns = {name: x for name, x in decided if name in self._stored and name != "state_in"}
        return {"columns": columns, "state": row_specs(self._carried["state"])}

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
        values["eps_id"] = self._carried["eps_id"].read_value() + self.lanes.count
        self._assign(values)

    def observations(self) -> list[Any]:
        """The leaves of the observations that the next actions will be chosen from."""
        return [leaf.numpy() for leaf in tree.flatten(self._carried["inputs"]["obs"])]

    def act(self) -> tuple[dict[str, Any], Any]:
        """What was decided, and what to hand to the link's `exchange`."""
        decided, env_actions = self._decide(self._read())
        return decided, self.lanes.send(env_actions)

    def _decide(self, carried: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        timestep = self._counters.timestep.read_value()
        scope = Scope(self._stream, timestep, timestep, explore=True)
        decision = self._actor.act(carried["inputs"], carried["state"], scope)
        columns = {**decision.extra, "actions": decision.actions}
        columns = {name: column for name, column in columns.items() if name in self._stored}
        return {"columns": columns, "state": decision.state}, decision.env_actions

    def _version(self) -> tf.Tensor:
        return tf.fill([self.lanes.count], tf.cast(self._counters.num_grad_updates, tf.int32))

    def observe(self, decided: dict[str, Any], answer: Any) -> tuple[Step, tf.Tensor]:
        """The step, and whether training is to stop."""
        carried, outcome = self._read(), self.lanes.receive(answer)
        self._check_finite(outcome.columns)
        outcome = outcome._replace(live=outcome.live & self._faults.are_none())
        step = {
            **outcome.columns,
            **{name: carried["inputs"][name] for name in self._schema.inputs},
            "num_grad_updates": self._version(),
            **decided["columns"],
            "state_in": self._actor.history.memory_of(carried["state"]).recurrent,
            "t": carried["t"],
            "eps_id": carried["eps_id"],
        }
        self._move_on(carried, list(decided["state"]), outcome)
        return Step(step, outcome.live), outcome.stop

    def _move_on(self, carried: dict[str, Any], state: list[Any], outcome: Outcome) -> None:
        ended = outcome.columns["terminateds"] | outcome.columns["truncateds"]
        self._assign(self._following(carried, state, outcome.columns, ended | ~outcome.live))

    def _following(
        self, carried: dict[str, Any], state: list[Any], returned: dict[str, Any], starts: tf.Tensor
    ) -> dict[str, Any]:
        """What each lane carries after a transition, or at an episode's start."""
        ended = returned["terminateds"] | returned["truncateds"]
        inputs = {
            name: where_rows(starts, returned[name], returned[NEXT + name])
            for name in self._schema.inputs
        }
        return {
            "inputs": {**inputs, "prev_rewards": tf.where(starts, 0.0, returned["rewards"])},
            "state": where_rows(starts, self._fresh_state, state),
            "t": tf.where(starts, 0, carried["t"] + 1),
            "eps_id": carried["eps_id"] + tf.where(ended, self.lanes.count, 0),
        }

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
