"""A growing return scale does not raise the values that target networks give."""

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import hookrl
from support import close, make, plugin

UNIT = spaces.Box(-1, 1, (1,))
OBS = np.float32([[-1], [1]] * 16)
# The scale moves as fast as it can, and the weights don't.
STILL = {"execution": "eager", "lr": 0.01, "normalize_rewards": True, "observation_filter": "auto"}
NO_STEP = plugin(apply_gradients_fn=lambda: True)


def paying(reward, actions):
    ends = np.ones(len(OBS), bool)
    rewards = np.full(len(OBS), reward)
    return {"obs": OBS, "new_obs": OBS, "actions": actions, "rewards": rewards, "terminateds": ends}


def grow(policy, reward=1000):
    """Returns the scale after eight more updates."""
    actions = np.zeros((len(OBS), *policy.action_space.shape), policy.action_space.dtype)
    for _ in range(8):
        policy.learn_on_batch(paying(reward, actions))
    return float(policy.return_scale)


def line():
    return keras.Sequential([keras.Input([1]), keras.layers.Dense(2, kernel_initializer="ones")])


@pytest.mark.parametrize("is_own", [False, True])
def test_a_targets_values_move_only_when_it_does_and_by_its_share(is_own, tmp_path):
    hooks = [NO_STEP, *[plugin(make_model=line)] * is_own]
    policy = make({**STILL, "observation_filter": "MeanStdFilter"}, hooks, UNIT)
    old = grow(policy, 100)
    policy.update_target(1.0)
    first = policy.model(OBS).numpy()
    ratio = grow(policy) / old
    assert old == 25 and ratio > 1.4 and np.abs(first).max() > 0.01
    close(policy.model(OBS), ratio * first, 1e-3)
    close(policy.target_model(OBS), first, 1e-3)
    policy.update_target(0.25)
    policy.save(tmp_path)
    copy = make(policy.config.to_dict(), hooks, UNIT)
    copy.set_weights(policy.get_weights())
    for each in (policy, copy, hookrl.load(tmp_path, hooks)):
        close(each.target_model(OBS), (0.75 + 0.25 * ratio) * first, 1e-3)
    hookrl.ops.update_target_network(policy.model, policy.target_model)
    close(policy.target_model(OBS), ratio * first, 1e-3)


def test_a_warm_start_gives_the_target_the_scale_of_the_copied_model():
    ours, theirs = (make(STILL, [NO_STEP], UNIT) for _ in range(2))
    grow(ours, 4)
    ours.update_target(1.0)
    grow(theirs, 100)
    ours.warm_start(theirs)
    assert float(ours.return_scale_of(ours.target_model)) == 25


def test_each_target_of_a_chain_has_the_scale_of_its_own_weights():
    def setup(policy):
        first = policy.track("first", line(), target_of=policy.model)
        policy.track("second", line(), target_of=first)

    def stats_fn(policy, train_batch):
        outputs = policy.forward(train_batch, policy.tracked["second"])
        return {"second": outputs["action_dist_inputs"][1, 0]}

    hooks = [NO_STEP, plugin(make_model=line, setup=setup, stats_fn=stats_fn)]
    policy, scales = make({**STILL, "observation_filter": "MeanStdFilter"}, hooks, UNIT), []
    for reward in (100, 1000, 1000):
        scales.insert(0, grow(policy, reward))
        policy.update_target(1.0)
    models = policy.model, *policy.tracked.values()
    close([policy.return_scale_of(each) for each in models], [scales[0], scales[0], scales[1]])
    found = policy.learn_on_batch(paying(1000, np.zeros(32, int)))["learner_stats"]
    close(found["second"], scales[1], 1e-3)
    assert scales[0] > 1.4 * scales[1]


@pytest.mark.parametrize("algorithm", ["sac", "td3", "tqc", "simba", "tdmpc2"])
def test_a_target_critic_keeps_the_scale_of_its_last_move(algorithm):
    def stats_fn(policy, train_batch):
        online, target = (
            policy.hook.critic_values(train_batch=train_batch, critic=policy.tracked[name])
            for name in ("critic", "target_critic")
        )
        ratio = tf.reduce_sum(tf.abs(target)) / tf.reduce_sum(tf.abs(online))
        return {"scale": ratio * policy.return_scale}

    config = STILL | ({"horizon": 1, "iterations": 0} if algorithm == "tdmpc2" else {})
    policy = make(config, [NO_STEP, plugin(stats_fn=stats_fn)], UNIT, UNIT, algorithm)
    for weight in policy.tracked["critic"].weights:  # Some start with values of 0.
        weight.assign(np.random.default_rng(0).normal(0, 0.1, weight.shape))
    old = grow(policy, 100)
    policy.update_target(1.0)
    assert grow(policy) > 1.4 * old
    found = policy.learn_on_batch(paying(1000, 0 * OBS))["learner_stats"]
    close(found["scale"], old, 1e-3)


class Rooms(gym.Env):
    """The first room pays 1 for ever. The second's pay climbs from 1 to 10 during the run."""

    observation_space = UNIT

    def __init__(self, action_space, steps):
        self.action_space, self.steps, self.t = action_space, steps, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room = np.float32([self.np_random.choice([-1, 1])])
        return self.room, {}

    def step(self, action):
        self.t += 1
        rising = np.interp(self.t / self.steps, [0.2, 0.8], [1, 10])
        return self.room, 1.0 if self.room < 0 else rising, False, self.t % 200 == 0, {}


@pytest.mark.slow
def test_a_room_keeps_its_value_while_another_pays_ever_more():
    env = Rooms(spaces.Discrete(2), 100_000)
    policy = hookrl.get_policy("dqn")(UNIT, env.action_space, {"seed": 0, "gamma": 0.99})
    hookrl.train(policy, env, env.steps)
    close(policy.model(OBS[:1]), [[100, 100]], 10)
