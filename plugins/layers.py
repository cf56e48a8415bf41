"""Layers that give the same numbers in every execution mode, for `crossq` and `droq`."""

from typing import Any

import keras
import tensorflow as tf

from hookrl.ops import random_uniform


class BatchRenorm(keras.layers.Layer):
    """Batch renormalisation (Ioffe 2017). For its first `warmup` batches it is plain batch norm."""

    EPSILON, MOST_RATIO, MOST_SHIFT = 1e-3, 3.0, 5.0

    def __init__(self, momentum: float, warmup: int, first_scale: float = 1.0, **base: Any) -> None:
        super().__init__(**base)
        self.momentum, self.warmup, self.first_scale = momentum, warmup, first_scale

    def build(self, input_shape: Any) -> None:
        shape = input_shape[-1:]
        self.scale = self.add_weight(
            shape, keras.initializers.Constant(self.first_scale), name="scale"
        )
        self.offset = self.add_weight(shape, "zeros", name="offset")
        self.mean = self.add_weight(shape, "zeros", trainable=False, name="mean")
        self.variance = self.add_weight(shape, "ones", trainable=False, name="variance")
        self.batches = self.add_weight((), "zeros", trainable=False, name="batches")

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        running_mean = tf.convert_to_tensor(self.mean)
        running_std = tf.sqrt(self.variance + self.EPSILON)
        if not training:
            return self.scale * (x - running_mean) / running_std + self.offset
        mean, variance = tf.nn.moments(x, [0])
        std = tf.sqrt(variance + self.EPSILON)
        is_warm = self.batches >= self.warmup
        ratio = tf.clip_by_value(std / running_std, 1 / self.MOST_RATIO, self.MOST_RATIO)
        shift = tf.clip_by_value(
            (mean - running_mean) / running_std, -self.MOST_SHIFT, self.MOST_SHIFT
        )
        ratio = tf.stop_gradient(tf.where(is_warm, ratio, 1.0))
        shift = tf.stop_gradient(tf.where(is_warm, shift, 0.0))
        self.mean.assign_add((1 - self.momentum) * (mean - running_mean))
        self.variance.assign_add((1 - self.momentum) * (variance - self.variance))
        self.batches.assign_add(1.0)
        return self.scale * ((x - mean) / std * ratio + shift) + self.offset


class SteadyDropout(keras.layers.Layer):
    """Dropout that is always on, as it is in every pass through a critic of DroQ."""

    def __init__(self, rate: float, **base: Any) -> None:
        super().__init__(**base)
        self.rate, self.seeds = rate, keras.random.SeedGenerator()

    def call(self, x: tf.Tensor) -> tf.Tensor:
        drawn = random_uniform(tf.shape(x), tf.cast(self.seeds.next(), tf.int32))
        return x * tf.cast(drawn >= self.rate, x.dtype) / (1 - self.rate)
