"""Acts in some lanes, and keeps what each open episode carries from step to step."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.batch.sample_batch import NEXT
from hookrl.core.batch.schema import CLOCK, INT
from hookrl.core.envs.games import ACTS, STARTS
from hookrl.core.envs.lanes import HostLanes, Lanes, Outcome
from hookrl.core.loop.schedule import Clock, Step
from hookrl.core.ops.nests import by_path, path_name, row_specs, where_rows, zeros
from hookrl.core.ops.variables import (
    assign_nest,
    prefixed,
    read_nest,
    state_variable,
    zero_variable,
)
from hookrl.core.parts.parts import Parts
from hookrl.core.parts.scopes import Scope
from hookrl.core.replay.alignment import marked_clock
from hookrl.core.xla.control_flow import when

# A column that is there if it is asked for: the actions as the environment got them.
ENV_ACTIONS = "step/env_actions"


class Collector:
    """One step is `act`, the link's `exchange`, and `observe`, which gives the step's columns.

    `stored` names the columns that are kept, and `scope()` seeds the actions of a step. Lanes that
    may wait hold each decision until its transition is complete. Others need no variables for that.
    """

    def __init__(
        self,
        parts: Parts,
        lanes: Lanes,
        stored: Collection[str],
        scope: Callable[[], Scope],
        clock: Clock,
    ) -> None:
        self._actor, self._counters, self._faults = parts.actor, parts.counters, parts.faults
        self.lanes, self._scope, self._clock = lanes, scope, clock
        self._schema, history, count = lanes.spec.schema, parts.actor.history, lanes.count
        self._fresh_state = [part[None] for part in history.initial_state()]
        carried = {
            "inputs": zeros({**history.input_specs(), **self._schema.inputs}, count),
            "state": [tf.repeat(part, count, 0) for part in self._fresh_state],
            "t": tf.zeros([count], tf.int32),
            "eps_id": tf.range(count) - count,
        }
        self._carried = tree.map_structure(state_variable, carried)
        self.variables = {
            **by_path("inputs", self._carried["inputs"]),
            **by_path("memory", history.memory_of(self._carried["state"])),
            "t": self._carried["t"],
            "eps_id": self._carried["eps_id"],
            **prefixed("env/", lanes.variables),
        }
        env_actions = parts.codecs.actions.reader.specs
        decided = {**self._schema.decided, ENV_ACTIONS: env_actions}.items()
        self._columns = {name: x for name, x in decided if name in stored and name != "state_in"}
        self._columns["num_grad_updates"] = INT
        # The specs of one lane's part of what `act` gives as decided.
        self.decision_specs = {"columns": self._columns, "state": row_specs(carried["state"])}
        self._held: Any = None
        if lanes.spec.may_wait:
            columns = zeros({**self._columns, CLOCK: INT}, count)
            held = {"columns": columns, "state": carried["state"]}, zeros(env_actions, count)
            self._held, self.decision_specs = tree.map_structure(state_variable, held), {}
            self._acts = zero_variable([count], tf.bool)
            self.variables |= {**by_path("pending", self._held[0]), "acts": self._acts}

    def start(self, seeds: list[int]) -> None:
        """Begin a new episode in every lane."""
        leaves = self.lanes.reset(seeds)
        values = tree.map_structure(tf.zeros_like, self._carried)
        for name, specs in self._schema.inputs.items():
            typed = zip(leaves[name], tree.flatten(specs), strict=True)
            arrays = [np.asarray(leaf, spec.dtype.as_numpy_dtype) for leaf, spec in typed]
            values["inputs"][name] = tree.unflatten_as(specs, arrays)
        values["state"] = [tf.repeat(part, self.lanes.count, 0) for part in self._fresh_state]
        values["eps_id"] = self._carried["eps_id"].read_value() + self.lanes.count
        assign_nest(self._carried, values)
        if self._held and isinstance(self.lanes, HostLanes):
            self._acts.assign(self.lanes.arrays.flags & ACTS != 0)

    def sees_what_was_replayed(self) -> bool:
        """Whether the same lanes are to act as before a checkpoint, on the same observations."""
        assert isinstance(self.lanes, HostLanes)
        flags, views = self.lanes.arrays.flags, self.lanes.arrays.views
        starts, acts = flags & STARTS != 0, flags & ACTS != 0 if self._held else flags >= 0
        kept = [leaf.numpy() for leaf in tree.flatten(self._carried["inputs"]["obs"])]
        return not (self._held and (acts != self._acts.numpy()).any()) and all(
            (own == np.where(starts, first.T, later.T).T)[acts].all()
            for first, later, own in zip(views["obs"], views["new_obs"], kept, strict=True)
        )

    def act(self) -> tuple[dict[str, Any], Any]:
        """What was decided, and what to hand to the link's `exchange`."""
        if self._held:
            when(tf.reduce_any(self._acts), self._decide_where_due)
        decided, actions = (
            ({}, read_nest(self._held[1])) if self._held else self._decide(self._carried)
        )
        return decided, self.lanes.send(actions)

    def _decide(self, carried: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        decision = self._actor.act(
            read_nest(carried["inputs"]), read_nest(carried["state"]), self._scope()
        )
        columns = {**decision.extra, "actions": decision.actions, ENV_ACTIONS: decision.env_actions}
        version = tf.cast(self._counters.num_grad_updates, tf.int32)
        columns["num_grad_updates"] = tf.fill([self.lanes.count], version)
        columns = {name: column for name, column in columns.items() if name in self._columns}
        return {"columns": columns, "state": list(decision.state)}, decision.env_actions

    def _decide_where_due(self) -> None:
        acts, count = self._acts.read_value(), self.lanes.count
        # Hooks see only real observations: a lane that sits out copies one that acts.
        any_acting = tf.argmax(tf.cast(acts, tf.int32), output_type=tf.int32)
        rows = tf.where(acts, tf.range(count), any_acting)
        new = self._decide(
            tree.map_structure(lambda x: tf.gather(x, rows), read_nest(self._carried))
        )
        new[0]["columns"][CLOCK] = tf.fill([count], self._clock.ticks())
        for variable, value in zip(tree.flatten(self._held), tree.flatten(new), strict=True):
            variable.assign(where_rows(acts, value, variable.read_value()))

    def observe(self, decided: dict[str, Any], answer: Any) -> tuple[Step, tf.Tensor]:
        """The step, and whether training is to stop."""
        carried, outcome = read_nest(self._carried), self.lanes.receive(answer)
        decided = read_nest(self._held[0]) if self._held else decided
        self._check_finite(outcome.columns)
        live = outcome.live & self._faults.are_none()
        memory = self._actor.history.memory_of(carried["state"])
        step = {
            **outcome.columns,
            **{name: carried["inputs"][name] for name in self._schema.inputs},
            **decided["columns"],
            "state_in": self._schema.stored_state(memory.recurrent),
            "t": carried["t"],
            "eps_id": carried["eps_id"],
        }
        following = self._following(carried, decided["state"], outcome)
        if self._held:
            step[CLOCK] = marked_clock(step[CLOCK], outcome.recast)
            carried["eps_id"] = following["eps_id"]  # A lost step ends an episode too.
            following = where_rows(live | outcome.starts, following, carried)
            self._acts.assign(outcome.acts)
        assign_nest(self._carried, following)
        return Step(step, live), outcome.stop

    def _following(self, carried: Any, state: list[Any], outcome: Outcome) -> dict[str, Any]:
        """What each lane carries after a transition, or at an episode's start."""
        returned, starts = outcome.columns, outcome.starts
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
