"""From a batch to an update, as a function of tensors."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import keras
import tensorflow as tf

from hookrl.core.agent.runtime import NoSuchOutputError, Scope
from hookrl.core.agent.shards import ShardedBatch
from hookrl.core.base.errors import HookError, warn
from hookrl.core.batch.sample_batch import SampleBatch
from hookrl.core.ops.transforms import schedule_value
from hookrl.core.ops.weights import clip_gradients, global_norm, update_target_network
from hookrl.core.xla.control_flow import when
from hookrl.core.xla.model_losses import ModelLosses

if TYPE_CHECKING:
    from hookrl.core.agent.engine import Engine

Gradients = list[tf.Tensor | None]


@dataclasses.dataclass
class Objective:
    """A loss with its own variables and optimizer, which steps once in `every` updates."""

    name: str
    variables: list[Any]
    every: int
    owner: object
    optimizer: Any = None
    follows_lr_schedule: bool = False
    is_scaled_by_hooks: bool = False


class Update(NamedTuple):
    """What one update gave.

    `skipped` counts the objectives whose gradient was not finite, and `rows` the rows that
    `prepare_batch` left, as far as that is known while tracing.
    """

    grads: Any
    stats: dict[str, tf.Tensor]
    fetches: dict[str, Any]
    outputs: dict[str, Any]
    skipped: tf.Tensor
    rows: int


class _EarlierOutputs(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise NoSuchOutputError(name)


class Learner:
    """Runs the data and learning hooks."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self.objectives: list[Objective] = []
        self.targets: list[tuple[Any, Any]] = []
        self.adds_model_losses = True

    def scope(self, name: str, is_training: bool = False) -> Scope:
        engine = self._engine
        counter, timestep = engine.num_grad_updates.read_value(), engine.timestep.read_value()
        return Scope(name, counter, timestep, is_training=is_training)

    def postprocess(self, fragment: SampleBatch) -> SampleBatch:
        engine = self._engine
        timestep = engine.timestep.read_value()
        fragment = engine.normalize(fragment)
        with engine.runtime.entered(Scope("postprocess", timestep, timestep)):
            engine.hooks.call("postprocess_trajectory", sample_batch=fragment)
        return fragment

    def update(self, batch: SampleBatch, apply: bool = True, spread: bool = True) -> Update:
        """Each objective's gradients on a normalised batch; with `apply`, each steps in turn."""
        engine = self._engine
        outputs: dict[str, Any] = {}
        stats: dict[str, Any] = {}
        grads: dict[str, Gradients] = {}
        skipped = tf.constant(0.0)
        with engine.runtime.entered(self.scope("update")):
            versions = batch._columns.get("num_grad_updates")
            if versions is not None:
                age = tf.cast(engine.num_grad_updates, tf.int32) - versions
                stats["policy_lag"] = batch.mean(age)
            batch = batch.replace()
            engine.hooks.call("prepare_batch", train_batch=batch)
            spread &= engine.shards.count > 1
            sharded = ShardedBatch(engine.shards, batch) if spread else None
            for objective in self.objectives:
                if sharded is None:
                    loss, *raw = self._gradients(objective, batch, outputs)
                else:
                    loss, *raw = sharded.mean(functools.partial(self._on_shard, objective, sharded))
                config = engine.config
                grads[objective.name], norm = clip_gradients(
                    raw, config.grad_clip, config.grad_clip_by
                )
                prefix = "" if objective is self.objectives[0] else f"{objective.name}_"
                stats.update({f"{prefix}loss": loss, f"{prefix}grad_gnorm": norm})
                skipped += tf.cast(~tf.math.is_finite(norm), tf.float32)
                if apply:
                    self._step(objective, grads[objective.name], norm)
            outputs = outputs if sharded is None else sharded.merged_outputs()
            stats["cur_lr"] = self._learning_rate(self.objectives[0])
            shown = grads if len(grads) > 1 else grads[self.objectives[0].name]
            given = {"train_batch": batch, "outputs": outputs}
            stats |= engine.hooks.call("stats_fn", **given)
            stats |= engine.hooks.call("grad_stats_fn", grads=shown, **given)
            fetches = engine.hooks.call("extra_learn_fetches_fn", **given)
            if apply:
                self._finish(outputs)
        stats = {name: _scalar(value, f"The stat {name!r}") for name, value in stats.items()}
        return Update(shown, stats, fetches, outputs, skipped, max(batch._lengths(), default=0))

    def apply(self, grads: dict[str, Gradients], outputs: dict[str, Any]) -> None:
        """The second half of an update, for gradients that were computed earlier or elsewhere."""
        outputs = _EarlierOutputs(outputs)
        with self._engine.runtime.entered(self.scope("update")):
            for objective in self.objectives:
                self._step(objective, grads[objective.name], global_norm(grads[objective.name]))
            self._finish(outputs)

    def _finish(self, outputs: dict[str, Any]) -> None:
        self._engine.num_grad_updates.assign_add(1)
        self._engine.hooks.call("after_update", outputs=outputs)

    def _on_shard(self, objective: Objective, sharded: ShardedBatch, index: int) -> Gradients:
        return self._gradients(objective, sharded.batches[index], sharded.outputs[index], index)

    def _gradients(
        self, objective: Objective, batch: SampleBatch, outputs: dict[str, Any], shard: int = 0
    ) -> Gradients:
        """The loss, followed by its gradients."""
        engine, name = self._engine, f"loss/{objective.name}" + f"/shard{shard}" * bool(shard)
        given = {
            "model": engine.model,
            "dist_class": engine.dist_class_for(batch),
            "train_batch": batch,
            "outputs": outputs,
            "objective": objective.name,
        }
        scope = self.scope(name, is_training=True)
        if self.adds_model_losses:
            scope.model_losses = ModelLosses(engine.state.things, objective.variables)
        with engine.runtime.entered(scope):
            with tf.GradientTape(persistent=True) as tape:
                scope.passes.tape = tape
                loss = self._loss(given)
                for term in scope.model_losses.terms() if scope.model_losses else ():
                    loss += term
            scope.passes.tape = scope.model_losses = None
            pairs = engine.hooks.call(
                "compute_gradients_fn",
                tape=tape,
                optimizer=objective.optimizer,
                loss=loss,
                variables=objective.variables,
                objective=objective.name,
            )
        grads = self._in_order(objective, pairs)
        if ledger := engine.observer.ledger:
            pairs = list(zip(grads, objective.variables, strict=True))
            ledger.note_objective(objective.name, tape, loss, pairs)
        return [loss, *grads]

    def _loss(self, given: dict[str, Any]) -> tf.Tensor:
        engine = self._engine
        loss = engine.hooks.call("loss", **given)
        if loss is None:
            raise HookError(
                f"No plugin gives a loss for the objective {given['objective']!r}. Add "
                "`@hookimpl def loss(self, train_batch, outputs, objective)` that returns "
                "a scalar for it."
            )
        loss = _scalar(loss, f"The loss from {engine.answering('loss')}")
        extra = engine.hooks.call("extra_loss", **given)
        return loss + _scalar(extra, f"The sum of {engine.answering('extra_loss')}")

    def _in_order(self, objective: Objective, pairs: Iterable[Any]) -> Gradients:
        who = self._engine.answering("compute_gradients_fn")
        places = {id(variable): i for i, variable in enumerate(objective.variables)}
        grads: Gradients = [None] * len(places)
        for pair in pairs:
            if not (isinstance(pair, tuple | list) and len(pair) == 2 and id(pair[1]) in places):
                raise HookError(
                    f"{who} must return (gradient, variable) pairs, for the variables that it is "
                    "given."
                )
            grads[places[id(pair[1])]] = None if pair[0] is None else tf.convert_to_tensor(pair[0])
        return grads

    def _learning_rate(self, objective: Objective) -> tf.Tensor:
        schedule = self._engine.config.lr_schedule
        if schedule is not None and objective.follows_lr_schedule:
            return schedule_value(schedule, self._engine.timestep)
        return tf.convert_to_tensor(objective.optimizer.learning_rate)

    def _step(self, objective: Objective, grads: Gradients, norm: tf.Tensor) -> None:
        engine = self._engine
        pairs = [(g, v) for g, v in zip(grads, objective.variables, strict=True) if g is not None]

        def apply() -> None:
            if objective.follows_lr_schedule:
                objective.optimizer.learning_rate = self._learning_rate(objective)
            engine.hooks.call(
                "apply_gradients_fn",
                optimizer=objective.optimizer,
                grads=_scaled(objective, pairs),
                objective=objective.name,
            )

        due = tf.math.is_finite(norm) & (engine.runtime.faults.code.read_value() == 0)
        if objective.every > 1:
            due &= (engine.num_grad_updates + 1) % objective.every == 0
        when(due, apply)

    def make_optimizers(self) -> None:
        engine = self._engine
        for objective in self.objectives:
            optimizer = engine.hooks.call(
                "optimizer", objective=objective.name, config=engine.config
            )
            who = engine.answering("optimizer")
            if not isinstance(optimizer, keras.Optimizer):
                raise HookError(f"{who} must return a Keras optimizer, not {optimizer!r}.")
            if any(optimizer is other.optimizer for other in self.objectives):
                raise HookError(f"{who} must return a new optimizer for each objective.")
            objective.follows_lr_schedule = self._follows_lr_schedule(objective, optimizer, who)
            optimizer.build(objective.variables)
            objective.optimizer = optimizer
            engine.state.add(f"optimizers/{objective.name}", optimizer, is_weights=False)

    def _follows_lr_schedule(self, objective: Objective, optimizer: Any, who: str) -> bool:
        """The schedule replaces `lr`. An extension's objective keeps any other rate."""
        config = self._engine.config
        if config.lr_schedule is None:
            return False
        has_schedule = not isinstance(optimizer.learning_rate, keras.Variable)
        if not has_schedule and math.isclose(optimizer.learning_rate, config.lr, rel_tol=1e-6):
            return True
        if objective.owner is not self._engine.algorithm and config.defaults_version > 1:
            return False
        if has_schedule:
            raise HookError(f"The optimizer from {who} has a schedule, so drop lr_schedule.")
        warn(
            f"lr_schedule replaces the learning rate of the optimizer from {who}, for the "
            f"objective {objective.name!r}. To keep that rate, set lr_schedule to None."
        )
        return True

    def update_targets(self, tau: float) -> None:
        for online, target in self.targets:
            update_target_network(online, target, tau)


def _scaled(objective: Objective, pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """An optimizer with a loss scale divides by it. Without one, this changes nothing."""
    if objective.is_scaled_by_hooks:
        return pairs
    return [(objective.optimizer.scale_loss(gradient), variable) for gradient, variable in pairs]


def _scalar(value: Any, what: str) -> tf.Tensor:
    try:
        tensor = tf.cast(value, tf.float32)
    except (TypeError, ValueError) as error:
        raise HookError(f"{what} must be a scalar, and is {value!r}.") from error
    if tensor.shape.rank != 0:
        raise HookError(
            f"{what} must be a scalar, and has shape {tensor.shape}. "
            "Reduce it, as with train_batch.mean(x)."
        )
    return tensor
