import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import hookrl
from support import AT_ONCE, EAGER, RAW, close, make, reference
from support.envs import Bandit, Counter


@pytest.mark.parametrize("execution", ["auto", "eager"])
@pytest.mark.parametrize("case", reference("simple_q"))
def test_matches_rllib(case, execution):
    policy = hookrl.get_policy("simple_q")(
        spaces.Box(-np.inf, np.inf, (case["obs_dim"],)),
        spaces.Discrete(case["num_actions"]),
        {**case["config"], **RAW, "execution": execution},
    )
    policy.model.set_weights([np.array(w) for w in case["weights"]])
    policy.target_model.set_weights([np.array(w) for w in case["target_weights"]])
    close(policy.compute_actions(case["batch"]["obs"])[2]["q_values"], case["q_values"])
    grads, info = policy.compute_gradients(case["batch"])
    close(info["learner_stats"]["loss"], case["loss"])
    close(info["td_error"], case["td_error"])
    for gradient, expected in zip(grads, case["gradients"], strict=True):
        close(gradient, expected)
    close(policy.learn_on_batch(case["batch"])["td_error"], case["td_error"])


def test_truncation_bootstraps_from_the_final_observation():
    class Forever(gym.Env):
        observation_space, action_space = spaces.Discrete(1), spaces.Discrete(1)

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 0, 1.0, False, False, {}

    env = gym.wrappers.TimeLimit(Forever(), 5)
    policy = make({**AT_ONCE, "gamma": 0.9, "lr": 0.01, "target_network_update_freq": 20}, env=env)
    hookrl.train(policy, env, 4000)
    close(policy.compute_single_action(0)[2]["q_values"], [10], atol=0.05)


@pytest.mark.slow
def test_learns_the_best_of_actions_that_start_below_zero():
    space = spaces.Discrete(3, start=-1)
    env = Bandit(space, lambda action: action == -1, observation_space=space)
    policy = make({**AT_ONCE, "lr": 0.01}, env=env)
    hookrl.train(policy, env, 600)
    assert set(env.actions) == {-1, 0, 1}
    assert policy.compute_actions([-1, 0, 1], explore=False)[0].tolist() == [-1, -1, -1]


def test_hard_target_updates_come_at_their_period():
    policy = make({**AT_ONCE, **EAGER, "target_network_update_freq": 10}, env=Counter())
    start = policy.model.get_weights()[0]
    hookrl.train(policy, Counter, 9)
    np.testing.assert_array_equal(policy.target_model.get_weights()[0], start)
    hookrl.train(policy, Counter, 1)
    np.testing.assert_array_equal(
        policy.target_model.get_weights()[0], policy.model.get_weights()[0]
    )
    assert not np.allclose(policy.model.get_weights()[0], start)


def test_tau_moves_the_target_after_each_update():
    policy = make(
        {**AT_ONCE, **EAGER, "target_network_update_freq": 0, "tau": 0.25, "lr": 0.1}, env=Counter()
    )
    start = policy.model.get_weights()[-1]
    hookrl.train(policy, Counter, 1)
    moved = policy.model.get_weights()[-1]
    close(policy.target_model.get_weights()[-1], 0.75 * start + 0.25 * moved)
    policy.update_target(1.0)
    close(policy.target_model.get_weights()[-1], moved)
