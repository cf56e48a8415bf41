"""The defaults that follow the length of a run."""

import gymnasium as gym
import keras
import pytest

import hookrl
from support import assert_same_weights, close, make, plugin
from support.inside import store_of

CARTPOLE = "tensor/CartPole-v1"
SPARSE = {"lr": 1e-3, "lr_decay": 0.5, "rollout_fragment_length": 2000}


def cartpole_policy(config, hooks=()):
    return make(config, hooks, env=gym.make("CartPole-v1"))


def rates(policy, steps, **more):
    metrics = hookrl.train(policy, CARTPOLE, steps, report_every=2000, **more).metrics
    return [row["cur_lr"] for row in metrics]


@pytest.mark.slow
def test_each_long_call_ends_with_a_falling_rate_and_a_short_one_does_not():
    policy = cartpole_policy(SPARSE)
    # The last two iterations begin with 4,000 and 2,000 of the last 6,000 steps left.
    falling = [1e-3] * 4 + [1e-3 * 4 / 6, 1e-3 * 2 / 6]
    for steps, expected in [(12_000, falling), (10_000, [1e-3] * 5), (12_000, falling)]:
        close(rates(policy, steps), expected, 1e-9)
    batch = hookrl.collect(policy, "CartPole-v1", 1)
    close(policy.learn_on_batch(batch)["learner_stats"]["cur_lr"], 1e-3, 1e-9)


@pytest.mark.slow
def test_a_call_that_is_stopped_and_resumed_keeps_its_course(tmp_path):
    def on_train_result(policy, result):
        if result["timestep"] == 12_000:
            policy.request_stop()

    whole = cartpole_policy(SPARSE)
    stopped = cartpole_policy(SPARSE, [plugin(on_train_result=on_train_result)])
    for policy, more in ((whole, {}), (stopped, {"out": tmp_path, "eval_every": 0})):
        for steps in (4000, 12_000):
            rates(policy, steps, **more)
    resumed = hookrl.resume(tmp_path, hooks=[plugin(on_train_result=on_train_result)]).policy
    assert (stopped.global_timestep, resumed.global_timestep) == (12_000, 16_000)
    assert_same_weights(resumed, whole)


@pytest.mark.slow
@pytest.mark.parametrize("own", ["lr_schedule", "optimizer"])
def test_a_rate_of_ones_own_is_left_alone(own):
    hooks = [plugin(optimizer=lambda: keras.optimizers.SGD(0.01))] if own == "optimizer" else []
    config = {"rollout_fragment_length": 2000, **({} if hooks else {"lr_schedule": 0.01})}
    policy = make(config, hooks, env=cartpole_policy({}), algorithm="dqn")
    close(rates(policy, 12_000), [0.01] * 6, 1e-9)


@pytest.mark.slow
def test_exploration_and_replay_are_made_for_the_first_call_also_after_a_resume(tmp_path):
    config = {**SPARSE, "exploration_config.epsilon_timesteps": None}
    config |= {"replay_buffer_config.capacity": None, "exploration_config.final_epsilon": 0}
    stop = plugin(on_train_result=lambda policy: policy.request_stop())
    policy = cartpole_policy(config, [stop])
    first = hookrl.train(policy, CARTPOLE, 200_000, out=tmp_path, report_every=2000, eval_every=0)
    second = hookrl.resume(tmp_path, 400_000, hooks=[stop])
    close([each.metrics[-1]["cur_epsilon"] for each in (first, second)], [0.96, 0.92])
    assert store_of(policy).capacity == store_of(second.policy).capacity == 200_000
