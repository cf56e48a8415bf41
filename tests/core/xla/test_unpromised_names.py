"""Each test fails when a name goes that TensorFlow or Keras doesn't promise, or changes its sense.

Several of these have a slower path to fall back on, so no other test would notice.
"""

import importlib
import inspect
import itertools
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from hookrl.core.xla import callback, tracing
from hookrl.core.xla.compiling import COMPILE_ERRORS, DirectCall, trace, why_not_compiled
from hookrl.core.xla.control_flow import when
from hookrl.core.xla.optimizers import Adam, name_slots
from hookrl.core.xla.passes import ModelLosses, SharedPasses, write_marks
from hookrl.core.xla.tracing import Rewritten, ops_of_hook
from hookrl.core.xla.variables import is_seed_state, variables_of
from support import close


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere, training is stepwise.")
def test_xla_can_call_python():
    assert callback.unavailable() is None


def test_a_direct_call_takes_its_shortcut_and_sees_new_values():
    call = DirectCall(lambda x: [2 * x], [np.zeros(3, np.float32)], eager=False)
    call()
    assert hasattr(call._compiled.run, "execute")
    call.arrays[0][:] = [1, 2, 3]
    close(call.values()[0], [2, 4, 6])


def test_adam_steps_as_that_of_keras_does():
    ours, theirs = keras.Variable([1.0, 2.0]), keras.Variable([1.0, 2.0])
    for optimizer, weight in ((Adam(0.1), ours), (keras.optimizers.Adam(0.1), theirs)):
        for gradient in ([1.0, -3.0], [0.5, 4.0]):
            optimizer.apply_gradients([(tf.constant(gradient), weight)])
    close(ours, theirs)
    assert ours[0] < 0.85


def test_slots_are_named_by_their_weights_even_where_those_share_a_name():
    layer = keras.layers.Dense(1)
    layer.build([None, 2])
    trained = {"kernel": layer.kernel, "a": tf.Variable([0.0] * 3), "b": tf.Variable([0.0] * 4)}
    optimizer = keras.optimizers.Adam()
    optimizer.build(list(trained.values()))
    shapes = {name: tuple(slot.shape) for name, slot in name_slots(optimizer, trained).items()}
    assert shapes == {
        "iteration": (),
        "learning_rate": (),
        **{f"{slot}/{n}": x.shape for slot in ("momentum", "velocity") for n, x in trained.items()},
    }


@pytest.mark.parametrize("kind", ["Adafactor", "RMSprop", "Nadam", "LossScaleOptimizer"])
def test_every_slot_of_any_optimizer_has_a_name_that_no_other_layer_changes(kind):
    def names():
        layer = keras.layers.Dense(3)
        layer.build([None, 2])
        inner = [keras.optimizers.Adam()] if kind == "LossScaleOptimizer" else []
        optimizer = getattr(keras.optimizers, kind)(*inner)
        optimizer.build(layer.weights)
        named = name_slots(optimizer, {"kernel": layer.kernel, "bias": layer.bias})
        assert list(map(id, named.values())) == list(map(id, optimizer.variables))
        return list(named)

    assert names() == names()


def test_a_write_is_told_from_a_read_inside_a_loop():
    read, written = tf.Variable(0.0), tf.Variable(0.0)

    def function():
        before = write_marks([read, written])
        when(tf.constant(True), lambda: written.assign_add(read + 1))
        changed.extend(np.not_equal(before, write_marks([read, written])))

    changed = []
    trace(function, [])
    assert changed == [False, True]


def test_a_pass_is_not_shared_under_a_tape_of_a_hooks_own():
    passes, model, runs = SharedPasses(), keras.layers.Identity(), itertools.count()
    assert [passes.get(model, [], False, lambda: next(runs)) for _ in range(2)] == [0, 0]
    with tf.GradientTape():
        assert passes.get(model, [], False, lambda: next(runs)) == 1


def test_an_ops_stack_keeps_the_users_line_and_leaves_the_libraries_out():
    (op,) = [
        op for op in trace(lambda x: -x, [tf.ones([])]).graph.get_operations() if op.type == "Neg"
    ]
    files = {frame.filename for frame in op.traceback.get_user_frames()}
    assert __file__ in files and inspect.getfile(trace) not in files
    importlib.import_module("hookrl._experiments.workers")  # With the modules that start workers.
    for prefix in tracing._LEFT_OUT:
        assert any(name.startswith(prefix) for name in sys.modules), prefix


def test_a_rewrite_knows_the_lines_that_it_came_from():
    def function(x):
        return x if x > 0 else -x

    line = function.__code__.co_firstlineno + 1
    assert (__file__, line) in Rewritten(function).origins().values()


def test_a_failed_compilation_names_the_op_and_the_hook():
    def function():
        with ops_of_hook("Mine.loss"):
            return tf.numpy_function(np.negative, [1.0], tf.float32)

    with pytest.raises(COMPILE_ERRORS) as caught:
        trace(function, [], jit=True)()
    assert why_not_compiled(caught.value) == "XLA cannot compile the op PyFunc in Mine.loss"


def test_a_layers_own_losses_come_before_those_of_its_weights():
    layer = keras.layers.Dense(1, kernel_initializer="ones", kernel_regularizer="l1")
    layer.activity_regularizer = keras.regularizers.L1(1.0)
    layer.build([None, 2])
    losses = ModelLosses([layer], layer.trainable_weights)
    layer(tf.constant([[3.0, 4.0]]))
    close(losses.terms(), [7, 0.02])


def test_the_variables_of_a_module_and_the_seed_of_dropout_are_found():
    module = tf.Module()
    module.b, module.a = tf.Variable(2.0), keras.layers.Dropout(0.5)
    seed, own = variables_of(module)
    assert own is module.b and is_seed_state(seed) and not is_seed_state(own)


FREEING = """
import pathlib, tensorflow as tf
from hookrl.core.xla.programs import free_programs

def code_mappings():
    return pathlib.Path("/proc/self/maps").read_text().count(" r-xp ")

free_programs()  # There is no compiler yet.
total = tf.Variable(0.0)
add = tf.function(lambda: total.assign_add(tf.exp(total)), jit_compile=True)
add()
before = code_mappings()
free_programs()
print(code_mappings() < before, round(float(add()), 2))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_programs_can_be_freed_and_one_that_is_still_used_is_compiled_again():
    """In a process of its own, as the other tests would have to compile their programs again."""
    done = subprocess.run([sys.executable, "-c", FREEING], capture_output=True, text=True)
    assert done.stdout == "True 3.72\n", done.stderr  # 1 + e.
