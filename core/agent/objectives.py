"""The losses of a policy, each with its variables and its optimizer."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from hookrl.core.agent.counters import Counters
from hookrl.core.agent.state import State
from hookrl.core.base.errors import HookError, warn
from hookrl.core.config.engine_keys import AlgorithmConfig
from hookrl.core.hooks.manager import HookManager
from hookrl.core.ops.transforms import schedule_value
from hookrl.core.ops.weights import clip_gradients
from hookrl.core.xla.control_flow import when
from hookrl.core.xla.faults import Faults
from hookrl.core.xla.model_losses import ModelLosses
from hookrl.core.xla.optimizer_slots import name_slots
from hookrl.core.xla.variables import variables_of

Gradients = list[tf.Tensor | None]


@dataclasses.dataclass
class Objective:
    """A loss with its own variables and optimizer, which steps once in `every` updates."""

    name: str
    variables: list[Any]
    every: int
    is_algorithms: bool
    optimizer: Any = None
    follows_lr_schedule: bool = False
    is_scaled_by_hooks: bool = False


class Objectives:
    """Makes each objective's optimizer, and steps it. The first objective is the primary one."""

    def __init__(
        self,
        hooks: HookManager,
        state: State,
        counters: Counters,
        faults: Faults,
        config: AlgorithmConfig,
    ) -> None:
        self._hooks, self._state, self._counters = hooks, state, counters
        self._faults, self._config = faults, config
        self._all: list[Objective] = []

    def __iter__(self) -> Iterator[Objective]:
        return iter(self._all)

    @property
    def primary(self) -> Objective:
        return self._all[0]

    def ensure_primary(self, model: Any) -> None:
        """Unless the algorithm has added objectives, it has one, for the whole model."""
        if not self._all:
            variables = list(model.trainable_variables)
            self._all.append(Objective("main", variables, every=1, is_algorithms=True))

    def add(self, name: str, variables: Any, every: int, is_algorithms: bool) -> None:
        if any(name == other.name for other in self._all):
            raise HookError(f"There is already an objective {name!r}. Choose another name.")
        trainable = [variable for variable in variables_of(variables) if variable.trainable]
        if not trainable:
            raise HookError(f"The objective {name!r} has no trainable variables.")
        known = {id(variable) for variable in self._state.variables().values()}
        if any(id(variable) not in known for variable in trainable):
            raise HookError(
                f"The objective {name!r} has variables that would not be saved. "
                "Hand them to policy.track(name, thing) first."
            )
        self._all.append(Objective(name, trainable, every, is_algorithms))

    def make_optimizers(self) -> None:
        names = {id(variable): name for name, variable in self._state.variables().items()}
        for objective in self._all:
            optimizer = self._hooks.call("optimizer", objective=objective.name, config=self._config)
            who = self._hooks.blame("optimizer")
            if not isinstance(optimizer, keras.Optimizer):
                raise HookError(f"{who} must return a Keras optimizer, not {optimizer!r}.")
            if any(optimizer is other.optimizer for other in self._all):
                raise HookError(f"{who} must return a new optimizer for each objective.")
            objective.follows_lr_schedule = self._follows_lr_schedule(objective, optimizer, who)
            optimizer.build(objective.variables)
            objective.optimizer = optimizer
            trained = {names[id(variable)]: variable for variable in objective.variables}
            self._state.add_others(f"optimizers/{objective.name}", name_slots(optimizer, trained))

    def _follows_lr_schedule(self, objective: Objective, optimizer: Any, who: str) -> bool:
        """The schedule replaces `lr`. An extension's objective keeps any other rate."""
        config = self._config
        if config.lr_schedule is None:
            return False
        has_schedule = not isinstance(optimizer.learning_rate, keras.Variable)
        if not has_schedule and math.isclose(optimizer.learning_rate, config.lr, rel_tol=1e-6):
            return True
        if not objective.is_algorithms and config.defaults_version > 1:
            return False
        if has_schedule:
            raise HookError(f"The optimizer from {who} has a schedule, so drop lr_schedule.")
        warn(
            f"lr_schedule replaces the learning rate of the optimizer from {who}, for the "
            f"objective {objective.name!r}. To keep that rate, set lr_schedule to None."
        )
        return True

    def model_losses(self, objective: Objective) -> ModelLosses:
        """Starts to gather the terms that the objective's own models add."""
        return ModelLosses(self._state.things, objective.variables)

    def clip(self, grads: Gradients) -> tuple[Gradients, tf.Tensor]:
        """The clipped gradients, and their norm before clipping."""
        return clip_gradients(grads, self._config.grad_clip, self._config.grad_clip_by)

    def learning_rate(self, objective: Objective) -> tf.Tensor:
        schedule = self._config.lr_schedule
        if schedule is not None and objective.follows_lr_schedule:
            return schedule_value(schedule, self._counters.timestep)
        return tf.convert_to_tensor(objective.optimizer.learning_rate)

    def step(self, objective: Objective, grads: Gradients, norm: tf.Tensor) -> None:
        """Change the weights, unless it is not the objective's turn or something has gone wrong."""
        pairs = [(g, v) for g, v in zip(grads, objective.variables, strict=True) if g is not None]

        def apply() -> None:
            if objective.follows_lr_schedule:
                objective.optimizer.learning_rate = self.learning_rate(objective)
            self._hooks.call(
                "apply_gradients_fn",
                optimizer=objective.optimizer,
                grads=_scaled(objective, pairs),
                objective=objective.name,
            )

        due = tf.math.is_finite(norm) & self._faults.are_none()
        if objective.every > 1:
            due &= (self._counters.num_grad_updates + 1) % objective.every == 0
        when(due, apply)


def _scaled(objective: Objective, pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """An optimizer with a loss scale divides by it. Without one, this changes nothing."""
    if objective.is_scaled_by_hooks:
        return pairs
    return [(objective.optimizer.scale_loss(gradient), variable) for gradient, variable in pairs]
