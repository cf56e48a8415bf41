"""The ops that XLA gets in place of the usual ones give the values of TensorFlow's own kernels."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from hypothesis import example, given, settings
from hypothesis import strategies as st

import hookrl
from hookrl.core.xla.compiling import as_one_kernel, compile_by_running, trace
from hookrl.core.xla.faster_ops import Convolutions, convolutions_in
from support import AT_ONCE, assert_same_weights, close, make
from support.envs import Bandit


def noise(*shape):
    return tf.constant(np.random.default_rng(shape).normal(size=shape), tf.float32)


def with_gradients(function):
    """Its result, and the gradients of a sum in which every element has a weight of its own."""

    def run(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            result = function(*inputs)
            total = tf.reduce_sum(result * noise(*result.shape))
        return [result, *tape.gradient(total, inputs)]

    return run


def live_ops(program):
    """The ops on which its results depend."""
    reached, waiting = set(), [tensor.op for tensor in program.outputs]
    while waiting:
        if (op := waiting.pop()) not in reached:
            reached.add(op)
            waiting += [tensor.op for tensor in op.inputs]
    return reached


def compiled_and_compared(function, *inputs):
    program, results = compile_by_running(with_gradients(function), inputs)
    for result, expected in zip(results, with_gradients(function)(*inputs), strict=True):
        assert result.shape == expected.shape
        close(result, expected, atol=1e-3)
    return live_ops(program)


PAIRS = st.tuples(st.integers(1, 4), st.integers(1, 4))


@settings(max_examples=10)
@given(spare=PAIRS, kernel=PAIRS, strides=PAIRS, padding=st.sampled_from(["VALID", "SAME"]))
@example(spare=(3, 4), kernel=(1, 2), strides=(3, 3), padding="SAME")
@example(spare=(4, 3), kernel=(4, 3), strides=(2, 2), padding="VALID")
def test_a_small_convolution_and_its_gradients_become_products(spare, kernel, strides, padding):
    images = noise(2, kernel[0] + spare[0], kernel[1] + spare[1], 3)
    ops = compiled_and_compared(
        lambda x, w: tf.nn.conv2d(x, w, strides, padding), images, noise(*kernel, 3, 5)
    )
    assert not any(op.type.startswith("Conv") for op in ops)


def test_a_large_convolution_keeps_only_its_forward_op():
    ops = compiled_and_compared(
        lambda x, w: tf.nn.conv2d(x, w, 4, "VALID"), noise(1, 45, 44, 4), noise(8, 8, 4, 32) / 16
    )
    assert [op.type for op in ops if op.type.startswith("Conv")] == ["Conv2D"]


@pytest.mark.parametrize("batch", [6, 7])
def test_a_kernels_gradient_is_summed_over_the_parts_of_a_large_batch(batch):
    images, kernel = noise(batch, 84, 84, 4) / 16, noise(8, 8, 4, 32) / 16
    ops = compiled_and_compared(lambda x, w: tf.nn.conv2d(x, w, 4, "SAME"), images, kernel)
    assert any(op.type.endswith("While") for op in ops)


def test_a_transposed_convolution_has_its_usual_values():
    def grow(x, w):
        return tf.nn.conv2d_transpose(x, w, [2, 6, 6, 5], 2, "SAME")

    compiled_and_compared(grow, noise(2, 3, 3, 4), noise(3, 3, 5, 4))


@pytest.mark.parametrize("sizes", [(128, 3, 8), (128, 8, 2), (5, 16, 7), (5, 2, 16), (2, 16, 7)])
def test_a_dense_layer_has_its_usual_gradients_and_no_transposed_left_side(sizes):
    rows, inputs, outputs = sizes
    ops = compiled_and_compared(tf.matmul, noise(rows, inputs), noise(inputs, outputs))
    assert not any(op.type == "MatMul" and op.get_attr("transpose_a") for op in ops)


def in_a_branch(function):
    return lambda x, w: tf.cond(tf.norm(x) > 0, lambda: function(x, w), lambda: -function(x, w))


def in_a_loop(function):
    def thrice(x, w):
        def add(turn, total):
            return [turn + 1, total + function(x, w)]

        first = [0, function(x, w)]
        return tf.while_loop(lambda turn, _: turn < 2, add, first, maximum_iterations=2)[1]

    return thrice


@pytest.mark.parametrize("inside", [in_a_branch, in_a_loop])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w: tf.nn.conv2d(x, w, 1, "VALID"), [(2, 5, 5, 3), (3, 3, 3, 4)]),
        (lambda x, w: tf.matmul(x, w, transpose_a=True), [(7, 2), (7, 16)]),
        (lambda x, w: tf.matmul(x, w, transpose_b=True), [(2, 7), (16, 7)]),
    ],
)
def test_a_swapped_op_has_its_usual_gradients_inside_control_flow(inside, function, shapes):
    compiled_and_compared(inside(function), *(noise(*shape) for shape in shapes))


def test_a_hooks_own_function_is_left_fit_to_run_without_xla():
    own = tf.function(lambda x: tf.matmul(x, x, transpose_a=True), autograph=False)
    compile_by_running(own, [tf.ones([3, 2])])
    close(own(tf.ones([3, 2])), [[3, 3], [3, 3]])


def test_one_kernel_runs_its_action_once_and_keeps_the_structure():
    calls = tf.Variable(0.0)
    specs = {"calls": tf.TensorSpec([]), "pair": [tf.TensorSpec([2], tf.int64)]}

    def action():
        return {"calls": calls.assign_add(1), "pair": [tf.constant([3, 4], tf.int64)]}

    _, result = compile_by_running(lambda: as_one_kernel(action, specs), [])
    assert (result["calls"], calls, result["pair"][0].numpy().tolist()) == (1, 1, [3, 4])


@pytest.mark.parametrize(
    ("layer", "side", "kind"),
    [
        (keras.layers.Dense(4), 10, Convolutions.NONE_OR_SMALL),
        (keras.layers.Conv2D(16, 3), 10, Convolutions.NONE_OR_SMALL),
        (keras.layers.Conv2D(32, 8, 4), 84, Convolutions.LARGE),
        (keras.layers.Conv2D(4, 3, groups=2), 10, Convolutions.RARE),
        (keras.layers.DepthwiseConv2D(3), 10, Convolutions.RARE),
    ],
)
def test_a_graph_is_told_by_its_hardest_convolution(layer, side, kind):
    layer.build((None, side, side, 4))
    assert convolutions_in(trace(layer, [tf.zeros([2, side, side, 4])]).graph) is kind


@pytest.mark.slow
def test_auto_fuses_a_small_image_and_learns_what_eager_execution_does():
    def trained(execution):
        env = Bandit(spaces.Discrete(2), float, spaces.Box(0, 1, (6, 7, 2), np.float32))
        policy = make({**AT_ONCE, "execution": execution, "adam_epsilon": 1e-3}, env=env)
        before = policy.get_weights()["model/0/kernel"]
        result = hookrl.train(policy, env, 6)
        assert (
            before.ndim == 4 and abs(policy.get_weights()["model/0/kernel"] - before).max() > 1e-4
        )
        return policy, result.execution

    (policy, mode), (expected, _) = trained("auto"), trained("eager")
    assert mode == "fused"
    assert_same_weights(policy, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("channels", "kernel", "strides", "padding"),
    [(3, (8, 8), (4, 4), "VALID"), (9, (3, 3), (2, 2), "SAME"), (3, (5, 4), (1, 6), "SAME")],
)
def test_a_large_convolution_of_colours_gets_more_channels(channels, kernel, strides, padding):
    images, weights = noise(1, 47, 45, channels), noise(*kernel, channels, 32) / 16
    ops = compiled_and_compared(lambda x, w: tf.nn.conv2d(x, w, strides, padding), images, weights)
    assert [op.inputs[0].shape[3] % 4 for op in ops if op.type == "Conv2D"] == [0]
