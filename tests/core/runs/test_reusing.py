"""A policy that starts over with another seed gives what a new one would."""

import functools

import numpy as np
import pytest

import hookrl
from hookrl.core.runs.reusing import start_over
from support import AT_ONCE, assert_same_weights, make, plugin, slow
from support.agent_envs import Drifters, team_for, team_weights
from support.envs import Counter
from support.inside import session_of

REPLAY = {**AT_ONCE, "train_batch_size": 8}
ROLLOUTS = {"num_envs": 2, "rollout_fragment_length": 8}
CASES = {
    "simple_q": ("CartPole-v1", REPLAY, []),
    "dqn": ("tensor/CartPole-v1", {**REPLAY, "replay_buffer_config.prioritized_replay": True}, []),
    "ppo": ("Pendulum-v1", {**ROLLOUTS, "model.use_lstm": True, "model.max_seq_len": 4}, []),
    "a2c": ("CartPole-v1", {**ROLLOUTS, "execution": "stepwise"}, ["rnd"]),
    "crossq": ("Pendulum-v1", {**REPLAY, "critic_hiddens": [8]}, []),
    "team": (Drifters, REPLAY, ["qmix"]),
}


def built(name, seed):
    import gymnasium as gym

    env, config, hooks = CASES[name]
    if name == "team":
        return team_for(env, {**config, "seed": seed}, hooks)
    env = gym.make(env.removeprefix("tensor/"))
    return make({**config, "seed": seed}, hooks, algorithm=name, env=env)


@pytest.mark.parametrize("name", [x if x == "simple_q" else slow(x) for x in CASES])
@pytest.mark.slow
def test_it_gives_the_weights_and_the_metrics_of_a_new_policy_without_compiling(name):
    train = functools.partial(hookrl.train, env=CASES[name][0], steps=50, eval_every=25)
    used, fresh = built(name, 1), built(name, 2)
    train(used)
    program = session_of(used).program
    assert start_over(used, fresh)
    results = [train(each).metrics for each in (used, fresh)]
    assert session_of(used).program is program
    assert_same_weights(team_weights(used), team_weights(fresh))
    np.testing.assert_equal(*([{**row, "steps_per_second": 0} for row in x] for x in results))


def draws_a_constant():
    def extra_loss(policy, outputs):
        return outputs["td_error"][0] * np.random.default_rng(policy.config.seed).random()

    return plugin(extra_loss=extra_loss)


@pytest.mark.slow
@pytest.mark.parametrize("hook", [draws_a_constant, lambda: plugin(on_train_end=lambda: None)])
def test_a_policy_with_more_than_variables_does_not_start_over(hook):
    used, fresh = (make({**REPLAY, "seed": seed}, [hook()], env=Counter()) for seed in (1, 2))
    hookrl.train(used, Counter, 4)
    assert not start_over(used, fresh)
