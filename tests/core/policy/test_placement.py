"""Which device a policy gets. A second logical CPU stands in for the GPU."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import hookrl
from hookrl.core.envs.ids import make_env
from hookrl.core.ops import devices
from hookrl.core.ops.variables import Int32Variable
from hookrl.core.policy.assembly import device_for
from hookrl.core.policy.policy import parts_of
from hookrl.core.xla import compiling
from support import AT_ONCE, assert_same_weights, make, told, without_updates
from support.agent_envs import Signal, policy_for
from support.envs import Counter

STAND_IN = "/device:CPU:1"


@pytest.fixture
def with_gpu(monkeypatch):
    monkeypatch.setattr(devices, "has_gpu", lambda: True)
    monkeypatch.setattr(devices, "GPU", STAND_IN)


@pytest.mark.parametrize(
    ("keys", "shape", "expected"),
    [
        ({}, [4], devices.CPU),
        ({"model.fcnet_hiddens": [256, 256]}, [17], devices.CPU),
        ({"model.fcnet_hiddens": [128]}, [10, 10, 4], devices.CPU),
        ({}, [84, 84], STAND_IN),
        ({"model.fcnet_hiddens": [1024, 1024]}, [4], STAND_IN),
        ({"model.use_lstm": True, "model.lstm_cell_size": 512}, [4], STAND_IN),
        ({"num_devices": 2}, [4], STAND_IN),
        ({"device": "gpu"}, [4], STAND_IN),
        ({"device": "cpu"}, [84, 84], devices.CPU),
    ],
)
def test_auto_keeps_a_small_model_on_the_cpu(keys, shape, expected, with_gpu):
    assert device_for(hookrl.AlgorithmConfig(keys), tf.TensorSpec(shape), None) == expected


def test_a_shared_model_stays_where_it_is(with_gpu):
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(2)])
    assert device_for(hookrl.AlgorithmConfig(), tf.TensorSpec([84, 84]), model) == devices.CPU


@pytest.mark.skipif(devices.has_gpu(), reason="It needs a machine without a GPU.")
def test_a_policy_from_a_gpu_opens_without_one_and_says_so(tmp_path):
    with told("finds none"):
        policy = make({"device": "gpu"})
    policy.save(tmp_path)
    with told("finds none"):
        assert_same_weights(hookrl.load(tmp_path), policy)


def test_every_int32_keeps_its_bits_also_those_of_nans_and_denormals():
    values = np.array([[0, 1, -1, 2**31 - 1, -(2**31), 0x7F800001]], np.int32)
    variable = Int32Variable(tf.zeros([3, 6], tf.int32))

    def write_and_read(rows):
        variable.scatter_nd_update([[2]], rows)
        return variable.sparse_read([2])

    _, read = compiling.compile_by_running(write_and_read, [tf.constant(values)])
    np.testing.assert_array_equal(read, values)
    np.testing.assert_array_equal(variable.numpy()[2:], values)


@pytest.mark.slow
@pytest.mark.parametrize("env", ["CartPole-v1", "tensor/CartPole-v1"])
def test_off_the_cpu_no_program_reads_int32_or_another_device(env, with_gpu, monkeypatch, tmp_path):
    def watched(function, arguments, real=compiling.trace, **more):
        program = real(function, arguments, **more)
        if more.get("jit"):
            handles.extend(x for x in program.captured_inputs if x.dtype == tf.resource)
        return program

    def policy(device):
        return make({**AT_ONCE, "device": device}, env=make_env(env))

    expected, handles = policy("cpu"), []
    assert hookrl.train(expected, env, 40).execution == "fused"
    monkeypatch.setattr(compiling, "trace", watched)
    result = hookrl.train(policy("gpu"), env, 25, out=tmp_path)
    assert result.execution == ("fused" if "tensor" in env else "stepwise")
    resumed = hookrl.resume(tmp_path, 40).policy
    assert_same_weights(resumed, expected, atol=1e-5)
    resumed.compute_single_action(np.zeros(4))
    assert {each.device.rpartition("/")[2] for each in handles} == {STAND_IN[1:]}
    assert tf.int32 not in {each._handle_data.shape_and_type[0].dtype for each in handles}
    assert parts_of(resumed).device == STAND_IN


@without_updates
def test_a_team_on_two_devices_is_told(with_gpu):
    wanted = {"speaker": "cpu", "listener": "gpu"}
    config = {name: {"device": each, "execution": "eager"} for name, each in wanted.items()}
    team = hookrl.Team({name: policy_for(Signal, name, config[name]) for name in wanted})
    with told("on different devices", "no update yet"):
        assert hookrl.train(team, Signal, 4).steps == 4


def test_fused_execution_of_a_python_environment_is_told_that_it_needs_the_cpu(with_gpu):
    policy = make({**AT_ONCE, "device": "gpu", "execution": "fused"}, env=Counter())
    with told("Training stepwise: the callback into Python works only on a CPU"):
        assert hookrl.train(policy, Counter(), 1).execution == "stepwise"
