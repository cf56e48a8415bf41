"""One way from a model's inputs to the features that a head takes."""

from typing import Any

import keras
import tensorflow as tf

from hookrl.core.base.errors import ConfigError, HookError
from hookrl.core.config.engine_keys import ModelConfig
from hookrl.core.models.encoder import LeafEncoder, dense_layers
from hookrl.core.models.units import ColumnStatistics
from hookrl.core.ops.transforms import flatten_inputs_to_1d_tensor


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
