"""The catalog's layer normalisation."""

import keras
import tensorflow as tf


class LayerNormalization(keras.layers.LayerNormalization):
    """Keras's, over the last axis, in an order whose gradient takes fewer passes over the rows."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        if not inputs.dtype == self.compute_dtype == "float32":
            return super().call(inputs)
        centred = inputs - tf.reduce_mean(inputs, -1, keepdims=True)
        variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
        return centred * tf.math.rsqrt(variance + self.epsilon) * self.gamma + self.beta
