"""Turns any supported observation into one vector of features."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces

from hookrl.core.base.errors import ConfigError
from hookrl.core.base.policy_config import ModelConfig
from hookrl.core.ops.transforms import (
    dimensions,
    flatten_inputs_to_1d_tensor,
    one_hot,
    reshape_tail,
)

_NATURE_CNN = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_NATURE_CNN_MIN_SIZE = 36


def initialised(layer_class: Any, config: ModelConfig, *arguments: Any, **keywords: Any) -> Any:
    """A dense or convolutional layer that starts as `fcnet_kernel_initializer` says."""

    def fan_in_bias(shape: Any, dtype: Any = None) -> Any:
        limit = math.prod(layer.weights[0].shape[:-1]) ** -0.5
        return keras.initializers.RandomUniform(-limit, limit)(shape, dtype)

    kernel: Any = config.fcnet_kernel_initializer
    bias: Any = "zeros"
    if kernel == "fan_in_uniform":
        kernel, bias = keras.initializers.VarianceScaling(1 / 3, "fan_in", "uniform"), fan_in_bias
    elif kernel == "orthogonal":
        kernel = keras.initializers.Orthogonal(math.sqrt(2))
    layer = layer_class(*arguments, kernel_initializer=kernel, bias_initializer=bias, **keywords)
    return layer


def _image_size(space: Any, config: ModelConfig) -> tuple[int, int] | None:
    """The height and width of a space that holds images."""
    if not isinstance(space, spaces.Box) or len(space.shape) not in (2, 3):
        return None
    height, width = space.shape[1:] if _channels_first(space) else space.shape[:2]
    if config.conv_filters is not None:
        return height, width
    plausible = len(space.shape) == 3 or space.dtype == np.uint8
    return (height, width) if plausible and min(height, width) >= 5 else None


def _channels_first(space: Any) -> bool:
    return len(space.shape) == 3 and space.shape[0] < min(space.shape[1:])


def _convolutions(size: tuple[int, int], config: ModelConfig) -> list[Any]:
    filters, smallest = config.conv_filters, min(size)
    if filters is None:
        small = ((16, 3, 1),) if smallest < 12 else ((16, 3, 2), (32, 3, 2))
        filters = _NATURE_CNN if smallest >= _NATURE_CNN_MIN_SIZE else small
    for _, kernel, stride in filters:
        if smallest < kernel:
            raise ConfigError(
                f"model.conv_filters {filters} shrink an image of {size} to nothing.",
                "model.conv_filters",
            )
        smallest = (smallest - kernel) // stride + 1
    return [initialised(keras.layers.Conv2D, config, *each, activation="relu") for each in filters]


class Encoder(keras.layers.Layer):
    """A CNN for each image, one-hots for discrete parts, and dense layers over them all.

    It takes the leaves of its inputs, of which the first `stacked` have an axis of frames.
    """

    def __init__(self, leaves: list[Any], stacked: int, config: ModelConfig) -> None:
        super().__init__()
        self._spaces, self._stacked = leaves, stacked
        sizes = [_image_size(leaf, config) for leaf in leaves]
        if config.conv_filters is not None and not any(sizes):
            raise ConfigError(
                "model.conv_filters needs an image among the observations.", "model.conv_filters"
            )
        self.cnns = [_convolutions(size, config) if size else [] for size in sizes]
        self.dense = []
        for width in config.fcnet_hiddens:
            activation = config.fcnet_activation
            if config.fcnet_use_layernorm:
                self.dense.append(initialised(keras.layers.Dense, config, width))
                self.dense.append(keras.layers.LayerNormalization(epsilon=1e-5))
                self.dense.append(keras.layers.Activation(activation))
            else:
                self.dense.append(initialised(keras.layers.Dense, config, width, activation))

    def build(self, *shapes: Any) -> None:
        """Nothing of its own: its layers are built by its first call."""

    def call(self, leaves: list[tf.Tensor]) -> tf.Tensor:
        parts = []
        for i, (x, space, cnn) in enumerate(zip(leaves, self._spaces, self.cnns, strict=True)):
            if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
                x = one_hot(x, space)
            x = tf.cast(x, tf.float32)
            if cnn:
                x = _channels_last(x, space, i < self._stacked)
            if isinstance(space, spaces.Box) and space.dtype == np.uint8:
                x *= 1 / max(1, int(space.high.max()))
            for layer in cnn:
                x = layer(x)
            parts.append(x)
        features = flatten_inputs_to_1d_tensor(parts)
        for layer in self.dense:
            features = layer(features)
        return features


def _channels_last(x: tf.Tensor, space: Any, stacked: bool) -> tf.Tensor:
    """Images as `[batch, height, width, frames × channels]`."""
    x = x if stacked else x[:, None]
    x = x if len(space.shape) == 3 else x[..., None]
    x = tf.transpose(x, [0, 3, 4, 1, 2] if _channels_first(space) else [0, 2, 3, 1, 4])
    return reshape_tail(x, 2, [math.prod(dimensions(x)[-2:])])
