"""Turns any supported observation into one vector of features."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tree
from gymnasium import spaces

from hookrl.core.base.errors import ConfigError
from hookrl.core.config.engine_keys import ModelConfig
from hookrl.core.config.limits import WEIGHTS
from hookrl.core.models.elements import ENCODERS
from hookrl.core.models.units import ColumnStatistics
from hookrl.core.ops.nests import reshape_head
from hookrl.core.ops.transforms import (
    flatten_inputs_to_1d_tensor,
    index_counts,
    one_hot,
    reshape_tail,
)
from hookrl.core.spaces.padding import VARYING, slots_of
from hookrl.core.spaces.reader import leaf_spaces

_NATURE_CNN = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_NATURE_CNN_MIN_SIZE = 36
_SMALLEST_IMAGE, _MOST_COLOURS = 5, 4

Filters = tuple[tuple[int, int, int], ...]


class LayerNormalization(keras.layers.LayerNormalization):
    """Keras's, over the last axis, in an order whose gradient takes fewer passes over the rows."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        if not inputs.dtype == self.compute_dtype == "float32":
            return super().call(inputs)
        centred = inputs - tf.reduce_mean(inputs, -1, keepdims=True)
        variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
        return centred * tf.math.rsqrt(variance + self.epsilon) * self.gamma + self.beta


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


@dataclasses.dataclass(frozen=True)
class _Image:
    """The layout of a space that holds an image, or a stack of them along its first axis."""

    frames: int
    height: int
    width: int
    channels: int
    channels_first: bool

    def channels_last(self, x: tf.Tensor, frames: int) -> tf.Tensor:
        """`frames` values in each row as `[batch, height, width, all frames × channels]`."""
        frames, size = frames * self.frames, (self.height, self.width)
        if self.channels_first:
            x = tf.transpose(tf.reshape(x, [-1, frames, self.channels, *size]), [0, 3, 4, 1, 2])
        else:
            x = tf.transpose(tf.reshape(x, [-1, frames, *size, self.channels]), [0, 2, 3, 1, 4])
        return reshape_tail(x, 2, [frames * self.channels])


def _image(space: Any, config: ModelConfig, edition: int) -> _Image | None:
    ranks = (2, 3) if edition == 1 else (2, 3, 4)
    if not isinstance(space, spaces.Box) or len(space.shape) not in ranks:
        return None
    is_stack = len(space.shape) == 4
    frames, shape = (space.shape[0], space.shape[1:]) if is_stack else (1, space.shape)
    channels_first = len(shape) == 3 and shape[0] < min(shape[1:])
    if channels_first:
        channels, height, width = shape
    else:
        height, width, channels = (*shape, 1)[:3]
    image = _Image(frames, height, width, channels, channels_first)
    is_large = min(height, width) >= _SMALLEST_IMAGE
    if is_stack:  # Four axes may as well be a volume, which stays with the dense layers.
        fits = _output_size(image, config) > 0
        return image if is_large and channels <= _MOST_COLOURS and fits else None
    if config.conv_filters is not None:
        return image
    return image if is_large and (len(shape) == 3 or space.dtype == np.uint8) else None


def image_places(space: spaces.Space[Any], config: ModelConfig, edition: int) -> set[int]:
    """Which of an observation's arrays go through convolutions."""
    slots = tree.flatten(slots_of(space))
    return {i for i, slot in enumerate(slots) if _image(slot.element, config, edition)}


def _filters(image: _Image, config: ModelConfig) -> Filters:
    if config.conv_filters is not None:
        return config.conv_filters
    smallest = min(image.height, image.width)
    if smallest >= _NATURE_CNN_MIN_SIZE:
        return _NATURE_CNN
    return ((16, 3, 1),) if smallest < 12 else ((16, 3, 2), (32, 3, 2))


def _paddings(filters: Filters, config: ModelConfig) -> list[str]:
    if config.conv_filters is None:
        return ["valid"] * len(filters)
    last = "same" if config.conv_padding == "same" else "valid"
    return [*[config.conv_padding.removesuffix("_but_last")] * len(filters), last][1:]


def _output_size(image: _Image, config: ModelConfig) -> int:
    """How many features the convolutions leave of an image; 0 if it is too small for them."""
    height, width, channels = image.height, image.width, image.frames * image.channels
    filters = _filters(image, config)
    for (count, kernel, stride), padding in zip(filters, _paddings(filters, config), strict=True):
        needed = 1 if padding == "same" else kernel
        if min(height, width) < needed:
            return 0
        WEIGHTS.check(kernel * kernel * channels * count, "model.conv_filters")
        height, width = ((side - needed) // stride + 1 for side in (height, width))
        channels = count
    return height * width * channels


def _convolutions(image: _Image, config: ModelConfig, edition: int) -> list[Any]:
    filters = _filters(image, config)
    if not _output_size(image, config):
        size = image.height, image.width
        raise ConfigError(
            f"model.conv_filters {filters} shrink an image of {size} to nothing. Use fewer or "
            "smaller ones, or pad them with model.conv_padding.",
            "model.conv_filters",
        )
    # Edition 1 followed the global image_data_format of Keras, and its weights may depend on that.
    layout = {} if edition == 1 else {"data_format": "channels_last"}
    normalised = config.fcnet_use_layernorm and edition > 1
    convolution = functools.partial(initialised, keras.layers.Conv2D, config, **layout)
    return [
        layer
        for each, padding in zip(filters, _paddings(filters, config), strict=True)
        for layer in _activated(functools.partial(convolution, *each, padding), "relu", normalised)
    ]


def _activated(make_layer: Callable[..., Any], activation: str, normalised: bool) -> list[Any]:
    if not normalised:
        return [make_layer(activation=activation)]
    return [make_layer(), LayerNormalization(epsilon=1e-5), keras.layers.Activation(activation)]


def _flat_size(space: Any) -> int:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return int(np.sum(index_counts(space)))
    return math.prod(space.shape)


class LeafEncoder(keras.layers.Layer):
    """The features of each part of a nest, side by side in one vector.

    That is a CNN for an image, a one-hot for indices, and an encoder of `elements.py` for what
    varies in size. It takes a nest whose parts have the given spaces, and an axis of `frames` if
    that is above 1. It standardises the arrays that have `statistics`, and divides any other uint8
    `Box` by its upper bound. If it `points_at` a part's place, it also gives that one's elements.
    """

    def __init__(
        self,
        leaves: list[Any],
        frames: int,
        config: ModelConfig,
        edition: int,
        statistics: ColumnStatistics,
        points_at: int | None = None,
    ) -> None:
        super().__init__(autocast=False)
        self._spaces, self._frames, self.column_statistics = leaves, frames, statistics
        self._config, self._edition, self._points_at = config, edition, points_at
        self._images = [_image(leaf, config, edition) for leaf in leaves]
        self.cnns = [_convolutions(each, config, edition) if each else [] for each in self._images]
        counts = [len(tree.flatten(slots_of(leaf))) for leaf in leaves]
        self._firsts = tuple(itertools.accumulate(counts, initial=0))
        self.varying = [self._encoder_of(place) for place in range(len(leaves))]
        self.has_images = any(self._images) or any(x.has_images for x in self.varying if x)
        self.width = sum(
            _output_size(image, config)
            if image
            else frames * (own.width if own else _flat_size(space))
            for space, image, own in zip(leaves, self._images, self.varying, strict=True)
        )

    def _encoder_of(self, place: int) -> Any:
        if not isinstance(space := self._spaces[place], VARYING):
            return None
        paths = [path for path, _ in tree.flatten_with_path(slots_of(space))]

        def inner(part: Any, *prefix: Any) -> LeafEncoder:
            own = [i for i, path in enumerate(paths) if path[: len(prefix)] == prefix]
            statistics = self.column_statistics.part(self._firsts[place] + own[0], len(own))
            return LeafEncoder(leaf_spaces(part), 1, self._config, self._edition, statistics)

        kind = next(kind for kind in ENCODERS if isinstance(space, kind))
        return ENCODERS[kind](space, inner, self._config)

    def build(self, *shapes: Any) -> None:
        """Nothing of its own: its layers are built by its first call."""

    def clone(self) -> "LeafEncoder":
        settings = self._config, self._edition, self.column_statistics, self._points_at
        return LeafEncoder(list(self._spaces), self._frames, *settings)

    def call(self, inputs: Any) -> Any:
        raw, parts, elements = tree.flatten(inputs), [], {}
        standardized = self.column_statistics.standardized(raw)
        for place, (first, end) in enumerate(itertools.pairwise(self._firsts)):
            if self.varying[place]:
                vector, elements[place] = self._of_varying(place, raw[first:end])
            else:
                vector = self._of_fixed(place, standardized[first])
            parts.append(vector)
        features = flatten_inputs_to_1d_tensor(parts)
        return features if self._points_at is None else (features, elements[self._points_at])

    def _of_fixed(self, place: int, x: tf.Tensor) -> tf.Tensor:
        space, image, cnn = self._spaces[place], self._images[place], self.cnns[place]
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            x = one_hot(x, space)
        x = tf.cast(x, tf.float32)
        if cnn and image:
            x = image.channels_last(x, self._frames)
        is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8
        if is_bytes and self._firsts[place] not in self.column_statistics.in_effect().leaves:
            x *= 1 / max(1, int(space.high.max()))
        for layer in cnn:
            x = layer(x)
        return x

    def _of_varying(self, place: int, arrays: list[tf.Tensor]) -> tuple[tf.Tensor, Any]:
        """Each frame is encoded alone, and the elements are those of the latest."""
        padded = tree.unflatten_as(slots_of(self._spaces[place]), arrays)
        if self._frames == 1:
            return tuple(self.varying[place](padded))
        vector, elements = self.varying[place](reshape_head(padded, 2, [-1]))
        vector = reshape_head(vector, 1, [-1, self._frames])
        return vector, None if elements is None else elements[self._frames - 1 :: self._frames]


def dense_layers(inputs: int, config: ModelConfig) -> list[Any]:
    """The layers that `fcnet_hiddens` describes, for that many inputs."""
    layers = []
    for before, width in itertools.pairwise([inputs, *config.fcnet_hiddens]):
        WEIGHTS.check(before * width, f"model.fcnet_hiddens, on {inputs:,} inputs,")
        dense = functools.partial(initialised, keras.layers.Dense, config, width)
        layers += _activated(dense, config.fcnet_activation, config.fcnet_use_layernorm)
    return layers
