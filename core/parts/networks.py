"""A policy's models, and the passes through them that its hooks share."""

import functools
from collections.abc import Callable, Collection, Mapping, MutableSet, Sequence
from typing import Any

import keras
import tensorflow as tf
import tree
from gymnasium import spaces

from hookrl.core.base.errors import ConfigError, HookError, did_you_mean
from hookrl.core.batch.sample_batch import SampleBatch, contents_of
from hookrl.core.batch.schema import FLOAT, Schema
from hookrl.core.config import limits
from hookrl.core.config.engine_keys import AlgorithmConfig, with_model
from hookrl.core.config.key_reads import KeyReads
from hookrl.core.hooks.manager import HookManager
from hookrl.core.hooks.plugins import Algorithm
from hookrl.core.models import memory
from hookrl.core.models.catalog import (
    DIST_INPUTS,
    CatalogModel,
    Recipe,
    Role,
    column_specs,
    mask_at,
)
from hookrl.core.models.distributions import Distribution, distribution_for
from hookrl.core.models.elements import for_each_action
from hookrl.core.models.encoder import LeafEncoder
from hookrl.core.models.forward import (
    first_pass,
    initial_state,
    model_inputs,
    run_encoder,
    run_model,
    run_together,
)
from hookrl.core.models.own_models import IsValue, serve
from hookrl.core.models.units import ColumnStatistics, Standardizer, Units, scales_in
from hookrl.core.ops.nests import row_specs, zeros
from hookrl.core.parts.scopes import Scopes
from hookrl.core.parts.targets import Targets
from hookrl.core.spaces.codecs import Codecs
from hookrl.core.spaces.padding import is_varying, pointed_part
from hookrl.core.xla.variables import variables_of

ENCODER_KEYS = ("model.conv_filters", "model.conv_padding")
_MEMORY_KEYS = {
    "framestack",
    "use_lstm",
    "lstm_cell_size",
    "lstm_use_prev_action",
    "lstm_use_prev_reward",
}


class Networks:
    """Runs models on batches, and asks the hooks for action distributions.

    Attributes:
        dist_class: the distribution of the action space, which takes `num_outputs` inputs.
        shared_encoder: with `model.share_encoder`, the encoder that critics have taken on.
        output_names: the names of the outputs of `model`.
        sequence_length: the steps in a training sequence, or in a sub-sequence; else 1.
        asks_for_other_models: whether a hook has wanted the distribution of another than `model`.
        actors: `model`, and those that are made as it is.
        unprepared: tracked models, of which only a pass can show that they take observations.
        key_reads: the config keys that have had an effect while the policy was built.
        pointed: the place and the path in `obs` of the part whose elements the actions choose.
    """

    def __init__(
        self,
        hooks: HookManager,
        scopes: Scopes,
        schema: Schema,
        codecs: Codecs,
        units: Units,
        algorithm: Algorithm,
        actors: MutableSet[Any],
        seed_for: Callable[[str], tf.Tensor],
        points_at: str | None = None,
    ) -> None:
        self._hooks, self._scopes, self.schema, self._codecs = hooks, scopes, schema, codecs
        self.units, self._learns_q_values = units, algorithm.acts_on_q_values
        self.dist_class, self.num_outputs = distribution_for(codecs.actions.policy_space, algorithm)
        self._memory_seed = lambda: seed_for("make_memory")
        self.pointed = None if points_at is None else _pointed_at(codecs, points_at)
        self.actors, self.unprepared = actors, set[Any]()
        self.model: Any = None
        self.target_model: Any = None
        self.shared_encoder: Any = None
        self.targets = Targets()
        self.output_names: tuple[str, ...] = ()
        self.sequence_length = 1
        self.asks_for_other_models = False
        self.key_reads = KeyReads()

    def initial_state(self) -> list[tf.Tensor]:
        """The recurrent state of `model` at an episode's start; empty if it has none."""
        return initial_state(self.model)

    def prepare(self, model: Any) -> tuple[str, ...]:
        """Take on a model's views, and call it so that it is built. Returns its outputs' names."""
        for name, view in getattr(model, "view_requirements", {}).items():
            self.schema.add_view(name, view)
        outputs = first_pass(model, lambda: self.zero_batch(model, rows=1))
        self._serve(model)
        return tuple(name for name in outputs if name != "state_out")

    def _serve(self, model: Any) -> None:
        """Do for a user's own model or encoders what the catalog's do, if the config says so."""
        if isinstance(model, CatalogModel):
            for tower in model.towers:
                if not isinstance(tower.encoder, LeafEncoder):
                    serve(tower.encoder, self.units)
            return
        rule = self._value_rule(getattr(model, "starts_afresh", False), model in self.actors)
        serve(model, self.units, None if scales_in(model) else rule)

    def _value_rule(self, is_critic: bool, is_actor: bool) -> IsValue:
        """Tells a value by its name and its width, as a wider output may be logits."""
        is_discrete = isinstance(self._codecs.action_space, spaces.Discrete)
        of_critics = (self.num_outputs if is_discrete else 1) if is_critic else None
        of_actor = self.num_outputs if is_actor and self._learns_q_values else None
        known = {("values", 1), (DIST_INPUTS, of_actor)}
        return lambda name, width: width == of_critics or (name, width) in known

    def standardizer(self, column: str) -> Standardizer:
        if column == "obs":
            return Standardizer(self.units.observations())
        specs = self.schema.acting_specs().items()
        floats = {n: x for n, x in specs if getattr(x, "dtype", None) == tf.float32}
        if column not in floats:
            raise HookError(
                f"policy.standardizer takes obs, or a view or an info column of floats that has "
                f"been added, and not {column!r}.{did_you_mean(column, floats)}"
            )
        return Standardizer(self.units.column(column, floats[column]))

    def zero_batch(self, model: Any, rows: int) -> SampleBatch:
        """Zeros for all that a model may read."""
        specs = {**self.schema.acting_specs(), "actions": self._codecs.actions.specs}
        specs |= column_specs(model)
        state = zeros(row_specs(initial_state(model), 0), rows)
        return SampleBatch(zeros(specs, rows), state_in=state)

    def model_config(
        self, config: AlgorithmConfig, changes: Mapping[str, Any] | None, recurrent: bool
    ) -> AlgorithmConfig:
        """The config of one model from the catalog. The keys that it keeps count as read."""
        changes = dict(changes or {})
        with self.key_reads.paused():
            model = config.model.replace(changes)
            limits.check_config({"model": model})
            kept = {key: value for key, value in model.items() if recurrent or "lstm" not in key}
            config = with_model(config, type(model)(kept))
        unread = set(changes)
        # Whoever asks for memory means that of the policy, and not only of a critic.
        has_memory = self.initial_state() or getattr(self.model, "view_requirements", None)
        if self.model is not None and not has_memory:
            unread |= _MEMORY_KEYS
        self.key_reads.keys |= {f"model.{key}" for key in kept.keys() - unread} - {*ENCODER_KEYS}
        return config

    def from_catalog(
        self,
        heads: Any,
        config: AlgorithmConfig,
        shared: bool,
        with_actions: bool,
        role: Role | None,
        values: Collection[str] | None,
        recurrent: bool,
    ) -> Any:
        """A new, built model, as the `model` keys of that config say."""
        if not isinstance(heads, Mapping):
            heads = {DIST_INPUTS: self.num_outputs if heads is None else heads}
        roles = [role or _usual_role(name, with_actions) for name in heads]
        actions = tree.flatten(self._codecs.actions.policy_space)
        if values is None:
            is_value = self._value_rule(role == "critic", "make_model" in self._hooks.running)
            values = [name for name, x in heads.items() if isinstance(x, int) and is_value(name, x)]
        units, rewards = self.units, ColumnStatistics("prev_rewards")
        if config.model.lstm_use_prev_reward:
            rewards = units.column("prev_rewards", FLOAT)
        pointing, pointed_path = self._pointing(heads, role == "critic" and not with_actions)
        recipe = Recipe(
            actions=actions,
            config=config.model,
            shared=shared,
            with_actions=with_actions,
            edition=units.edition.number,
            is_critic=role == "critic",
            values=frozenset(values),
            return_scale=units.lend_scale() if values else None,
            prev_rewards=rewards,
            pointing=pointing,
            pointed_path=pointed_path,
            bypass_memory=self._bypass_memory(config.model.bypass_memory),
            observations=units.observations,
        )
        roles = roles[:1] if shared else roles
        encoders = [functools.partial(self._encoder, each, config) for each in roles]
        memories = [functools.partial(self._memory, each, config) for each in roles if recurrent]
        model = CatalogModel(recipe, heads, encoders, memories)
        model.check_size(self.num_outputs)
        self.prepare(model)
        return model

    def _pointing(self, heads: Any, values_actions: bool) -> tuple[frozenset[str], tuple[Any, ...]]:
        """The heads that have an output for each action, and the path of what those choose from."""
        if self.pointed is None:
            return frozenset(), ()
        wide = {
            name for name, x in heads.items() if not isinstance(x, int) or x == self.num_outputs
        }
        return frozenset(wide if values_actions else wide & {DIST_INPUTS}), self.pointed[1]

    def _bypass_memory(self, keys: Sequence[str]) -> dict[str, Any]:
        space = self._codecs.observation_space
        parts = space.spaces if isinstance(space, spaces.Dict) else {}
        for key in keys:
            if key not in parts or is_varying(parts[key]):
                raise ConfigError(
                    f"model.bypass_memory has {key!r}, which is no part of fixed size in a Dict "
                    f"observation: {space}.",
                    "model.bypass_memory",
                )
        return {key: parts[key] for key in keys}

    def _memory(self, role: Role, config: AlgorithmConfig) -> Any:
        layer = self._hooks.call("make_memory", role=role, config=config)
        if not (layer is None or (isinstance(layer, keras.Layer) and hasattr(layer, "state_size"))):
            raise HookError(
                f"{self._hooks.blame('make_memory')} must return a Keras layer with a state_size, "
                f"such as keras.layers.GRUCell(64), not {layer!r}."
            )
        return layer

    def _encoder(self, role: Role, config: AlgorithmConfig) -> Any:
        if role == "critic" and config.model.share_encoder:
            return self._share_encoder()
        given = {"role": role, "observation_space": self._codecs.observation_space}
        reads = KeyReads()
        with reads.watching(config):
            encoder = self._hooks.call("make_encoder", config=config, **given)
        self.key_reads.keys |= reads.keys & {*ENCODER_KEYS}
        if not isinstance(encoder, keras.Layer):
            who = self._hooks.blame("make_encoder")
            raise HookError(f"{who} must return a Keras layer, not {encoder!r}.")
        return encoder

    def _share_encoder(self) -> Any:
        """The encoder of `model`, which from now on only the critics train."""
        if not isinstance(self.model, CatalogModel):
            raise ConfigError(
                "model.share_encoder needs a built-in model. Give your own layers in a "
                "make_encoder hook, in place of make_model.",
                "model.share_encoder",
            )
        self.model.towers[0].trains_encoder = False
        self.shared_encoder = self.model.towers[0].encoder
        return self.shared_encoder

    def trainable_part(self, thing: Any) -> list[Any]:
        """The variables of something, less the shared encoder's if it is `model`."""
        left_out = set(map(id, variables_of(self.shared_encoder))) if thing is self.model else set()
        return [each for each in variables_of(thing) if id(each) not in left_out]

    def features(self, batch: SampleBatch, model: Any) -> Any:
        contents_of(batch).refuse_fragment("policy.features")
        training = self._is_training(batch, model)
        gather = self._loss_gatherer(training)
        with self.units.running():
            features = run_encoder(model, batch, training)
        gather()
        return features

    def _loss_gatherer(self, training: bool) -> Callable[[], None]:
        """Call it before a pass, and its result after each part, to get the `add_loss` terms."""
        losses = self._scopes.current.model_losses
        if losses is None:
            return lambda: None
        losses.after_pass(training=True)  # Of a hook's own call before this.
        return lambda: losses.after_pass(training)

    def forward(self, batch: SampleBatch, model: Any, training: bool | None) -> dict[str, Any]:
        """`run_model`. Hooks share a pass, unless they ask for one in training mode by name."""
        contents = contents_of(batch)
        self._ready(model, batch)
        scope = self._scopes.current
        in_training = self._is_training(batch, model) if training is None else training
        in_order = scope.name == "postprocess" and not scope.passes.under_another_tape()

        def run() -> dict[str, Any]:
            gather = self._loss_gatherer(in_training)
            with self.units.running(), memory.drawing_from(self._memory_seed):
                outputs = run_model(
                    model, batch, in_training, gather, scope.passes if in_order else None
                )
            gather()
            return outputs

        if training:
            return run()
        inputs = [model_inputs(model, contents.read), contents.columns.get("state_in")]
        return dict(scope.passes.get(model, tree.flatten(inputs), in_training, run))

    def forward_together(
        self, batches: Sequence[SampleBatch], model: Any, training: bool | None
    ) -> dict[str, Any]:
        for batch in batches:
            self._ready(model, batch)
        training = self._is_training(batches[0], model) if training is None else training
        gather = self._loss_gatherer(training)
        with self.units.running(), memory.drawing_from(self._memory_seed):
            outputs = run_together(model, batches, training, gather)
        gather()
        return outputs

    def _ready(self, model: Any, batch: SampleBatch) -> None:
        contents_of(batch).refuse_fragment("A model")
        if model in self.unprepared:
            self.unprepared.remove(model)
            self._serve(model)

    def _is_training(self, batch: SampleBatch, model: Any) -> bool:
        is_next = contents_of(batch).previous is not None
        return self._scopes.current.is_training and not is_next and not self.targets.has(model)

    def acting_arguments(self, batch: SampleBatch, model: Any, outputs: Any) -> dict[str, Any]:
        """What `action_distribution_fn` and `action_sampler_fn` are called with."""
        contents_of(batch).refuse_fragment("policy.distribution")
        scope = self._scopes.current
        return {
            "model": model,
            "obs_batch": batch["obs"],
            "state_batches": batch.get("state_in", []),
            "input_dict": batch,
            "explore": scope.explore,
            "timestep": scope.timestep,
            "is_training": self._is_training(batch, model),
            "outputs": outputs,
        }

    def ask_distribution(self, batch: SampleBatch, model: Any, outputs: Any) -> Sequence[Any]:
        self.asks_for_other_models |= model is not self.model
        arguments = self.acting_arguments(batch, model, outputs)
        answer = self._hooks.call("action_distribution_fn", **arguments)
        if not (isinstance(answer, tuple | list) and len(answer) == 3 and callable(answer[1])):
            raise HookError(
                f"{self._hooks.blame('action_distribution_fn')} must return "
                "(dist_inputs, dist_class, state_out)."
            )
        if self.pointed is None:
            return answer
        present = for_each_action(mask_at(batch["obs"], self.pointed[1]), self.num_outputs) > 0
        return answer[0], functools.partial(_among, answer[1], present), answer[2]

    def dist_class_for(self, batch: SampleBatch) -> Any:
        """What a loss gets as `dist_class`. The hooks are asked, as it may hold the rows' mask."""
        return lambda inputs: self.ask_distribution(batch, self.model, {})[1](inputs)

    def distribution(
        self, batch: SampleBatch, model: Any, outputs: Any
    ) -> tuple[Distribution, Any, Any]:
        """The distribution at each row, its class, and the recurrent state after it."""
        inputs, dist_class, state_out = self.ask_distribution(batch, model, outputs)
        if dist_class is self.dist_class and inputs.shape[1:] != [self.num_outputs]:
            raise HookError(
                f"The distribution of {self._codecs.action_space} needs inputs of shape "
                f"(batch, {self.num_outputs}), and got {inputs.shape}. Check the model's output."
            )
        return dist_class(inputs), dist_class, state_out


def _usual_role(head: str, with_actions: bool) -> Role:
    if with_actions:
        return "critic"
    return "value" if head == "values" else "policy"


def _pointed_at(codecs: Codecs, key: str) -> tuple[int, tuple[Any, ...]]:
    if not isinstance(codecs.action_space, spaces.Discrete):
        raise ConfigError(
            f"model.points_at needs Discrete actions, and these are {codecs.action_space}.",
            "model.points_at",
        )
    return pointed_part(codecs.observation_space, key)


def _among(dist_class: Any, present: tf.Tensor, inputs: Any) -> Distribution:
    """Over the elements that are there, and that any mask of the hooks allows."""
    own = dist_class(inputs).mask
    dist: Distribution = dist_class(inputs, mask=present if own is None else present & own)
    return dist
