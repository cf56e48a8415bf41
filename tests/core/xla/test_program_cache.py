"""A second start takes its program from the cache, and is none the worse for it."""

import functools
import os
import subprocess
import sys

import pytest
import tensorflow as tf

from hookrl.core.ops.run_time import run_time_number
from hookrl.core.xla.compiling import compile_by_running
from hookrl.core.xla.control_flow import when

SCRIPT = """
import sys, gymnasium, tensorflow, hookrl

other = int(sys.argv[1])
config = {
    "seed": other,
    "lr_schedule": [[0, 1e-3 / (1 + other)], [500 + other, 1e-4]],
    "gamma": 0.9 + other / 100,
    "tau": 0.5 + other / 10,
    "grad_clip": 1 + other,
    "target_network_update_freq": 10 + other,
    "num_steps_sampled_before_learning_starts": 20 + other,
    "exploration_config.epsilon_timesteps": 50 + other,
    "model.fcnet_hiddens": [8],
    "execution": sys.argv[2],
}
env = gymnasium.make("CartPole-v1")
policy = hookrl.get_policy("simple_q")(env.observation_space, env.action_space, config)
print(hookrl.train(policy, env, 100).execution, policy.get_weights(flat=True).tobytes().hex())
# A program that was compiled once more, after its first call, would have been left here.
assert not tensorflow.io.gfile.glob("ram://hookrl/*.pb")
"""


def start(mode, other, cache, **flags):
    env = {n: x for n, x in os.environ.items() if "XLA_FLAGS" not in n}
    env |= {"HOOKRL_CACHE": str(cache), **flags}
    command = [sys.executable, "-c", SCRIPT, str(other), mode]
    return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout


def test_numbers_are_inputs_inside_loops_too_and_leave_the_graph_the_same():
    total = tf.Variable(0, dtype=tf.int64)

    def compiled(first, second):
        def function():
            when(total >= 0, lambda: total.assign(run_time_number(first, tf.int64)))
            return total + run_time_number(second, tf.int64)

        program, result = compile_by_running(function, [])
        constants = [op for op in program.graph.get_operations() if op.type == "Const"]
        return int(result), [str(op.get_attr("value")) for op in constants]

    (one, graph), (other, other_graph) = compiled(2**40 + 1, 3), compiled(5, 5)
    assert (one, other) == (2**40 + 4, 10) and graph == other_graph
    assert compiled(2**60 + 1, 0)[0] == 2**60 + 1


def test_a_hooks_own_function_keeps_its_numbers_for_the_next_program():
    own = tf.function(lambda: run_time_number(7.0), autograph=False)
    for first in (1.0, 2.0):
        _, result = compile_by_running(lambda x=first: run_time_number(x) + own(), [])
        assert result == first + 7


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere, training may be stepwise.")
@pytest.mark.parametrize(("mode", "programs"), [("fused", 1), ("stepwise", 3)])
def test_another_seed_is_served_and_a_damaged_cache_changes_nothing(mode, programs, tmp_path):
    run = functools.partial(start, mode)

    def entries():
        return {path.name: path.stat().st_ino for path in tmp_path.iterdir()}

    expected = run(1, "off")
    assert expected.startswith(mode) and run(0, tmp_path) != expected
    stored = entries()
    # An entry is written anew whenever XLA has had to compile.
    assert run(1, tmp_path) == expected and entries() == stored and len(stored) == programs
    entry = min(tmp_path.iterdir())
    entry.write_bytes(entry.read_bytes()[:1000])
    assert run(1, tmp_path) == expected and entry.stat().st_size > 1000
    assert run(1, entry / "not a folder") == expected


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere, training may be stepwise.")
def test_a_program_that_was_compiled_under_other_flags_is_not_served(tmp_path):
    cache, file = tmp_path / "cache", tmp_path / "flags"
    start("fused", 0, cache, XLA_FLAGS="--xla_cpu_max_isa=SSE4_2")
    assert start("fused", 0, cache) == start("fused", 0, "off")
    for flag in ("--xla_cpu_max_isa=AVX", "--xla_cpu_max_isa=AVX2"):
        file.write_text(flag)
        start("fused", 0, cache, XLA_FLAGS=str(file))
    assert len(list(cache.iterdir())) == 4
