"""Updates on the two logical CPUs that conftest makes."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import hookrl
from hookrl import HookRLError
from support import AT_ONCE, assert_same_weights, close, make, plugin, random_batch
from support.envs import Bandit

LSTM = {"model.use_lstm": True, "model.lstm_cell_size": 4, "model.max_seq_len": 4}


def on_one_and_two(algorithm, config=None, hooks=()):
    config = {"grad_clip": None, "adam_epsilon": 1e-3, **(config or {})}
    return [make({**config, "num_devices": n}, hooks, algorithm=algorithm) for n in (1, 2)]


def ppo_batch(policy, seq_lens):
    rng, rows = np.random.default_rng(1), sum(seq_lens)
    columns = {name: rng.normal(size=rows) for name in ("advantages", "value_targets")}
    state = [rng.normal(size=(len(seq_lens), 4)) for _ in policy.get_initial_state()]
    columns.update(action_logp=np.full(rows, -0.7), state_in=state, seq_lens=seq_lens)
    return {**random_batch(policy, rows), **columns, "terminateds": np.zeros(rows, bool)}


def assert_same_gradients(policies, batch):
    (grads, info), (shared, shared_info) = (each.compute_gradients(batch) for each in policies)
    assert max(np.abs(gradient).max() for gradient in grads) > 0.01
    for one, other in zip(grads, shared, strict=True):
        np.testing.assert_allclose(other, one, rtol=0, atol=1e-5)
    for name, value in info["learner_stats"].items():
        close(shared_info["learner_stats"][name], value)
    return info, shared_info


def test_gradients_of_dqn_equal_those_on_one_device():
    policies = on_one_and_two("dqn")
    info, shared = assert_same_gradients(policies, random_batch(policies[0], 8))
    close(shared["td_error"], info["td_error"])


@pytest.mark.slow
def test_gradients_of_recurrent_ppo_equal_those_on_one_device():
    # The first device gets 4 + 3 valid steps and the second 1 + 2, with other advantages.
    policies = on_one_and_two("ppo", LSTM)
    assert_same_gradients(policies, ppo_batch(policies[0], [4, 1, 3, 2]))


@pytest.mark.parametrize("execution", ["auto", "eager"])
def test_each_shard_has_its_own_device_rows_and_seed(execution):
    def extra_loss(train_batch, outputs, seed):
        rewards = train_batch["rewards"]
        device = float(tf.identity(rewards).device[-1])
        outputs["seen"] = tf.stack([rewards, 0 * rewards + device], 1)
        outputs["drawn"] = hookrl.ops.random_uniform(tf.shape(rewards), seed)
        outputs["shard_mean"] = tf.reduce_mean(rewards)

    def fetches(outputs):
        return {name: outputs[name] for name in ("seen", "drawn", "shard_mean")}

    def on_shards(train_batch, outputs, seed):
        if not tf.distribute.has_strategy():  # The dummy pass.
            outputs.update(seen=0.0, drawn=0.0, shard_mean=0.0)
        else:
            extra_loss(train_batch, outputs, seed)

    hooks = [plugin(extra_loss=on_shards, extra_learn_fetches_fn=fetches)]
    policy = make({"num_devices": 2, "execution": execution}, hooks)
    info = policy.learn_on_batch({**random_batch(policy, 4), "rewards": [1, 2, 3, 6]})
    assert info["seen"].tolist() == [[1, 0], [2, 1], [3, 0], [6, 1]]
    assert len(set(info["drawn"])) == 4 and info["shard_mean"] == 3


@pytest.mark.slow
def test_slices_of_a_loaded_recurrent_batch():
    policies = on_one_and_two("ppo", LSTM)
    batch = ppo_batch(policies[0], [4, 1, 3, 2, 4, 4])
    for policy in policies:
        assert policy.load_batch_into_buffer(batch) == 24
        policy.learn_on_loaded_batch(8, size=16)
        policy.learn_on_loaded_batch(0, size=8)
    assert_same_weights(*policies, atol=1e-5)
    with pytest.raises(HookRLError, match="no multiple of 8, as num_devices"):
        policies[1].learn_on_loaded_batch(4, size=4)


def test_what_cannot_be_shared_is_refused(tmp_path):
    env = Bandit(spaces.Discrete(2), float)
    policy = make({"num_devices": 2, "train_batch_size": 33}, env=env)
    with pytest.raises(
        HookRLError, match=r"train_batch_size has 33 .* num_devices needs. Use 32 or 34"
    ):
        hookrl.train(policy, env, 1)
    with pytest.raises(HookRLError, match="Use 4 or 6"):
        policy.load_batch_into_buffer(random_batch(policy, 5))
    with pytest.raises(HookRLError, match="cannot be fused: an XLA program runs on one device"):
        hookrl.train(make({"num_devices": 2, "execution": "fused"}, env=env), env, 1)
    # A policy from a larger machine still opens and acts.
    make({"num_devices": 8}, env=env).save(tmp_path)
    policy = hookrl.load(tmp_path)
    assert len(hookrl.evaluate(policy, env, 2).returns) == 2
    with pytest.raises(HookRLError, match="num_devices is 8, and TensorFlow has 2"):
        hookrl.train(policy, env, 1)


@pytest.mark.slow
def test_sac_learns_on_two_devices():
    env = Bandit(spaces.Box(2, 10, (1,)), lambda action: -abs(action[0] - 8))
    config = {**AT_ONCE, "num_devices": 2, "lr": 0.01, "train_batch_size": 32}
    config.update({"model.fcnet_hiddens": [32], "exploration_config.random_timesteps": 100})
    policy = make(config, algorithm="sac", env=env)
    assert hookrl.train(policy, env, 800).execution == "stepwise"
    assert hookrl.evaluate(policy, env, 10).mean_return > -0.5  # The middle of the range earns -2.


@pytest.mark.slow
def test_the_command_line_splits_the_cpu_itself():
    flags = ["--steps", "2048", "--set", "num_devices=4", "--json"]
    command = [sys.executable, "-m", "hookrl", "train", "ppo", "CartPole-v1", *flags]
    result = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert result["num_grad_updates"] == 160
