"""A collector for agents, which may wait for their turn, join late and leave early."""

from collections.abc import Collection
from typing import Any

import tensorflow as tf
import tree

from hookrl.core.agent.actor import Actor
from hookrl.core.agent.counters import Counters
from hookrl.core.batch.schema import CLOCK, INT
from hookrl.core.envs.host_lanes import IS_RECAST, HostLanes
from hookrl.core.envs.lanes import Outcome
from hookrl.core.loop.clock import Clock
from hookrl.core.loop.feeds.collector import Collector
from hookrl.core.loop.schedule import Step
from hookrl.core.ops.nests import by_path, where_rows, zeros
from hookrl.core.ops.state_variables import state_variable, zero_variable
from hookrl.core.replay.alignment import marked_clock
from hookrl.core.xla.control_flow import when
from hookrl.core.xla.faults import Faults


class AgentCollector(Collector):
    """Keeps each lane's decision until its transition is complete, which may be steps later."""

    lanes: HostLanes

    def __init__(
        self,
        actor: Actor,
        lanes: HostLanes,
        counters: Counters,
        faults: Faults,
        stored: Collection[str],
        stream: str,
        clock: Clock,
    ) -> None:
        super().__init__(actor, lanes, counters, faults, stored, stream)
        self._clock = clock
        specs = super().decision_specs()["columns"]
        columns = zeros({**specs, "num_grad_updates": INT, CLOCK: INT}, lanes.count)
        pending = {"columns": columns, "state": self._read()["state"]}
        env_actions = zeros(lanes.spec.codecs.actions.reader.specs, lanes.count)
        self._pending, self._env_actions = tree.map_structure(
            state_variable, (pending, env_actions)
        )
        self._acts = zero_variable([lanes.count], tf.bool)
        self.variables |= {**by_path("pending", self._pending), "acts": self._acts}

    def decision_specs(self) -> dict[str, Any]:
        """Nothing, as it keeps its decisions itself."""
        return {}

    def start(self, seeds: list[int]) -> None:
        super().start(seeds)
        self._acts.assign(self.lanes.arrays.acting())

    def sees_what_was_replayed(self) -> bool:
        """Whether the same lanes are to act as before a checkpoint, on the same observations."""
        arrays, acts = self.lanes.arrays, self._acts.numpy()
        leaves = zip(arrays.views["obs"], arrays.views["new_obs"], self.observations(), strict=True)
        starts = arrays.starting()
        return bool((arrays.acting() == acts).all()) and all(
            (first[acts & starts] == kept[acts & starts]).all()
            and (later[acts & ~starts] == kept[acts & ~starts]).all()
            for first, later, kept in leaves
        )

    def act(self) -> tuple[dict[str, Any], Any]:
        when(tf.reduce_any(self._acts), self._decide_where_due)
        return {}, self.lanes.send(tree.map_structure(tf.convert_to_tensor, self._env_actions))

    def _decide_where_due(self) -> None:
        acts, count = self._acts.read_value(), self.lanes.count
        # Hooks see only real observations: a lane that sits out copies one that acts.
        any_acting = tf.argmax(tf.cast(acts, tf.int32), output_type=tf.int32)
        rows = tf.where(acts, tf.range(count), any_acting)
        carried = tree.map_structure(lambda x: tf.gather(x, rows), self._read())
        decided, env_actions = self._decide(carried)
        decided["state"] = list(decided["state"])
        decided["columns"]["num_grad_updates"] = self._version()
        decided["columns"][CLOCK] = tf.fill([count], self._clock.ticks())

        def keep(variable: tf.Variable, value: tf.Tensor) -> None:
            variable.assign(where_rows(acts, value, variable.read_value()))

        kept, new = (self._pending, self._env_actions), (decided, env_actions)
        tree.map_structure(keep, kept, new, check_types=False)

    def observe(self, decided: dict[str, Any], answer: Any) -> tuple[Step, tf.Tensor]:
        step, stop = super().observe(
            tree.map_structure(tf.convert_to_tensor, self._pending), answer
        )
        columns = dict(step.columns)
        columns[CLOCK] = marked_clock(columns[CLOCK], columns.pop(IS_RECAST))
        return Step(columns, step.live), stop

    def _move_on(self, carried: dict[str, Any], state: list[Any], outcome: Outcome) -> None:
        following = self._following(carried, state, outcome.columns, outcome.starts)
        self._assign(where_rows(outcome.live | outcome.starts, following, carried))
        self._acts.assign(outcome.acts)
