import numpy as np
import tensorflow as tf

from hookrl.plugins.layers import BatchRenorm, SteadyDropout
from support import close


def test_batch_renorm_is_batch_norm_at_first_and_then_follows_its_running_statistics():
    layer, rows = BatchRenorm(momentum=0.5, warmup=1), tf.constant([[1.0], [5.0]])
    close(layer(rows, training=True), [[-1], [1]], atol=1e-3)
    # From 0 and 1, halfway to the batch's 3 and 4.
    close([layer.mean[0], layer.variance[0]], [1.5, 2.5])
    by_running = (rows - 1.5) / np.sqrt(2.501)
    close(layer(rows), by_running)
    with tf.GradientTape() as tape:
        tape.watch(rows)
        corrected = layer(rows, training=True)
    close(corrected, by_running)
    # The gradient is still batch norm's: a shift of all rows changes nothing.
    close(tape.gradient(corrected, rows), [[0], [0]])


def test_batch_renorm_limits_its_correction():
    layer = BatchRenorm(momentum=1.0, warmup=0)
    # The ratio 100 is cut to 3, and the shift 1000 to 5.
    close(layer(tf.constant([[900.0], [1100.0]]), training=True), [[2], [8]])


def test_dropout_keeps_the_mean_and_draws_anew():
    layer, ones = SteadyDropout(0.25), tf.ones([100, 100])
    first, second = layer(ones).numpy(), layer(ones).numpy()
    close(np.unique(first), [0, 4 / 3])
    close([np.mean(first == 0), np.mean((first == 0) & (second == 0))], [1 / 4, 1 / 16], 0.02)
