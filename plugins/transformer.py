"""Attention over the latest steps as the memory, after Transformer-XL (Dai et al. 2019)."""

import math
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from hookrl import Config, Extension, hookimpl, option

AGE_GAIN = 10.0  # A weight must otherwise move too far before one age stands out.


class TransformerConfig(Config):
    """The config of `transformer`."""

    window: int = option(64, "How many earlier steps a layer sees.", minimum=1, maximum=10_000)
    layers: int = option(1, "Blocks of attention.", minimum=1, maximum=100)
    heads: int = option(4, "Heads of attention in each block.", minimum=1, maximum=1000)


class Block(keras.layers.Layer):
    """Each step attends to itself and to the `window` steps before it, and knows their ages."""

    def __init__(self, size: int, heads: int, window: int) -> None:
        super().__init__()
        self.heads, self.window, self.head_size = heads, window, math.ceil(size / heads)
        self.norms = [keras.layers.LayerNormalization(epsilon=1e-5) for _ in range(2)]
        self.query, self.key, self.value = (
            keras.layers.Dense(heads * self.head_size, use_bias=False) for _ in range(3)
        )
        self.joined, self.out = keras.layers.Dense(size), keras.layers.Dense(size)
        self.hidden = keras.layers.Dense(size, "relu")
        self.by_age = self.add_weight((heads, window + 1), "zeros", name="by_age")

    def build(self, *shapes: Any) -> None:
        """Nothing more of its own: its layers are built by its first call."""

    def split(self, x: tf.Tensor) -> tf.Tensor:
        """`[sequence, head, time, features]`."""
        x = tf.reshape(x, [-1, tf.shape(x)[1], self.heads, self.head_size])
        return tf.transpose(x, [0, 2, 1, 3])

    def call(self, steps: tf.Tensor, ages: tf.Tensor, is_seen: tf.Tensor) -> tf.Tensor:
        """`steps` has the window and then the sequence, for whose steps it gives new features."""
        normed, x = self.norms[0](steps), steps[:, self.window :]
        query = self.split(self.query(normed[:, self.window :])) / math.sqrt(self.head_size)
        scores = tf.matmul(query, self.split(self.key(normed)), transpose_b=True)
        scores += tf.gather(AGE_GAIN * self.by_age, tf.clip_by_value(ages, 0, self.window), axis=1)
        weights = tf.nn.softmax(tf.where(is_seen[:, None], scores, tf.cast(-1e4, scores.dtype)))
        found = tf.transpose(tf.matmul(weights, self.split(self.value(normed))), [0, 2, 1, 3])
        x += self.joined(tf.reshape(found, [-1, tf.shape(x)[1], self.heads * self.head_size]))
        return x + self.out(self.hidden(self.norms[1](x)))


class TransformerCell(keras.layers.Layer):
    """Its state has each block's inputs at the latest steps, each with a 1 after it."""

    keeps_windows = True

    def __init__(self, size: int, window: int, layers: int, heads: int, **base: Any) -> None:
        super().__init__(**base)
        self.window, self.state_size = window, ((window, size + 1),) * layers
        self.embedding = keras.layers.Dense(size)
        self.first = self.add_weight((size,), "random_normal")
        self.blocks = [Block(size, heads, window) for _ in range(layers)]
        self.norm = keras.layers.LayerNormalization(epsilon=1e-5)

    def build(self, *shapes: Any) -> None:
        """Nothing more of its own: its layers are built by its first call."""

    def call(self, inputs: tf.Tensor, states: list[tf.Tensor]) -> Any:
        outputs, timelines = self.attend(
            inputs[:, None], states, tf.zeros_like(inputs[:, :1], tf.int32)
        )
        return outputs[:, 0], [each[:, 1:] for each in timelines]

    def unroll(self, inputs: tf.Tensor, states: list[tf.Tensor], starts: tf.Tensor) -> Any:
        episodes = tf.cumsum(tf.cast(tf.transpose(starts), tf.int32), 1)
        outputs, timelines = self.attend(tf.transpose(inputs, [1, 0, 2]), states, episodes)
        # Each step's own window, which is computed only where something reads it.
        places = tf.range(tf.shape(inputs)[0])[:, None] + np.arange(1, self.window + 1)
        of_places = tf.gather(tf.pad(episodes, [(0, 0), (self.window, 0)]), places, axis=1)
        is_own = tf.cast(of_places == episodes[..., None], outputs.dtype)[..., None]
        after = [
            tf.transpose(tf.gather(x, places, axis=1) * is_own, [1, 0, 2, 3]) for x in timelines
        ]
        return tf.transpose(outputs, [1, 0, 2]), after

    def attend(self, inputs: tf.Tensor, states: list[tf.Tensor], episodes: tf.Tensor) -> Any:
        """For `[sequence, time]` steps, whose episodes count from 0 for that of the window.

        Returns their outputs, and each state with their entries after it.
        """
        x, length = self.embedding(inputs), tf.shape(inputs)[1]
        is_real = tf.concat([states[0][..., -1], tf.ones_like(x[..., 0])], 1)
        of_keys = tf.where(is_real > 0, tf.pad(episodes, [(0, 0), (self.window, 0)]), -1)
        is_first = of_keys[:, self.window - 1 : -1] != episodes
        x += tf.cast(is_first, x.dtype)[..., None] * self.first
        ages = tf.range(length)[:, None] + self.window - tf.range(length + self.window)
        is_seen = (of_keys[:, None] == episodes[..., None]) & (ages >= 0) & (ages <= self.window)
        timelines = []
        for block, state in zip(self.blocks, states, strict=True):
            steps = tf.concat([tf.cast(state[..., :-1], x.dtype), x], 1)
            timelines.append(tf.concat([steps, tf.cast(is_real, x.dtype)[..., None]], -1))
            x = block(steps, ages, is_seen)
        return self.norm(x), timelines


class Transformer(Extension):
    """Gives the actor and the critics attention over their latest steps, as wide as an LSTM."""

    name = "transformer"
    # The window before a sequence is from older weights, and should not outweigh the sequence.
    algorithm_defaults: ClassVar = {"model.use_lstm": True, "model.max_seq_len": 64}
    Config = TransformerConfig

    @hookimpl
    def make_memory(self, config: Any) -> Any:
        own = self.config
        return TransformerCell(config.model.lstm_cell_size, own.window, own.layers, own.heads)
