"""`policy.use_subsequences`."""

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import hookrl
from hookrl.ops import random_uniform
from support import AT_ONCE, EAGER, RAW, TWO, Spy, close, make, plugin, refused, slow


class Clock(gym.Env):
    """Shows its step, and pays that. An episode has five."""

    observation_space, action_space = spaces.Box(0, 5, (1,)), TWO

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.float32([0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.t]), self.t - 1.0, False, self.t == 5, {}


THREE_STEPS = plugin("Runs", setup=lambda policy: policy.use_subsequences(3))
CONFIG = {**RAW, **AT_ONCE, "train_batch_size": 120, "num_steps_sampled_before_learning_starts": 9}


def replayed(mode, *hooks):
    """The steps, the rewards and `valid`, as `[sequence, 3]`."""
    spy = Spy(120, obs=[1], rewards=[], valid=[])
    policy = make({**CONFIG, "execution": mode}, [THREE_STEPS, *hooks, spy], env=Clock())
    hookrl.train(policy, Clock, 10)
    return (spy[name].reshape(-1, 3) for name in ("obs", "rewards", "valid"))


@pytest.mark.parametrize("mode", ["eager", slow("fused")])
def test_each_step_begins_a_run_that_stays_in_its_episode(mode):
    steps, rewards, valid = replayed(mode)
    expected = steps[:, :1] + [0, 1, 2]
    assert set(steps[:, 0]) == {0, 1, 2, 3, 4}
    close(valid, expected < 5)
    close(steps * valid, expected * valid)
    close(rewards * valid, expected * valid)


def test_relabel_draws_once_for_a_run_and_may_end_it():
    def relabel(train_batch, timeline, seed):
        drawn = random_uniform(tf.shape(timeline.times), seed)
        train_batch["rewards"] = drawn + tf.cast(timeline.sampled_times % 5, tf.float32)
        train_batch["terminateds"] = train_batch["obs"][:, 0] == 1

    steps, rewards, valid = replayed("eager", plugin(relabel=relabel))
    close(rewards, np.repeat(rewards[:, :1], 3, 1))
    close(np.floor(rewards[:, 0]), steps[:, 0])
    assert len(set(rewards[:, 0])) == 40
    lengths = dict(zip(steps[:, 0], valid.sum(1), strict=True))
    assert lengths == {0: 2, 1: 1, 2: 3, 3: 2, 4: 1}


@pytest.mark.parametrize(
    ("t", "places"),
    [([0, 1, 2, 3, 4], [0, 1, 0, 1, 2]), ([3, 4, 0, 7, 8], [0, 1, 0, 0, 1]), (None, [0] * 5)],
)
def test_a_batch_of_ones_own_is_cut_where_its_steps_do_not_follow(t, places):
    def extra_learn_fetches_fn(train_batch):
        return {"places": tf.range(len(train_batch["valid"])) % 3}

    hooks = [THREE_STEPS, plugin(extra_learn_fetches_fn=extra_learn_fetches_fn)]
    batch = dict.fromkeys(["obs", "new_obs"], np.zeros((5, 1))) | {"rewards": np.zeros(5)}
    batch |= {"actions": np.zeros(5, int), "terminateds": np.arange(5) == 1}
    fetched = make(EAGER, hooks, env=Clock()).learn_on_batch(batch | ({"t": t} if t else {}))
    assert fetched["places"].tolist() == places


def test_it_is_not_for_a_model_with_memory():
    with refused("use_subsequences, which is for models without memory"):
        make({"model.use_lstm": True}, [THREE_STEPS])
