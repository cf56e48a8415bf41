import os
import signal
import threading
import traceback

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import hookrl
from hookrl import HookRLError
from hookrl.core.xla import callback
from support import (
    AT_ONCE,
    MODES,
    Spy,
    assert_same_weights,
    close,
    make,
    plugin,
    slow,
    told,
    toy_loss,
    without_updates,
)
from support.envs import Counter


class Sabotaged(Counter):
    """Passes the result of its fifth step through `change`."""

    def __init__(self, change):
        super().__init__(lengths=(100,))
        self.change = change

    def step(self, action):
        result = super().step(action)
        return self.change(result) if len(self.actions) == 5 else result


def cartpole(config=None, hooks=()):
    return make(config, hooks, env=gym.make("CartPole-v1"))


def test_the_three_modes_compute_the_same():
    config = {"num_steps_sampled_before_learning_starts": 8, "target_network_update_freq": 12}
    policies = [cartpole({**config, "execution": mode}) for mode in MODES]
    for policy in policies:
        hookrl.train(policy, "CartPole-v1", 32)
        assert (policy.global_timestep, policy.num_grad_updates) == (32, 6)
    for policy in policies[1:]:
        assert_same_weights(policies[0], policy, atol=1e-5)


@pytest.mark.slow
def test_the_bits_do_not_depend_on_how_a_run_is_cut():
    config = {"num_steps_sampled_before_learning_starts": 50, "updates_per_iteration": 3}
    whole, cut = cartpole(config), cartpole(config)
    assert hookrl.train(whole, "CartPole-v1", 500, report_every=500).execution == "fused"
    hookrl.train(cut, "CartPole-v1", 123, report_every=7)
    hookrl.evaluate(cut, "CartPole-v1", 2, explore=True)
    assert hookrl.train(cut, "CartPole-v1", 377).compile_seconds == 0
    assert_same_weights(whole, cut)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_failures_of_the_environment(mode):
    class Boom(Exception):
        pass

    def explode(result):
        raise Boom("mine")

    policy = make({**AT_ONCE, "execution": mode}, env=Counter())
    with pytest.raises(Boom, match="mine") as caught:
        hookrl.train(policy, Sabotaged(explode), 20)
    assert traceback.extract_tb(caught.tb)[-1].name == "explode"
    assert (policy.global_timestep, policy.num_grad_updates) == (4, 4)

    for change, message in [
        (lambda r: (r[0], np.nan, *r[2:]), "At step 9: The environment's reward is NaN"),
        (lambda r: (r[0] * [1, np.inf], *r[1:]), "At step 13: The environment's obs is NaN"),
        (lambda r: (r[0][:1], *r[1:]), r"has shape \(1,\), and its space needs \(2,\)"),
    ]:
        with pytest.raises(HookRLError, match=message):
            hookrl.train(policy, Sabotaged(change), 20)
        assert policy.num_grad_updates == policy.global_timestep
    assert hookrl.train(policy, Counter(), 3).metrics[-1]["skipped_updates"] == 0
    assert np.isfinite(policy.get_weights(flat=True)).all()


@pytest.mark.parametrize("mode", ["fused", slow("stepwise")])
@pytest.mark.slow
def test_ctrl_c_stops_a_long_run_and_leaves_a_policy_that_can_be_saved(mode, tmp_path):
    def interrupt(result):
        os.kill(os.getpid(), signal.SIGINT)
        threading.Event().wait(0.06)  # Longer than the time between two looks for a signal.
        return result

    policy = make({**AT_ONCE, "execution": mode}, env=Counter())
    env = Sabotaged(interrupt)
    with pytest.raises(KeyboardInterrupt):
        hookrl.train(policy, env, 10**9)
    assert policy.global_timestep == len(env.actions) == 5
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    policy.save(tmp_path)
    assert_same_weights(hookrl.load(tmp_path), policy)


@pytest.mark.slow
def test_an_environment_that_uses_the_policy_gets_an_error_and_no_deadlock():
    policy = make({"execution": "fused"}, env=Counter())
    with pytest.raises(HookRLError, match="would deadlock"):
        hookrl.train(policy, Sabotaged(lambda r: policy.compute_single_action(r[0])), 10)


@pytest.mark.slow
def test_a_hooks_python_call_that_uses_the_policy_stays_an_error():
    def stats_fn(policy):
        return {"own": policy.call_python(lambda: policy.global_timestep, [], tf.TensorSpec([]))}

    policy = make(AT_ONCE, [plugin(stats_fn=stats_fn)], env=Counter())
    with pytest.raises(HookRLError, match="would deadlock"):
        hookrl.train(policy, Counter(), 3)


@pytest.mark.slow
def test_auto_goes_on_stepwise_if_the_environment_uses_the_policy():
    class Asking(Counter):
        def step(self, action):
            answers.append(policy.compute_single_action(self.observe()))
            return super().step(action)

    answers, policy = [], make(AT_ONCE, env=Counter())
    with told("goes on stepwise, with new episodes"):
        result = hookrl.train(policy, Asking(), 10)
    assert (result.execution, result.steps, len(answers)) == ("stepwise", 10, 10)
    assert policy.global_timestep == policy.num_grad_updates == 10


@without_updates
def test_falls_back_to_stepwise_without_the_callback(monkeypatch):
    monkeypatch.setattr(callback, "_GLOBAL", "no_such_symbol")
    monkeypatch.setattr(callback, "unavailable", callback.unavailable.__wrapped__)
    result = hookrl.train(make(env=Counter()), Counter(), 2)
    assert (result.execution, result.steps) == ("stepwise", 2)
    assert "lacks the XLA callback" in result.execution_reason


@pytest.mark.slow
def test_an_op_that_xla_lacks_makes_auto_fall_back_and_name_the_hook():
    def extra_loss(model):
        value = tf.numpy_function(lambda: np.float32(1000), [], tf.float32)
        return toy_loss(model, tf.ensure_shape(value, []))

    hooks = [plugin("Numpy", extra_loss=extra_loss)]
    result = hookrl.train(make(AT_ONCE, hooks, env=Counter()), Counter(), 2)
    assert result.execution == "stepwise" and result.metrics[-1]["loss"] >= 1000
    assert "PyFunc in Numpy.extra_loss" in result.execution_reason
    with pytest.raises(HookRLError, match=r"cannot be fused.*Numpy\.extra_loss"):
        hookrl.train(make({"execution": "fused"}, hooks, env=Counter()), Counter(), 2)


def test_no_transition_spans_two_episodes_in_any_autoreset_mode():
    spy = Spy(256, obs=[2], new_obs=[2], rewards=[])
    policy = make({**AT_ONCE, "train_batch_size": 256}, [spy], env=Counter())
    for mode in AutoresetMode:
        envs = SyncVectorEnv([Counter, lambda: Counter((2, 4), 100)], autoreset_mode=mode)
        before = policy.global_timestep
        hookrl.train(policy, envs, 40)
        assert policy.global_timestep - before == sum(len(env.actions) for env in envs.envs)
        close(spy["new_obs"] - spy["obs"], np.tile([0, 1], (256, 1)))
        close(spy["rewards"], spy["new_obs"][:, 1])


@without_updates
@pytest.mark.slow
def test_trains_on_a_native_vector_env_and_in_processes():
    policy = cartpole({"num_envs": 2, "gym_env_vectorize_mode": "async"})
    assert hookrl.train(policy, "CartPole-v1", 200).metrics[-1]["episodes"] > 2
    last = hookrl.train(cartpole(), gym.make_vec("CartPole-v1", 3), 300).metrics[-1]
    assert last["episode_return_mean"] == last["episode_len_mean"] > 8


@pytest.mark.slow
def test_an_environment_may_reuse_its_arrays():
    class Reusing(Counter):
        shared = np.zeros(2, np.float32)

        def observe(self):
            self.shared[:] = super().observe()
            return self.shared

    spy = Spy(32, obs=[2], new_obs=[2])
    hookrl.train(make(AT_ONCE, [spy], env=Reusing()), Reusing(), 20)
    close(spy["new_obs"] - spy["obs"], np.tile([0, 1], (32, 1)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:lr_schedule is 0")
def test_weights_stop_changing_when_the_learning_rate_reaches_zero():
    snapshots = {}

    def on_train_result(policy, result):
        snapshots[result["timestep"]] = policy.model.get_weights()[0]

    schedule = {"lr_schedule": [[0, 1e-3], [1000, 0.0]]}
    policy = cartpole({**AT_ONCE, **schedule}, [plugin(on_train_result=on_train_result)])
    hookrl.train(policy, "CartPole-v1", 1200, report_every=100)
    assert (snapshots[900] != snapshots[1000]).any() and (snapshots[1000] == snapshots[1200]).all()


@pytest.mark.parametrize(
    ("config", "env", "message"),
    [
        ({}, "CartPol-v1", "Did you mean CartPole-v1"),
        ({}, "CartPole-v9", "Did you mean CartPole-v1"),
        ({}, "Acrobot-v1", "observation space is"),
        ({}, 3, "env must be an id"),
        ({"num_envs": 4}, gym.make("CartPole-v1"), "num_envs is 4"),
        (
            {"replay_buffer_config.capacity": 1e12},
            "CartPole-v1",
            "GB.*replay_buffer_config.capacity",
        ),
    ],
)
def test_refusals(config, env, message):
    with pytest.raises(HookRLError, match=message):
        hookrl.train(cartpole(config), env, 1)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_evaluation_does_not_favour_short_episodes_and_changes_nothing(mode):
    policy = make(env=Counter())
    envs = SyncVectorEnv([lambda: Counter((1,)), lambda: Counter((4,))], autoreset_mode=mode)
    result = hookrl.evaluate(policy, envs, 5, explore=True)
    assert (result.lengths, result.returns) == ([1, 4, 1, 4, 1], [1, 10, 1, 10, 1])
    assert (result.mean_return, policy.global_timestep) == (4.6, 0)
