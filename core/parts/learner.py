"""From a batch to an update, as a function of tensors."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from hookrl.core.base.errors import DataError, HookError
from hookrl.core.batch.derived import shaped_as_given, snapshot, transform_observations
from hookrl.core.batch.sample_batch import SampleBatch, contents_of
from hookrl.core.hooks.manager import HookManager
from hookrl.core.ops.weights import global_norm
from hookrl.core.parts.audit.ledger import Ledger
from hookrl.core.parts.networks import Networks
from hookrl.core.parts.objectives import Gradients, Objective, Objectives, ScalingTape, unscaled
from hookrl.core.parts.scopes import Scope, Scopes
from hookrl.core.parts.shards import ShardedBatch, Shards
from hookrl.core.parts.state import Counters
from hookrl.core.replay.timeline import Timeline
from hookrl.core.xla.compiling import is_tracing_for_xla
from hookrl.core.xla.control_flow import results_when
from hookrl.core.xla.faults import Faults
from hookrl.core.xla.passes import writes_so_far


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
    # The `td_error` of each objective with a source of its own, under that key, if it set one.
    own_errors: Mapping[str, dict[str, Any]] = {}
    # For the stats of an objective that does not step in every update, whether it sat this one out.
    missing: Mapping[str, tf.Tensor] = {}


class _EarlierOutputs(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise HookError(
            f"There is no outputs[{name!r}] in apply_gradients, as these gradients were computed "
            f"elsewhere. Look with `if {name!r} in outputs` first."
        )


class Learner:
    """Runs the data and learning hooks on batches whose rewards are clipped already.

    Attributes:
        divisibility: what the hooks need a batch's size to be a multiple of.
        adds_model_losses: false once a hook is found to add `model.losses` itself.
        checks_order: whether the sampled rows must still come first after `prepare_batch`.
        ledger: during the dummy pass, where to note what each loss reaches.
    """

    def __init__(
        self,
        hooks: HookManager,
        scopes: Scopes,
        counters: Counters,
        networks: Networks,
        objectives: Objectives,
        shards: Shards,
        faults: Faults,
    ) -> None:
        self._faults = faults
        self._hooks, self._scopes, self._counters = hooks, scopes, counters
        self._networks, self.objectives, self.shards = networks, objectives, shards
        self.units = networks.units
        self.divisibility = 1
        self.adds_model_losses = True
        self.checks_order = False
        self.ledger: Ledger | None = None

    def check_divides(self, rows: int, sequence_length: int, what: str) -> None:
        """Refuse a batch size that a hook has ruled out, or that the devices cannot share."""
        unit = math.lcm(self.divisibility, sequence_length) * self.shards.count
        if rows % unit == 0:
            return
        factors = {
            "get_batch_divisibility_req": self.divisibility,
            "num_devices": self.shards.count,
            "model.max_seq_len": sequence_length,
        }
        who = " with ".join(name for name, factor in factors.items() if factor > 1)
        below = rows // unit * unit
        sizes = f"{below} or {below + unit}" if below else unit
        raise DataError(
            f"{what} has {rows} steps, which is no multiple of {unit}, as {who} needs. Use {sizes}."
        )

    def _scope(self, name: str, is_training: bool = False) -> Scope:
        counter = self._counters.num_grad_updates.read_value()
        return Scope(name, counter, self._counters.timestep.read_value(), is_training=is_training)

    @property
    def postprocesses(self) -> bool:
        return bool(self._hooks.implementations("postprocess_trajectory"))

    def postprocess(self, fragment: SampleBatch) -> SampleBatch:
        """Let the hooks change a `[time, env]` fragment in place, and return it."""
        timestep = self._counters.timestep.read_value()
        with self._scopes.entered(Scope("postprocess", timestep, timestep)):
            others: Mapping[Any, Any] = contents_of(fragment).others or {}
            self._hooks.call(
                "postprocess_trajectory", sample_batch=fragment, other_agent_batches=others
            )
        return fragment

    def relabel(self, steps: SampleBatch, timeline: Timeline) -> None:
        """Let the hooks change raw steps in place. All calls of one update get the same seeds."""
        with self._scopes.entered(self._scope("relabel")):
            self._hooks.call("relabel", train_batch=steps, timeline=timeline)

    @property
    def relabels(self) -> bool:
        return self._hooks.is_used("relabel")

    def observe(self, batch: SampleBatch) -> None:
        """Show the statistics the inputs of the next update."""
        updates = self._counters.num_grad_updates.read_value()
        self.units.observe_inputs(contents_of(batch).columns, updates)

    def move_statistics(self, left: tf.Tensor | None = None) -> None:
        """After an update, by as much as its learning rate allows."""
        rate = self.objectives.learning_rate(self.objectives.primary, left)
        rate *= tf.cast(self._faults.are_none(), rate.dtype)
        self.units.follow(self._counters.num_grad_updates - 1, rate)

    def _transformed(self, batch: SampleBatch, name: str) -> SampleBatch:
        def transform(obs: Any, stream: str) -> Any:
            with self._scopes.entered(self._scope(f"{name}/{stream}")):
                changed = self._hooks.call("transform_observation", obs=obs)
            return shaped_as_given(changed, obs, self._hooks.blame("transform_observation"))

        if not self._hooks.is_used("transform_observation"):
            return batch
        return transform_observations(self._networks.schema, batch, transform)

    def update(
        self,
        batch: SampleBatch,
        apply: bool = True,
        spread: bool = True,
        own_batches: Mapping[str, SampleBatch] | None = None,
        left: tf.Tensor | None = None,
        needs_stats: tf.Tensor | None = None,
    ) -> Update:
        """Each objective's gradients; with `apply`, each steps in turn.

        With `spread`, the rows are shared among the devices. An objective with a source of its own
        learns from its entry in `own_batches`, or else from `batch` before `prepare_batch`. `left`
        is for `lr_decay`. Where `needs_stats` is false, an objective that doesn't step has none.
        """
        outputs: dict[str, Any] = {}
        grads: dict[str, Gradients] = {}
        own_errors: dict[str, dict[str, Any]] = {}
        missing: dict[str, tf.Tensor] = {}
        skipped, primary = tf.constant(0.0), self.objectives.primary
        with self._scopes.entered(self._scope("update")):
            stats = self._lag(batch)
            unprepared, batch = batch, batch.replace()
            if any(objective.make_source for objective in self.objectives):
                unprepared = snapshot(batch)
            self._hooks.call("prepare_batch", train_batch=batch)
            if self.checks_order:
                self._check_order(unprepared, batch)
            batch = self._transformed(batch, "transform")
            sharded = ShardedBatch(self.shards, batch) if spread and self.shards.count > 1 else None
            for objective in self.objectives:
                own, errors = batch, None
                if objective.make_source:
                    own = (own_batches or {}).get(objective.name, unprepared)
                    own = self._transformed(own, f"transform/{objective.name}")
                    errors = own_errors[objective.name] = {}
                wanted = None
                if needs_stats is not None and objective.every > 1:
                    wanted = needs_stats | self.objectives.is_due(objective)
                may_skip = wanted is not None and is_tracing_for_xla()
                at_first = (own.replace(), dict(outputs), writes_so_far()) if may_skip else None
                if errors is not None:
                    loss, *raw = self._on_own_batch(objective, own, outputs, errors)
                elif sharded is None:
                    loss, *raw = self._gradients(objective, batch, outputs)
                else:
                    loss, *raw = sharded.mean(functools.partial(self._on_shard, objective, sharded))
                norm = global_norm(raw)
                grads[objective.name] = self.objectives.clip(objective, raw, norm)
                if at_first and at_first[2] == writes_so_far():
                    loss, norm = self._step_if(wanted, objective, *at_first[:2], left)
                elif apply:
                    self.objectives.step(objective, raw, norm, clips=True, left=left)
                prefix = "" if objective is primary else f"{objective.name}_"
                own_stats = {f"{prefix}loss": loss, f"{prefix}grad_gnorm": norm}
                stats |= own_stats
                if wanted is not None:
                    missing |= dict.fromkeys(own_stats, ~wanted)
                    norm = tf.where(self.objectives.is_due(objective), norm, 0.0)
                skipped += tf.cast(~tf.math.is_finite(norm), tf.float32)
            if sharded is not None:
                outputs |= sharded.merged_outputs()
            stats["cur_lr"] = self.objectives.learning_rate(primary, left)
            shown = grads if len(grads) > 1 else grads[primary.name]
            given = {"train_batch": batch, "outputs": outputs}
            stats |= self._hooks.call("stats_fn", **given)
            stats |= self._hooks.call("grad_stats_fn", grads=shown, **given)
            fetches = self._hooks.call("extra_learn_fetches_fn", **given)
            if apply:
                self._finish(outputs)
        stats = {name: _scalar(value, f"The stat {name!r}") for name, value in stats.items()}
        rows = max(contents_of(batch).known_lengths(), default=0)
        return Update(shown, stats, fetches, outputs, skipped, rows, own_errors, missing)

    def _step_if(
        self, wanted: Any, objective: Objective, batch: SampleBatch, outputs: Any, left: Any
    ) -> list[tf.Tensor]:
        """Its loss and its gradient's norm, or zeros. The loss must write to no variable.

        This traces the loss again. Of the first trace, XLA keeps only what other hooks read.
        """

        def step() -> list[tf.Tensor]:
            loss, *grads = self._gradients(objective, batch, outputs)
            norm = global_norm(grads)
            self.objectives.step(objective, grads, norm, clips=True, left=left)
            return [loss, norm]

        return results_when(wanted, step, [tf.zeros([])] * 2)

    def _check_order(self, sampled: SampleBatch, prepared: SampleBatch) -> None:
        before, after = contents_of(sampled).columns, contents_of(prepared).columns
        for name in sorted({"t", "eps_id"} & before.keys() & after.keys()):
            padded = tf.concat([tf.cast(after[name], tf.int32), -1 - before[name]], 0)
            self._faults.check(
                padded[: tf.shape(before[name])[0]] == before[name],
                "A prepare_batch hook rearranges or drops rows, and prioritised replay takes the "
                'priorities from the first rows of outputs["td_error"]. Keep the sampled steps '
                "first and in their order, or turn prioritized_replay off.",
            )

    def _lag(self, batch: SampleBatch) -> dict[str, Any]:
        """The stat of how many updates ago the batch's actions were chosen, if it says so."""
        versions = contents_of(batch).columns.get("num_grad_updates")
        if versions is None:
            return {}
        ages = tf.cast(self._counters.num_grad_updates, tf.int32) - versions
        return {"policy_lag": batch.mean(ages)}

    def apply(self, grads: dict[str, Gradients], outputs: dict[str, Any]) -> None:
        """The second half of an update, for gradients that were computed earlier or elsewhere."""
        with self._scopes.entered(self._scope("update")):
            for objective in self.objectives:
                own = grads[objective.name]
                self.objectives.step(objective, own, global_norm(own))
            self._finish(_EarlierOutputs(outputs))

    def _finish(self, outputs: dict[str, Any]) -> None:
        self._counters.num_grad_updates.assign_add(1)
        self._networks.targets.update_averages(self._counters.num_grad_updates)
        self._hooks.call("after_update", outputs=outputs)

    def _on_own_batch(
        self,
        objective: Objective,
        batch: SampleBatch,
        outputs: dict[str, Any],
        errors: dict[str, Any],
    ) -> Gradients:
        """Its `td_error` goes to `errors`, so that it doesn't replace that of the shared batch."""
        own = {name: value for name, value in outputs.items() if name != "td_error"}
        result = self._gradients(objective, batch, own)
        if "td_error" in own:
            errors["td_error"] = own.pop("td_error")
        outputs.update(own)
        return result

    def _on_shard(self, objective: Objective, sharded: ShardedBatch, index: int) -> Gradients:
        return self._gradients(objective, sharded.batches[index], sharded.outputs[index], index)

    def _gradients(
        self, objective: Objective, batch: SampleBatch, outputs: dict[str, Any], shard: int = 0
    ) -> Gradients:
        """The loss, followed by its gradients."""
        name = f"loss/{objective.name}"
        if shard:
            name += f"/shard{shard}"
        scope = self._scope(name, is_training=True)
        if self.adds_model_losses:
            scope.model_losses = self.objectives.model_losses(objective)
        scale = objective.loss_scale()
        tape = ScalingTape(None if objective.is_scaled_by_hooks else scale)
        with self._scopes.entered(scope):
            with tape:
                scope.passes.tape = tape
                loss = self._loss(objective, batch, outputs)
                if scope.model_losses:
                    loss = sum(scope.model_losses.terms(), loss)
                    if self.ledger is not None:
                        self.ledger.lost_terms += scope.model_losses.lost
                unitless = loss
                if objective.power and self.units.returns:
                    unitless = loss / self.units.returns() ** objective.power
            scope.passes.tape = scope.model_losses = None
            pairs = self._hooks.call(
                "compute_gradients_fn",
                tape=tape,
                optimizer=objective.optimizer,
                loss=unitless,
                variables=objective.variables,
                objective=objective.name,
            )
        grads = self._in_order(objective, pairs)
        if objective.is_scaled_by_hooks and scale is not None:
            grads = [unscaled(gradient, scale) for gradient in grads]
        if self.ledger is not None:
            self.ledger.loss_reads |= contents_of(batch).reads
            pairs = list(zip(grads, objective.variables, strict=True))
            self.ledger.note_objective(objective.name, tape, unitless, pairs)
        return [loss, *grads]

    def _loss(self, objective: Objective, batch: SampleBatch, outputs: dict[str, Any]) -> tf.Tensor:
        given = {
            "model": self._networks.model,
            "dist_class": self._networks.dist_class_for(batch),
            "train_batch": batch,
            "outputs": outputs,
            "objective": objective.name,
        }
        loss = self._hooks.call("loss", **given)
        if loss is None:
            raise HookError(
                f"No plugin gives a loss for the objective {objective.name!r}. Add "
                "`@hookimpl def loss(self, train_batch, outputs, objective)` that returns "
                "a scalar for it."
            )
        loss = _scalar(loss, f"The loss from {self._hooks.blame('loss')}")
        extra = self._hooks.call("extra_loss", **given)
        return loss + _scalar(extra, f"The sum of {self._hooks.blame('extra_loss')}")

    def _in_order(self, objective: Objective, pairs: Iterable[Any]) -> Gradients:
        who = self._hooks.blame("compute_gradients_fn")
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
