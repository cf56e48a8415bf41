"""The losses of a policy, each with its variables and its optimizer."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
import tree

from hookrl.core.base.errors import HookError, did_you_mean, warn
from hookrl.core.config.engine_keys import AlgorithmConfig, Edition
from hookrl.core.config.values import Schedule, course_of
from hookrl.core.hooks.manager import HookManager
from hookrl.core.ops.run_time import run_time_number
from hookrl.core.ops.transforms import schedule_value
from hookrl.core.ops.weights import clipped
from hookrl.core.parts.state import Counters, State
from hookrl.core.xla.control_flow import when
from hookrl.core.xla.faults import Faults
from hookrl.core.xla.optimizers import name_slots
from hookrl.core.xla.passes import ModelLosses

Gradients = list[tf.Tensor | None]


@dataclasses.dataclass
class Objective:
    """A loss with its own variables and optimizer, which steps once in `every` updates.

    Attributes:
        lr: its own learning rate, if it has one; and likewise `grad_clip`.
        make_source: makes the source of its own minibatches, if it has one.
        schedule: what sets its optimizer's rate before each step, if anything does.
        power: that of the reward's unit in its loss.
        decays: whether `lr_decay` applies to it.
    """

    name: str
    variables: list[Any]
    every: int
    is_algorithms: bool
    lr: Schedule | None = None
    grad_clip: float | None = None
    make_source: Callable[..., Any] | None = None
    optimizer: Any = None
    schedule: Schedule | None = None
    power: int = 0
    decays: bool = False
    is_scaled_by_hooks: bool = False

    def loss_scale(self) -> tf.Tensor | None:
        """What its optimizer divides the gradients by, if it has a loss scale."""
        if _has_dynamic_scale(self.optimizer) or self.optimizer.loss_scale_factor is not None:
            return self.optimizer.scale_loss(tf.constant(1.0))
        return None


class ScalingTape(tf.GradientTape):
    """Gives true gradients, from a backward pass that is scaled so that half floats keep them."""

    def __init__(self, scale: tf.Tensor | None) -> None:
        super().__init__(persistent=True)
        self._scale = scale

    def gradient(
        self, target: Any, sources: Any, output_gradients: Any = None, *more: Any, **options: Any
    ) -> Any:
        scale = self._scale
        if scale is None or output_gradients is not None:
            return super().gradient(target, sources, output_gradients, *more, **options)
        scales = tree.map_structure(lambda x: tf.ones_like(x) * tf.cast(scale, x.dtype), target)
        gradients = super().gradient(target, sources, scales, *more, **options)
        return tree.map_structure(lambda gradient: unscaled(gradient, scale), gradients)


def unscaled(gradient: Any, scale: tf.Tensor) -> tf.Tensor | None:
    if gradient is None:
        return None
    return tf.convert_to_tensor(gradient) / tf.cast(scale, gradient.dtype)


class Objectives:
    """Makes each objective's optimizer, and steps it. The first objective is the primary one."""

    def __init__(
        self,
        hooks: HookManager,
        state: State,
        counters: Counters,
        faults: Faults,
        config: AlgorithmConfig,
        edition: Edition,
    ) -> None:
        self._hooks, self._state, self._counters = hooks, state, counters
        self._faults, self._config, self._edition = faults, config, edition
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

    def add(self, objective: Objective) -> None:
        if any(objective.name == other.name for other in self._all):
            raise HookError(
                f"There is already an objective {objective.name!r}. Choose another name, or add "
                "to that one with policy.extend_objective."
            )
        objective.variables = self._trainable(objective.name, objective.variables)
        self._all.append(objective)

    def extend(self, name: str, variables: list[Any]) -> None:
        by_name = {objective.name: objective for objective in self._all}
        if name not in by_name:
            raise HookError(f"There is no objective {name!r}.{did_you_mean(name, by_name)}")
        own = by_name[name].variables
        known = set(map(id, own))
        own += [each for each in self._trainable(name, variables) if id(each) not in known]

    def _trainable(self, name: str, variables: list[Any]) -> list[Any]:
        trainable = [variable for variable in variables if variable.trainable]
        if not trainable:
            raise HookError(f"The objective {name!r} is given no trainable variables.")
        known = {id(variable) for variable in self._state.variables().values()}
        if any(id(variable) not in known for variable in trainable):
            raise HookError(
                f"The objective {name!r} has variables that would not be saved. "
                "Hand them to policy.track(name, thing) first."
            )
        return trainable

    def make_optimizers(self) -> None:
        names = {id(variable): name for name, variable in self._state.variables().items()}
        for objective in self._all:
            config = self._config_of(objective)
            optimizer = self._hooks.call("optimizer", objective=objective.name, config=config)
            who = self._hooks.blame("optimizer")
            if not isinstance(optimizer, keras.Optimizer):
                raise HookError(f"{who} must return a Keras optimizer, not {optimizer!r}.")
            if any(optimizer is other.optimizer for other in self._all):
                raise HookError(f"{who} must return a new optimizer for each objective.")
            if _follows_schedule(objective, optimizer, config, who, self._edition):
                objective.schedule = config.lr_schedule
            may_decay = config.lr_decay > 0 and self._config.lr_schedule is None
            objective.decays = may_decay and _has_constant_rate(optimizer, config)
            optimizer.build(objective.variables)
            objective.optimizer = optimizer
            trained = {names[id(variable)]: variable for variable in objective.variables}
            self._state.add_others(f"optimizers/{objective.name}", name_slots(optimizer, trained))
            if all(x.startswith(tuple(f"{n}/" for n in self._state.optional)) for x in trained):
                self._state.optional.add(f"optimizers/{objective.name}")

    def _config_of(self, objective: Objective) -> AlgorithmConfig:
        """The config as the hook `optimizer` gets it: with the objective's own rate, if any."""
        if objective.lr is None:
            return self._config
        first = float(schedule_value(objective.lr, 0))
        return self._config.replace(lr=first, lr_schedule=objective.lr)

    def model_losses(self, objective: Objective) -> ModelLosses:
        """Starts to gather the terms that the objective's own models add."""
        return ModelLosses(self._state.things, objective.variables)

    def clip(self, objective: Objective, grads: Gradients, norm: tf.Tensor) -> Gradients:
        """`norm` is their global norm."""
        limit = objective.grad_clip or self._config.grad_clip
        if limit and all(each is None or each.dtype == tf.float32 for each in grads):
            limit = run_time_number(limit)
        return clipped(grads, norm, limit, self._config.grad_clip_by)

    def learning_rate(self, objective: Objective, left: tf.Tensor | None = None) -> tf.Tensor:
        """`left` is the share of a long call of `train` that is still to come."""
        rate = tf.convert_to_tensor(objective.optimizer.learning_rate)
        if objective.schedule is not None:
            rate = schedule_value(objective.schedule, self._counters.timestep)
        if left is None or not objective.decays:
            return rate
        return rate * tf.minimum(left / run_time_number(self._config.lr_decay), 1.0)

    def is_due(self, objective: Objective) -> tf.Tensor:
        """Whether it steps in the present update."""
        return (self._counters.num_grad_updates + 1) % objective.every == 0

    def step(
        self,
        objective: Objective,
        grads: Gradients,
        norm: tf.Tensor,
        clips: bool = False,
        left: tf.Tensor | None = None,
    ) -> None:
        """Change the weights, unless it is not the objective's turn or something has gone wrong.

        Clipping here, beside the optimizer, saves XLA a pass over the gradients.
        """

        def apply() -> None:
            final = self.clip(objective, grads, norm) if clips else grads
            pairs = [
                (g, v) for g, v in zip(final, objective.variables, strict=True) if g is not None
            ]
            decays = objective.decays and left is not None
            full = self.learning_rate(objective) if decays else None
            if decays or objective.schedule is not None:
                objective.optimizer.learning_rate = self.learning_rate(objective, left)
            self._hooks.call(
                "apply_gradients_fn",
                optimizer=objective.optimizer,
                # An optimizer with a loss scale divides by it.
                grads=[(objective.optimizer.scale_loss(g), v) for g, v in pairs],
                objective=objective.name,
            )
            if decays:
                objective.optimizer.learning_rate = full

        is_finite, is_turn = tf.math.is_finite(norm), self._faults.are_none()
        if objective.every > 1:
            is_turn &= self.is_due(objective)
        when(is_finite & is_turn, apply)
        if _has_dynamic_scale(objective.optimizer):
            when(~is_finite & is_turn, lambda: _lower_scale(objective.optimizer))


def _starts_at(optimizer: Any, rate: float) -> bool:
    own = optimizer.learning_rate
    return isinstance(own, keras.Variable) and math.isclose(own, rate, rel_tol=1e-6)


def _has_constant_rate(optimizer: Any, config: AlgorithmConfig) -> bool:
    """One that comes from its config, and not from an `optimizer` hook."""
    is_constant = config.lr_schedule is None or len(course_of(config.lr_schedule)[0]) == 1
    return is_constant and _starts_at(optimizer, config.lr)


def _follows_schedule(
    objective: Objective, optimizer: Any, config: Any, who: str, edition: Edition
) -> bool:
    """A schedule replaces `lr`. An extension's objective keeps any other rate."""
    if config.lr_schedule is None:
        return False
    if _starts_at(optimizer, config.lr):
        return True
    if not objective.is_algorithms and objective.lr is None and edition.number > 1:
        return False
    key = "lr_schedule" if objective.lr is None else "The objective's own lr"
    if not isinstance(optimizer.learning_rate, keras.Variable):
        raise HookError(f"{key} is set, and the optimizer from {who} has a schedule. Drop one.")
    warn(
        f"{key} replaces the learning rate of the optimizer from {who}, for the objective "
        f"{objective.name!r}. To keep that rate, set the other to None."
    )
    return True


def _has_dynamic_scale(optimizer: Any) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)


def _lower_scale(optimizer: Any) -> None:
    """The optimizer would do so after an overflow, but it is not shown such gradients."""
    optimizer.dynamic_scale.assign(tf.maximum(optimizer.dynamic_scale / 2, 1.0))
    optimizer.step_counter.assign(0)
