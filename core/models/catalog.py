"""The models that a config describes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf
import tree
from gymnasium import spaces

from hookrl.core.batch.views import ViewRequirement
from hookrl.core.config.engine_keys import ModelConfig
from hookrl.core.config.limits import WEIGHTS
from hookrl.core.models.encoder import Encoder, initialised

DIST_INPUTS = "action_dist_inputs"


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that makes a catalog model, but for its heads."""

    observations: list[Any]
    actions: list[Any]
    config: ModelConfig
    shared: bool
    with_actions: bool
    defaults_version: int

    def views(self) -> dict[str, tuple[ViewRequirement, list[Any]]]:
        """What the model reads beside `obs`, with the spaces of each one's leaves."""
        views = {}
        if self.config.framestack > 1:
            frames = ViewRequirement("obs", f"{1 - self.config.framestack}:0")
            views["frames"] = (frames, self.observations)
        if self.config.lstm_use_prev_action:
            views["prev_actions"] = (ViewRequirement("actions", -1), self.actions)
        if self.config.lstm_use_prev_reward:
            views["prev_rewards"] = (ViewRequirement("rewards", -1), [spaces.Box(0, 1, ())])
        if self.with_actions:
            views["actions"] = (ViewRequirement("actions"), self.actions)
        return views


class CatalogModel(keras.Model):
    """Encoders, an optional LSTM after each, and heads. One head alone gives a plain tensor."""

    def __init__(self, recipe: Recipe, heads: Mapping[str, Any]) -> None:
        super().__init__()
        self._recipe, config, views = recipe, recipe.config, recipe.views()
        self.view_requirements = {name: view for name, (view, _) in views.items()}
        self._columns = tuple(views) if "frames" in views else ("obs", *views)
        leaves = [] if "frames" in views else list(recipe.observations)
        leaves += [leaf for _, part in views.values() for leaf in part]
        stacked = len(recipe.observations) if "frames" in views else 0
        towers = range(1 if recipe.shared else len(heads))
        self.encoders = [Encoder(leaves, stacked, config, recipe.defaults_version) for _ in towers]
        self.cells = [
            keras.layers.LSTMCell(config.lstm_cell_size) for _ in towers if config.use_lstm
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
        features = self.cells[0].units if self.cells else self.encoders[0].width
        for name, size in zip(self._head_names, self._head_sizes, strict=True):
            outputs = size or (num_outputs if name == DIST_INPUTS else 1)
            WEIGHTS.check(features * outputs, f"The output {name}, on {features:,} features,")

    def clone(self) -> "CatalogModel":
        """A model of the same shape with new weights."""
        heads = {
            name: size or type(layer).from_config(layer.get_config())
            for name, size, layer in zip(
                self._head_names, self._head_sizes, self.heads, strict=True
            )
        }
        return CatalogModel(self._recipe, heads)

    def get_initial_state(self) -> list[tf.Tensor]:
        return [tf.zeros([cell.units]) for cell in self.cells for _ in range(2)]

    def encode(self, inputs: Any, training: bool = False) -> list[tf.Tensor]:
        columns = inputs if self.view_requirements else {"obs": inputs}
        leaves = [leaf for name in self._columns for leaf in tree.flatten(columns[name])]
        return [encoder(leaves) for encoder in self.encoders]

    def call(self, inputs: Any, state: Any = None, training: bool = False) -> Any:
        """Without an LSTM `inputs` is the model's input; with one it is what `encode` gave."""
        features = list(inputs) if self.cells else self.encode(inputs)
        state_out = []
        for i, cell in enumerate(self.cells):
            features[i], cell_state = cell(features[i], state[2 * i : 2 * i + 2])
            state_out += cell_state
        outputs: Any = {}
        for i, (name, head) in enumerate(zip(self._head_names, self.heads, strict=True)):
            result = head(features[0 if self._recipe.shared else i])
            outputs.update(result if isinstance(result, Mapping) else {name: result})
        if list(outputs) == [DIST_INPUTS]:
            outputs = outputs[DIST_INPUTS]
        return (outputs, state_out) if self.cells else outputs
