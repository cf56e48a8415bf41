"""What `make test-gpu` checks. Without a GPU they run on the CPU, which tests the tests."""

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import hookrl
from hookrl.core.ops.devices import has_gpu
from hookrl.core.xla import compiling
from support import BOX, assert_same_weights, make
from support.envs import Bandit

DEVICE = "gpu" if has_gpu() else "cpu"
IMAGE = spaces.Box(0, 255, (64, 64, 1), np.uint8)
QUICK = {"device": DEVICE, "num_steps_sampled_before_learning_starts": 32, "lr": 3e-3}
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def everything_must_compile(monkeypatch):
    """A variable that XLA cannot read would else only make training slow."""
    monkeypatch.setattr(compiling, "COMPILE_ERRORS", ())


@pytest.mark.parametrize("space", [BOX, IMAGE])
def test_it_learns_and_its_export_acts_alike_on_the_cpu(space, tmp_path):
    env = Bandit(spaces.Discrete(3), lambda action: float(action == 2), space)
    policy = make(QUICK, env=env)
    assert all(DEVICE.upper() in each.handle.device for each in policy.model.weights)
    hookrl.train(policy, env, 600)
    assert hookrl.evaluate(policy, env, episodes=5).mean_return == 1
    policy.export(tmp_path / "model")
    with tf.device("CPU:0"):
        loaded = tf.saved_model.load(str(tmp_path / "model"))
        action = loaded.signatures["serving_default"](obs=env.reset(seed=0)[0][None])["action"]
    assert action.numpy().tolist() == [2]


@pytest.mark.parametrize("env", ["CartPole-v1", "tensor/CartPole-v1"])
def test_a_resumed_run_is_the_run_that_never_stopped(env, tmp_path):
    whole, half = (make(QUICK, env=gym.make("CartPole-v1")) for _ in range(2))
    hookrl.train(whole, env, 200)
    hookrl.train(half, env, 90, out=tmp_path)
    assert_same_weights(hookrl.resume(tmp_path, 200).policy, whole, atol=1e-4)


@pytest.mark.skipif(not has_gpu(), reason="It needs a GPU.")
def test_auto_fuses_a_small_model_on_the_cpu_and_gives_images_to_the_gpu():
    small = make({"num_steps_sampled_before_learning_starts": 0}, env=gym.make("CartPole-v1"))
    assert hookrl.train(small, "CartPole-v1", 8).execution == "fused"
    assert "GPU" in make(obs=IMAGE).model.weights[0].handle.device
