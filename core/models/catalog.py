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
from hookrl.core.models import memory
from hookrl.core.models.elements import Pointer
from hookrl.core.models.encoder import LeafEncoder, dense_layers, initialised
from hookrl.core.models.statistics import ReturnScale
from hookrl.core.models.units import ColumnStatistics, Standardizer
from hookrl.core.ops.transforms import flatten_inputs_to_1d_tensor
from hookrl.core.spaces.reader import leaf_spaces
from hookrl.core.xla.recurrence import State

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

    def passed_on(self, encoded: tf.Tensor) -> tf.Tensor:
        return encoded if self.trains_encoder else tf.stop_gradient(encoded)

    def call(self, encoded: tf.Tensor, others: list[tf.Tensor]) -> tf.Tensor:
        """`encoded` is what `encoder` gave, which several towers may share."""
        if encoded.shape.rank != 2:
            raise HookError(
                f"The layer from make_encoder must give [rows, features], not {encoded.shape}."
            )
        features = self.passed_on(encoded)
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
        pointing: the heads that score each element of the part of `obs` at `pointed_path`.
        bypass_memory: by key, the spaces of the parts of `obs` that no memory sees.
        observations: gives the statistics for those.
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
    pointing: frozenset[str]
    pointed_path: tuple[Any, ...]
    bypass_memory: Mapping[str, Any]
    observations: Callable[[], ColumnStatistics]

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


def mask_at(obs: Any, path: tuple[Any, ...]) -> tf.Tensor:
    return functools.reduce(lambda part, key: part[key], path, obs)["mask"]


def _standardized(leaf: Any) -> Any:
    """The space of a part of `obs` once it has been standardised."""
    return spaces.Box(-1, 1, leaf.shape) if isinstance(leaf, spaces.Box) else leaf


def _for_one_action(head: Any, actions: int) -> Any:
    """A width or a dense layer for all actions, as one for a single action."""
    if isinstance(head, int):
        return 1 if head == actions else head
    if type(head) is keras.layers.Dense and head.units == actions:
        return keras.layers.Dense.from_config({**head.get_config(), "units": 1})
    return head


class CatalogModel(keras.Model):
    """Encoders, any memory after each, and heads. One head alone gives a plain tensor."""

    def __init__(
        self,
        recipe: Recipe,
        heads: Mapping[str, Any],
        encoders: Sequence[Callable[[], Any]],
        memories: Sequence[Callable[[], Any]],
    ) -> None:
        """`encoders` and `memories` make those of each tower. A memory may be `None`."""
        super().__init__(autocast=False)
        self._recipe, config, views = recipe, recipe.config, recipe.views()
        self.return_scale, self.column_statistics = recipe.return_scale, recipe.prev_rewards
        self.view_requirements = {name: view for name, (view, _) in views.items()}
        self._observed = "frames" if "frames" in views else "obs"
        # No state is stored for a critic, so it reads each sequence from its initial state.
        self.starts_afresh = recipe.is_critic
        cells = [make() for make in memories]
        if len({cell is None for cell in cells}) > 1:
            raise HookError("make_memory must give a layer for all roles of a model, or for none.")
        cells = [cell for cell in cells if cell is not None]
        # Its memory is of what happened, so the action that it values joins only afterwards.
        self._late = ("actions",) if recipe.with_actions and recipe.is_critic and cells else ()
        self._late_keys = tuple(recipe.bypass_memory) if cells else ()
        self.standardizer = Standardizer(recipe.observations()) if self._late_keys else None
        self._early = tuple(name for name in views if name not in ("frames", *self._late))
        others = [leaf for name in self._early for leaf in views[name][1]]
        self.towers = [Tower(make(), others, config, recipe.edition) for make in encoders]
        self.column_specs = {
            name: spec for each in self.towers for name, spec in column_specs(each.encoder).items()
        }
        self.cells = cells
        late = [*recipe.actions * len(self._late)]
        late += [
            _standardized(leaf)
            for key in self._late_keys
            for leaf in leaf_spaces(recipe.bypass_memory[key])
        ]
        self.late_towers = [
            Tower(keras.layers.Identity(), late, config, recipe.edition) for _ in encoders if late
        ]
        actions = int(recipe.actions[0].n) if recipe.pointing else 0
        self.pointers = [Pointer(config, actions) if x in recipe.pointing else None for x in heads]
        heads = {
            name: _for_one_action(head, actions) if name in recipe.pointing else head
            for name, head in heads.items()
        }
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
        features = getattr(self.cells[0], "units", 1) if self.cells else self.towers[0].width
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
        memories = [functools.partial(copy_of, cell) for cell in self.cells]
        return CatalogModel(self._recipe, heads, encoders, memories)

    def layers_by_head(self) -> dict[str, list[Any]]:
        """The layers from the inputs to each head, in order."""
        ways = {}
        for i, (name, head) in enumerate(zip(self._head_names, self.heads, strict=True)):
            place = 0 if self._recipe.shared else i
            tower = self.towers[place]
            layers = [tower.encoder, tower.others, *tower.dense, *self.cells[place : place + 1]]
            for late in self.late_towers[place : place + 1]:
                layers += [late.others, *late.dense]
            ways[name] = [*layers, *filter(None, [self.pointers[i]]), head]
        return ways

    def value_heads(self) -> list[Any]:
        """The output layers that give values."""
        named = zip(self._head_names, self.heads, strict=True)
        return [head for name, head in named if name in self._recipe.values]

    def get_initial_state(self) -> list[tf.Tensor]:
        """That of each memory, in turn."""
        return [part for cell in self.cells for part in memory.first_state(cell)]

    def state_windows(self) -> list[bool]:
        """For each part of the state, whether it holds the latest steps along its first axis."""
        return [
            getattr(cell, "keeps_windows", False)
            for cell in self.cells
            for _ in memory.state_shapes(cell)
        ]

    def _by_cell(self, state: State) -> list[tuple[Any, State]]:
        parts = iter(state)
        return [(cell, [next(parts) for _ in memory.state_shapes(cell)]) for cell in self.cells]

    def features(self, inputs: Any, training: bool = False) -> tf.Tensor:
        """What the first tower's encoder gives."""
        return self._encoded(self.towers[0].encoder, self._columns(inputs), training)[0]

    def _columns(self, inputs: Any) -> Any:
        return inputs if self.view_requirements or self.column_specs else {"obs": inputs}

    def _encoded(self, encoder: Any, columns: Any, training: bool) -> tuple[tf.Tensor, Any]:
        """The vector, and any features of the elements that are pointed at."""
        inputs = columns[self._observed]
        if names := column_specs(encoder):
            inputs = {"obs": inputs, **{name: columns[name] for name in names}}
        encoded = encoder(inputs, training=training)
        if isinstance(encoded, tuple):
            return encoded[0], encoded[1]
        if self._recipe.pointing:
            raise HookError(
                "With model.points_at, the layer from make_encoder must give a pair: its vector, "
                "and the [rows, elements, features] of the part that is pointed at."
            )
        return encoded, None

    def encode(self, inputs: Any, training: bool = False) -> dict[str, list[Any]]:
        """Each tower's `features`, and what joins them after any memory."""
        columns = dict(self._columns(inputs))
        late = [leaf for name in self._late for leaf in tree.flatten(columns[name])]
        if self.standardizer:
            obs, seen = self.standardizer(columns["obs"]), columns[self._observed]
            late += tree.flatten([obs[key] for key in self._late_keys])
            hidden = {key: tree.map_structure(tf.zeros_like, seen[key]) for key in self._late_keys}
            columns[self._observed] = {**seen, **hidden}
        if "prev_rewards" in self._early:
            columns["prev_rewards"] = self.column_statistics.standardized(columns["prev_rewards"])
        others = [leaf for name in self._early for leaf in tree.flatten(columns[name])]
        encoders = {id(tower.encoder): tower.encoder for tower in self.towers}
        encoded = {key: self._encoded(each, columns, training) for key, each in encoders.items()}
        features = [tower(encoded[id(tower.encoder)][0], others) for tower in self.towers]
        if not self._recipe.pointing:
            return {"features": features, "late": late}
        elements = [tower.passed_on(encoded[id(tower.encoder)][1]) for tower in self.towers]
        mask = mask_at(columns["obs"], self._recipe.pointed_path)
        return {"features": features, "late": late, "elements": elements, "mask": [mask]}

    def unroll(self, encoded: Any, state: State, starts: tf.Tensor) -> tuple[list[Any], State]:
        """What the memories give, and the state, after each `[time, sequence]` step of `encode`."""
        outputs: list[Any] = []
        after = State()
        for features, (cell, own) in zip(encoded["features"], self._by_cell(state), strict=True):
            output, states = memory.unroll(cell, features, own, starts)
            outputs, after = [*outputs, output], after + states
        return outputs, after

    def call(
        self, inputs: Any, state: Any = None, training: bool = False, is_encoded: bool = False
    ) -> Any:
        """Without memory `inputs` is the model's input; with it, it is what `encode` gave.

        Where it `is_encoded`, its `features` have been through any memory, and `state` is the one
        after that.
        """
        encoded = inputs if self.cells or is_encoded else self.encode(inputs, training)
        features, state_out = list(encoded["features"]), state
        if self.cells and not is_encoded:
            state_out = []
            for i, (cell, own) in enumerate(self._by_cell(state)):
                features[i], own = memory.step(cell, features[i], own)
                state_out += own
        for i, tower in enumerate(self.late_towers):
            features[i] = tower(features[i], encoded["late"])
        outputs: Any = {}
        for i, (name, head) in enumerate(zip(self._head_names, self.heads, strict=True)):
            place, pointer = 0 if self._recipe.shared else i, self.pointers[i]
            given = features[place]
            result = head(pointer(given, encoded["elements"][place]) if pointer else given)
            for key, output in result.items() if isinstance(result, Mapping) else [(name, result)]:
                outputs[key] = pointer.by_action(output, *encoded["mask"]) if pointer else output
        for name in sorted(self._recipe.values):
            if name not in outputs:
                hint = did_you_mean(name, outputs)
                raise HookError(f"values has {name!r}, which is no output of the model.{hint}")
            if self.return_scale:
                outputs[name] = tf.cast(outputs[name], tf.float32) * self.return_scale()
        if list(outputs) == [DIST_INPUTS]:
            outputs = outputs[DIST_INPUTS]
        return (outputs, state_out) if self.cells else outputs
