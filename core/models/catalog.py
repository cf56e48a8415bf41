"""The models that a config describes."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import keras
import tensorflow as tf
import tree
from gymnasium import spaces

from hookrl.core.base.errors import ConfigError, HookError, did_you_mean
from hookrl.core.batch.schema import ViewRequirement
from hookrl.core.config.engine_keys import ModelConfig
from hookrl.core.config.limits import WEIGHTS
from hookrl.core.models.encoder import LeafEncoder, dense_layers, initialised
from hookrl.core.models.statistics import ReturnScale
from hookrl.core.models.units import ColumnStatistics
from hookrl.core.ops.nests import reshape_head
from hookrl.core.ops.transforms import dimensions, flatten_inputs_to_1d_tensor
from hookrl.core.xla.recurrence import State, unrolled

DIST_INPUTS = "action_dist_inputs"
Role = Literal["policy", "value", "critic"]


class Tower(keras.layers.Layer):
    """An encoder of observations, and dense layers over its vector and the other inputs.

    Attributes:
        encoder: the layer from `make_encoder`.
        trains_encoder: false once critics share the encoder, as they alone then train it.
        width: how many features it gives, as far as that is known before it is built.
    """

    def __init__(self, encoder: Any, others: list[Any], config: ModelConfig, edition: int) -> None:
        """`others` has the spaces of the leaves of the other inputs."""
        super().__init__()
        self.encoder, self.trains_encoder = encoder, True
        self.others = LeafEncoder(others, 1, config, edition, ColumnStatistics(""))
        is_own = isinstance(encoder, LeafEncoder)
        has_images = self.others.has_images or not is_own or encoder.has_images
        if config.conv_filters is not None and not has_images:
            raise ConfigError(
                "model.conv_filters needs an image among the observations.", "model.conv_filters"
            )
        inputs = self.others.width + (encoder.width if is_own else 1)
        self.dense = dense_layers(inputs, config)
        self.width = config.fcnet_hiddens[-1] if config.fcnet_hiddens else inputs

    def build(self, *shapes: Any) -> None:
        """Nothing of its own: its layers are built by its first call."""

    def call(self, encoded: tf.Tensor, others: list[tf.Tensor]) -> tf.Tensor:
        """`encoded` is what `encoder` gave, which several towers may share."""
        if encoded.shape.rank != 2:
            raise HookError(
                f"The layer from make_encoder must give [rows, features], not {encoded.shape}."
            )
        features = encoded if self.trains_encoder else tf.stop_gradient(encoded)
        if others:
            features = flatten_inputs_to_1d_tensor([features, self.others(others)])
        for layer in self.dense:
            features = layer(features)
        return features


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that makes a catalog model, but for its heads and its encoders.

    Attributes:
        values: the names of the outputs that are multiplied by `return_scale`, if there is one.
        prev_rewards: the statistics of that input.
    """

    actions: list[Any]
    config: ModelConfig
    shared: bool
    with_actions: bool
    edition: int
    is_critic: bool
    values: frozenset[str]
    return_scale: ReturnScale | None
    prev_rewards: ColumnStatistics

    def views(self) -> dict[str, tuple[ViewRequirement, list[Any]]]:
        """What the model reads beside `obs`, with the spaces of the leaves of all but frames."""
        views: dict[str, tuple[ViewRequirement, list[Any]]] = {}
        if self.config.framestack > 1:
            frames = ViewRequirement("obs", f"{1 - self.config.framestack}:0")
            views["frames"] = (frames, [])
        if self.config.lstm_use_prev_action:
            views["prev_actions"] = (ViewRequirement("actions", -1), self.actions)
        if self.config.lstm_use_prev_reward:
            views["prev_rewards"] = (ViewRequirement("rewards", -1), [spaces.Box(0, 1, ())])
        if self.with_actions:
            views["actions"] = (ViewRequirement("actions"), self.actions)
        return views


def column_specs(layer: Any) -> dict[str, tf.TensorSpec]:
    """The columns that an encoder or a model reads beside observations and views."""
    return dict(getattr(layer, "column_specs", {}))


def _lstm_step(inputs: tf.Tensor, recurrent: tf.Tensor, state: State) -> State:
    """Keras's `LSTMCell`, after its two products."""
    write, keep, new, read = tf.split(inputs + recurrent, 4, 1)
    memory = tf.sigmoid(keep) * state[1] + tf.sigmoid(write) * tf.tanh(new)
    return [tf.sigmoid(read) * tf.tanh(memory), memory]


class CatalogModel(keras.Model):
    """Encoders, an optional LSTM after each, and heads. One head alone gives a plain tensor."""

    def __init__(
        self, recipe: Recipe, heads: Mapping[str, Any], encoders: Sequence[Callable[[], Any]]
    ) -> None:
        """`encoders` makes that of each tower."""
        super().__init__(autocast=False)
        self._recipe, config, views = recipe, recipe.config, recipe.views()
        self.return_scale, self.column_statistics = recipe.return_scale, recipe.prev_rewards
        self.view_requirements = {name: view for name, (view, _) in views.items()}
        self._observed = "frames" if "frames" in views else "obs"
        # No state is stored for a critic, so it reads each sequence from its initial state.
        self.starts_afresh = recipe.is_critic
        # Its memory is of what happened, so the action that it values joins only after the LSTM.
        late = ["actions"] if recipe.with_actions and recipe.is_critic and config.use_lstm else []
        self._early = tuple(name for name in views if name not in ("frames", *late))
        others = [leaf for name in self._early for leaf in views[name][1]]
        self.towers = [Tower(make(), others, config, recipe.edition) for make in encoders]
        self.column_specs = {
            name: spec for each in self.towers for name, spec in column_specs(each.encoder).items()
        }
        self.cells = [
            keras.layers.LSTMCell(config.lstm_cell_size) for _ in encoders if config.use_lstm
        ]
        self.action_towers = [
            Tower(keras.layers.Identity(), recipe.actions, config, recipe.edition)
            for _ in encoders
            if late
        ]
        self._head_names = tuple(heads)
        self._head_sizes = tuple(head if isinstance(head, int) else 0 for head in heads.values())
        plain = config
        if config.fcnet_kernel_initializer == "orthogonal":
            plain = config.replace(fcnet_kernel_initializer="glorot_uniform")
        self.heads = [
            initialised(keras.layers.Dense, plain, head) if isinstance(head, int) else head
            for head in heads.values()
        ]

    def build(self, *shapes: Any) -> None:
        """Nothing of its own: its layers are built by its first call."""

    def check_size(self, num_outputs: int) -> None:
        """Call before it is built. A layer for the distribution's inputs gives `num_outputs`."""
        features = self.cells[0].units if self.cells else self.towers[0].width
        for name, size in zip(self._head_names, self._head_sizes, strict=True):
            outputs = size or (num_outputs if name == DIST_INPUTS else 1)
            WEIGHTS.check(features * outputs, f"The output {name}, on {features:,} features,")

    def clone(self) -> "CatalogModel":
        """A model of the same shape with new weights."""

        def copy_of(layer: Any) -> Any:
            if isinstance(layer, LeafEncoder):
                return layer.clone()
            return type(layer).from_config(layer.get_config())

        named = zip(self._head_names, self._head_sizes, self.heads, strict=True)
        heads = {name: size or copy_of(layer) for name, size, layer in named}
        encoders = [functools.partial(copy_of, tower.encoder) for tower in self.towers]
        return CatalogModel(self._recipe, heads, encoders)

    def layers_by_head(self) -> dict[str, list[Any]]:
        """The layers from the inputs to each head, in order."""
        ways = {}
        for i, (name, head) in enumerate(zip(self._head_names, self.heads, strict=True)):
            place = 0 if self._recipe.shared else i
            tower = self.towers[place]
            layers = [tower.encoder, tower.others, *tower.dense, *self.cells[place : place + 1]]
            for late in self.action_towers[place : place + 1]:
                layers += [late.others, *late.dense]
            ways[name] = [*layers, head]
        return ways

    def value_heads(self) -> list[Any]:
        """The output layers that give values."""
        named = zip(self._head_names, self.heads, strict=True)
        return [head for name, head in named if name in self._recipe.values]

    def get_initial_state(self) -> list[tf.Tensor]:
        """Each LSTM's output, and its cell."""
        return [tf.zeros([size]) for cell in self.cells for size in cell.state_size]

    def features(self, inputs: Any, training: bool = False) -> tf.Tensor:
        """What the first tower's encoder gives."""
        return self._encoded(self.towers[0].encoder, self._columns(inputs), training)

    def _columns(self, inputs: Any) -> Any:
        return inputs if self.view_requirements or self.column_specs else {"obs": inputs}

    def _encoded(self, encoder: Any, columns: Any, training: bool) -> tf.Tensor:
        inputs = columns[self._observed]
        if names := column_specs(encoder):
            inputs = {"obs": inputs, **{name: columns[name] for name in names}}
        return encoder(inputs, training=training)

    def encode(self, inputs: Any, training: bool = False) -> list[Any]:
        """Each tower's features, followed by any actions that join later."""
        columns = dict(self._columns(inputs))
        if "prev_rewards" in self._early:
            columns["prev_rewards"] = self.column_statistics.standardized(columns["prev_rewards"])
        others = [leaf for name in self._early for leaf in tree.flatten(columns[name])]
        encoders = {id(tower.encoder): tower.encoder for tower in self.towers}
        encoded = {key: self._encoded(each, columns, training) for key, each in encoders.items()}
        features = [tower(encoded[id(tower.encoder)], others) for tower in self.towers]
        return features + (tree.flatten(columns["actions"]) if self.action_towers else [])

    def unroll(self, features: Any, state: State, starts: tf.Tensor) -> tuple[State, State]:
        """The states before and after each `[time, sequence]` step of what `encode` gave."""
        before, after = State(), State()
        for i, cell in enumerate(self.cells):
            rows = tf.matmul(reshape_head(features[i], 2, [-1]), cell.kernel) + cell.bias
            inputs = reshape_head(rows, 1, dimensions(starts))
            kernel = tf.convert_to_tensor(cell.recurrent_kernel)
            states = unrolled(_lstm_step, inputs, kernel, state[2 * i : 2 * i + 2], starts)
            before, after = before + states[0], after + states[1]
        return before, after

    def call(
        self, inputs: Any, state: Any = None, training: bool = False, is_encoded: bool = False
    ) -> Any:
        """Without an LSTM `inputs` is the model's input; with one it is what `encode` gave.

        Where it `is_encoded`, it is what `encode` gave, and any `state` is already that after it.
        """
        features = list(inputs) if self.cells or is_encoded else self.encode(inputs, training)
        features, actions = features[: len(self.towers)], features[len(self.towers) :]
        state_out = []
        for i, cell in enumerate(self.cells):
            own = state[2 * i : 2 * i + 2]
            features[i], own = (own[0], own) if is_encoded else cell(features[i], own)
            state_out += own
        for i, tower in enumerate(self.action_towers):
            features[i] = tower(features[i], actions)
        outputs: Any = {}
        for i, (name, head) in enumerate(zip(self._head_names, self.heads, strict=True)):
            result = head(features[0 if self._recipe.shared else i])
            outputs.update(result if isinstance(result, Mapping) else {name: result})
        for name in sorted(self._recipe.values):
            if name not in outputs:
                hint = did_you_mean(name, outputs)
                raise HookError(f"values has {name!r}, which is no output of the model.{hint}")
            if self.return_scale:
                outputs[name] = tf.cast(outputs[name], tf.float32) * self.return_scale()
        if list(outputs) == [DIST_INPUTS]:
            outputs = outputs[DIST_INPUTS]
        return (outputs, state_out) if self.cells else outputs
