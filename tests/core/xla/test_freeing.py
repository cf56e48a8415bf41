"""A process can go on compiling for ever."""

import subprocess
import sys
import threading

import pytest
import tensorflow as tf

import hookrl
from hookrl.core.xla import programs
from hookrl.core.xla.compiling import Compiled, compile_by_running

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The limit is that of Linux.")

MANY = """
import pathlib, gymnasium, numpy as np, hookrl

env = gymnasium.make("CartPole-v1")

def trained(width, policy=None):
    config = {"seed": 0, "model.fcnet_hiddens": [width]}
    config["num_steps_sampled_before_learning_starts"] = 10
    spaces = env.observation_space, env.action_space
    policy = policy or hookrl.get_policy("simple_q")(*spaces, config)
    return hookrl.train(policy, "CartPole-v1", 40).policy

expected, kept, counts = trained(4, trained(4)).get_weights(flat=True), trained(4), []
for width in range(5, 29):
    trained(width)
    counts.append(pathlib.Path("/proc/self/maps").read_text().count("\\n"))
assert np.array_equal(trained(4, kept).get_weights(flat=True), expected)
each = np.median(np.diff(counts))
assert each > 50 and max(counts[-8:]) < max(counts[:8]) + 3 * each, counts
"""


@pytest.mark.slow
def test_dropped_policies_leave_no_mappings_and_a_live_one_trains_on():
    done = subprocess.run([sys.executable, "-c", MANY], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.fixture
def freed(monkeypatch):
    """Notes each freeing and does none, or the other tests would compile their programs again."""
    calls = []
    monkeypatch.setattr(programs, "_destroy_compiler", lambda: calls.append(True))
    monkeypatch.setattr(programs, "_programs", [])
    return calls


def test_nothing_is_freed_from_inside_a_graph(freed):
    inside = tf.function(lambda: tf.numpy_function(programs.free_programs, [], tf.bool))
    assert not inside() and not freed
    assert programs.free_programs() and freed


def test_nothing_is_freed_while_another_thread_may_run_a_program(freed):
    program = Compiled(tf.negative, eager=False, jit=True)
    has_run, may_end = threading.Event(), threading.Event()
    program(tf.constant(1.0))

    def serve():
        program(tf.constant(1.0))
        has_run.set()
        may_end.wait()

    (thread := threading.Thread(target=serve, daemon=True)).start()
    has_run.wait()
    while_serving = programs.free_programs()
    may_end.set()
    thread.join()
    assert not while_serving and programs.free_programs() and len(freed) == 1


def test_a_process_in_which_freeing_makes_no_room_is_refused(freed, tmp_path, monkeypatch):
    (tmp_path / "limit").write_text("3100\n")
    monkeypatch.setattr(programs, "_MOST_MAPPINGS", tmp_path / "limit")
    with pytest.raises(hookrl.HookRLError, match=r"all of its 3,100 memory mappings.*processes"):
        compile_by_running(tf.negative, [tf.constant(1.0)])
    assert freed
