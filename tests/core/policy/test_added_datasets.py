import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import hookrl
from support import AT_ONCE, EAGER, close, make, refused, slow
from support.envs import Bandit

HEAT = spaces.Box(0, 100, (1,))
LOGS = {
    "obs": np.float32([[0], [1], [2]]),
    "new_obs": np.float32([[1], [2], [3]]),
    "actions": np.float32([[0], [50], [75]]),
    "rewards": np.float32([1, 8, 4]),
    "terminateds": np.array([0, 0, 1]),
}


class Sampler:
    def __init__(self, data, names):
        self.data, self.names, self.rows = data, names, []

    @hookrl.hookimpl
    def setup(self, policy):
        policy.add_view("before", "obs", -1)
        self.logs = policy.add_dataset(self.data)

    def keep(self, *columns):
        self.rows += np.column_stack(columns).tolist()
        return 0.0

    @hookrl.hookimpl
    def stats_fn(self, policy, seed):
        rows = self.logs.sample(64, seed)
        columns = [rows[name] for name in self.names]
        return {"kept": policy.call_python(self.keep, columns, tf.TensorSpec([]))}


@pytest.mark.parametrize("mode", [slow("fused"), "eager"])
def test_rows_have_the_policys_action_units_returns_and_views(mode):
    hook = Sampler(LOGS, ["obs", "actions", "rewards", "discounts", "new_obs", "before"])
    keys = {"gamma": 0.5, "n_step": 2, "clip_rewards": 6, "execution": mode}
    env = Bandit(HEAT, lambda action: 0)
    hookrl.train(make(AT_ONCE | keys, [hook], algorithm="ddpg", env=env), env, 1)
    expected = [[0, -1, 1 + 3, 0.25, 2, 0], [1, 0, 6 + 2, 0, 3, 0], [2, 0.5, 4, 0, 3, 1]]
    close(np.unique(hook.rows, axis=0), expected)


def test_it_needs_only_what_is_read_and_only_to_learn(tmp_path):
    env, path = Bandit(HEAT, lambda action: 0), tmp_path / "expert.npz"
    hook = Sampler(path, ["actions"])
    policy = make(EAGER | {"rollout_fragment_length": 2}, [hook], algorithm="a2c", env=env)
    assert hookrl.evaluate(policy, env, 1).returns == [0]
    with refused("Cannot read the dataset"):
        hookrl.train(policy, env, 2)
    np.savez(path, actions=LOGS["actions"])
    hookrl.train(policy, env, 2)
    close(np.unique(hook.rows), [-1, 0, 0.5])


def test_actions_are_clipped_and_change_their_units():
    space = spaces.Tuple([HEAT, spaces.Discrete(3, start=-1)])
    policy = make(EAGER, actions=space, algorithm="bc")
    amounts, choices = policy.to_policy_units(([[25.0], [120.0]], [-1, 1]))
    assert (amounts.numpy().tolist(), choices.numpy().tolist()) == ([[-0.5], [1]], [0, 2])
