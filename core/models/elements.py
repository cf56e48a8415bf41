"""Encoders of what varies in size. Each gives a vector for the whole, and one for each element.

They take the padded form of their space. Nothing that the mask leaves out reaches an output, and
no weight depends on the limits.
"""

import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from gymnasium import spaces

from hookrl.core.base.errors import HookError
from hookrl.core.config.engine_keys import ModelConfig
from hookrl.core.ops.nests import reshape_head, where_rows
from hookrl.core.ops.transforms import dimensions

# Gives the encoder of a space that lies at a path inside the padded form.
MakeInner = Callable[..., Any]
_HEADS, _HOPS, _CHARACTERS = 2, 4, 5
_FAR_BELOW = -1e4


def _dense(units: int, activation: str | None = None, **keywords: Any) -> Any:
    return keras.layers.Dense(units, activation, **keywords)


def _each(layer: Any, elements: Any, present: tf.Tensor) -> tf.Tensor:
    """A layer for rows, on `[rows, elements]`. What is missing gives zeros."""
    features = layer(reshape_head(elements, 2, [-1]))
    return where_rows(present, reshape_head(features, 1, dimensions(present)))


class _Layer(keras.layers.Layer):
    def __init__(self) -> None:
        super().__init__(autocast=False)

    def build(self, *shapes: Any) -> None:
        """Nothing of its own: its layers are built by its first call."""


class _Pooled(_Layer):
    """Its vector has the mean and the maximum of the elements, and the log of their number."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.size, self.width = config.element_size, 2 * config.element_size + 1
        self.has_images = False

    def call(self, padded: Any) -> tuple[tf.Tensor, tf.Tensor]:
        present = padded["mask"] > 0
        features = where_rows(present, tf.cast(self.elements(padded, present), tf.float32))
        count = tf.reduce_sum(tf.cast(present, tf.float32), 1, keepdims=True)
        mean = tf.reduce_sum(features, 1) / tf.maximum(count, 1.0)
        most = tf.reduce_max(tf.where(present[..., None], features, _FAR_BELOW), 1)
        return tf.concat([mean, most * tf.minimum(count, 1.0), tf.math.log(1 + count)], 1), features

    def elements(self, padded: Any, present: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError


class _Order(_Layer):
    """Tells whether an element is the first, or the last, and how far along it is.

    It starts at zero, so a set is treated as one until its order turns out to matter.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.dense = _dense(size, use_bias=False, kernel_initializer="zeros")

    def call(self, present: tf.Tensor) -> tf.Tensor:
        flags = tf.cast(present, tf.float32)
        place, count = tf.cumsum(flags, 1), tf.reduce_sum(flags, 1, keepdims=True)
        ends = [tf.cast(place == end, tf.float32) for end in (1.0, count)]
        return self.dense(tf.stack([*ends, place / tf.maximum(count, 1.0)], -1))


class _Attention(_Layer):
    """A transformer's block, in which each element looks at all that are present."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.head_size = math.ceil(size / _HEADS)
        self.norm = keras.layers.LayerNormalization(epsilon=1e-5)
        self.projection = _dense(3 * _HEADS * self.head_size)
        self.hidden, self.out = _dense(size, "relu"), _dense(size)

    def call(self, x: tf.Tensor, present: tf.Tensor) -> tf.Tensor:
        parts, found = tf.split(self.projection(self.norm(x)), 3 * _HEADS, -1), [x]
        for query, key, value in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
            scores = tf.matmul(query, key, transpose_b=True) / math.sqrt(self.head_size)
            scores = tf.where(present[:, None], scores, tf.cast(_FAR_BELOW, scores.dtype))
            found.append(tf.matmul(tf.nn.softmax(scores), value))
        return x + self.out(self.hidden(tf.concat(found, -1)))


class SequenceEncoder(_Pooled):
    def __init__(self, space: Any, inner: MakeInner, config: ModelConfig) -> None:
        super().__init__(config)
        self.inner = inner(space.feature_space, "items")
        self.has_images, self.order = self.inner.has_images, _Order(self.size)
        self.hidden, self.out = _dense(self.size, "relu"), _dense(self.size)
        layers = 1 if config.element_layers is None else config.element_layers
        self.blocks = [_Attention(self.size) for _ in range(layers)]

    def elements(self, padded: Any, present: tf.Tensor) -> tf.Tensor:
        x = self.out(self.hidden(_each(self.inner, padded["items"], present))) + self.order(present)
        for block in self.blocks:
            x = block(x, present)
        return x


class TextEncoder(_Pooled):
    """Each character is embedded, and is then read with its neighbours."""

    def __init__(self, space: Any, inner: MakeInner, config: ModelConfig) -> None:
        super().__init__(config)
        self.embedding = keras.layers.Embedding(len(space.characters), self.size, "lecun_normal")
        self.order, self.hidden = _Order(self.size), _dense(2 * self.size, "relu")
        self.out = _dense(self.size)

    def elements(self, padded: Any, present: tf.Tensor) -> tf.Tensor:
        x = self.embedding(padded["items"]) * math.sqrt(self.embedding.input_dim)
        x, length = where_rows(present, x + self.order(present)), present.shape[1]
        x = tf.pad(x, [(0, 0), (_CHARACTERS // 2,) * 2, (0, 0)])
        windows = tf.concat([x[:, i : i + length] for i in range(_CHARACTERS)], -1)
        return self.out(self.hidden(windows))


class _Hop(_Layer):
    """Each node hears from its neighbours, along the edges and against them."""

    def __init__(self, size: int, has_edges: bool) -> None:
        super().__init__()
        self.norm = keras.layers.LayerNormalization(epsilon=1e-5)
        self.of_node, self.of_edge = _dense(size), _dense(size) if has_edges else None
        self.hidden, self.out = _dense(size, "relu"), _dense(size)

    def call(self, x: tf.Tensor, edges: Any, ends: list[tf.Tensor]) -> tf.Tensor:
        """`ends` has the `[rows, edges, nodes]` one-hot vectors of sources and of targets."""
        sent, heard = self.of_node(self.norm(x)), [x]
        of_edges = self.of_edge(edges) if self.of_edge else 0.0
        for senders, receivers in (ends, ends[::-1]):
            messages = tf.nn.relu(tf.matmul(senders, sent) + of_edges)
            degree = tf.reduce_sum(receivers, 1)[..., None]
            total = tf.matmul(receivers, messages, transpose_a=True)
            heard += [total * tf.math.rsqrt(tf.maximum(degree, 1.0)), tf.math.log(1 + degree)]
        return x + self.out(self.hidden(tf.concat(heard, -1)))


class GraphEncoder(_Pooled):
    def __init__(self, space: Any, inner: MakeInner, config: ModelConfig) -> None:
        super().__init__(config)
        self.inner = inner(space.node_space, "nodes")
        self.of_edges = None if space.edge_space is None else inner(space.edge_space, "edges")
        self.has_images = any(x.has_images for x in (self.inner, self.of_edges) if x)
        self.hidden, self.out = _dense(self.size, "relu"), _dense(self.size)
        hops = _HOPS if config.element_layers is None else config.element_layers
        self.hops = [_Hop(self.size, self.of_edges is not None) for _ in range(hops)]

    def elements(self, padded: Any, present: tf.Tensor) -> tf.Tensor:
        x = self.out(self.hidden(_each(self.inner, padded["nodes"], present)))
        is_edge, places = padded["edge_mask"] > 0, tf.range(present.shape[1])
        edges = self.of_edges and _each(self.of_edges, padded["edges"], is_edge)
        ends = [
            tf.cast((end[..., None] == places) & is_edge[..., None], x.dtype)
            for end in tf.unstack(padded["edge_links"], axis=-1)
        ]
        for hop in self.hops:
            x = hop(x, edges, ends)
        return x


class OneOfEncoder(_Layer):
    """Which of its spaces it is, and that one's features beside zeros for the others."""

    def __init__(self, space: Any, inner: MakeInner, config: ModelConfig) -> None:
        super().__init__()
        self.inner = [inner(each, "items", i) for i, each in enumerate(space.spaces)]
        self.width = sum(1 + each.width for each in self.inner)
        self.has_images = any(each.has_images for each in self.inner)

    def call(self, padded: Any) -> tuple[tf.Tensor, None]:
        mask, pairs = padded["mask"], enumerate(zip(self.inner, padded["items"], strict=True))
        parts = [where_rows(mask[:, i] > 0, layer(x)) for i, (layer, x) in pairs]
        return tf.concat([tf.cast(mask, tf.float32), *parts], 1), None


ENCODERS: dict[type, Any] = {
    spaces.Sequence: SequenceEncoder,
    spaces.Text: TextEncoder,
    spaces.Graph: GraphEncoder,
    spaces.OneOf: OneOfEncoder,
}


class Pointer(_Layer):
    """Has a head for one action score each element, given that element and the whole."""

    def __init__(self, config: ModelConfig, actions: int) -> None:
        super().__init__()
        self.actions = actions
        self.of_element = _dense(2 * config.element_size)
        self.of_whole = _dense(2 * config.element_size, use_bias=False)

    def call(self, whole: tf.Tensor, elements: tf.Tensor) -> tf.Tensor:
        """A row for each element."""
        hidden = tf.nn.relu(self.of_element(elements) + self.of_whole(whole)[:, None])
        return reshape_head(hidden, 2, [-1])

    def by_action(self, scores: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        """From what the head gave, with zeros for the elements that are missing."""
        if scores.shape[1] != 1:
            raise HookError(
                "With model.points_at, a head scores one element at a time. Make it as for a "
                f"single action: this one gives {scores.shape[1]} numbers."
            )
        scores = reshape_head(scores, 2, dimensions(mask))
        return for_each_action(where_rows(mask > 0, scores), self.actions)


def for_each_action(values: tf.Tensor, actions: int) -> tf.Tensor:
    """`[rows, elements, ...]`, cut or padded to as many elements as there are actions."""
    if (missing := actions - values.shape[1]) <= 0:
        return values[:, :actions] if missing else values
    return tf.pad(values, [(0, missing if axis == 1 else 0) for axis in range(values.shape.rank)])
