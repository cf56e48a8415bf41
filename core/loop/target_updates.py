"""When target networks move."""

from typing import Any

import tensorflow as tf

from hookrl.core.agent.counters import Counters
from hookrl.core.agent.networks import Targets
from hookrl.core.ops.run_time import run_time_number
from hookrl.core.ops.state_variables import zero_variable
from hookrl.core.xla.control_flow import when


class TargetUpdates:
    """Moves them after each update, or after iterations, as `target_network_update_freq` says.

    They wait for the algorithm's slowest objective, which steps once in `every` updates, as TD3's
    targets wait for its actor.
    """

    def __init__(self, targets: Targets, counters: Counters, config: Any, every: int = 1) -> None:
        self._targets, self._counters, self._config, self._every = targets, counters, config, every
        self.last_iteration = zero_variable([], tf.int64)
        self.last_iteration.assign(counters.timestep)

    def _move(self) -> None:
        self._targets.update(self._config.tau)

    def after_update(self) -> None:
        if not self._targets.pairs or self._config.target_network_update_freq:
            return
        if self._every == 1:
            self._move()
        else:
            when(self._counters.num_grad_updates % self._every == 0, self._move)

    def after_iteration(self) -> None:
        timestep = self._counters.timestep
        if self._targets.pairs and (period := self._config.target_network_update_freq):
            period = run_time_number(period, tf.int64)
            when(timestep // period > self.last_iteration // period, self._move)
        self.last_iteration.assign(timestep)
