"""Actions of several parts, for the algorithms with Q-values."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import hookrl
from hookrl.distributions import Bernoulli, Categorical, DiagGaussian, Nested
from hookrl.plugins.mixed_actions import value_and_entropy
from support import BOX, EAGER, RAW, close, constant_outputs, make, refused

AMOUNT = spaces.Box(-1, 1, (1,))
MIXED = spaces.Tuple([spaces.Discrete(3), AMOUNT])
STEP = {"obs": [[0, 0]], "new_obs": [[0, 0]], "rewards": [1.0], "terminateds": [False]}


def test_a_drawn_value_has_the_gradient_of_its_expectation():
    inputs, worth = tf.constant([0.0, np.log(3), 0.5, -20.0]), tf.constant([4.0, 8.0])
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        rows = tf.tile(inputs[None], [200_000, 1])
        dist = Nested(rows, (spaces.Discrete(2), AMOUNT), [(Categorical, 2), (DiagGaussian, 2)])
        values, _ = value_and_entropy(
            dist, lambda x: tf.gather(worth, x[0]) * x[1][:, 0], tf.constant([1, 2])
        )
        mean = tf.reduce_mean(values)
    # E = 0.5 · (4 · 1/4 + 8 · 3/4). By a logit that is p · (its value − E), by the mean E / 0.5.
    close(mean, 3.5, atol=0.01)
    close(tape.gradient(mean, inputs), [-0.375, 0.375, 7, 0], atol=0.02)


@pytest.mark.parametrize(
    ("space", "action"),
    [
        (spaces.MultiDiscrete([2, 2]), [[0, 1]]),
        (spaces.MultiBinary(2), [[0, 1]]),
        (
            spaces.Dict(a=spaces.Discrete(2, start=4), b=spaces.MultiBinary(1)),
            {"a": [4], "b": [[1]]},
        ),
    ],
)
def test_a_q_value_is_the_mean_of_its_branches(space, action):
    policy = make({**EAGER, **RAW, "gamma": 0.5}, [constant_outputs([1, 3, 9, 5])], actions=space)
    # Q = (1 + 5) / 2, and the target is 1 + 0.5 · (3 + 9) / 2.
    close(policy.learn_on_batch({**STEP, "actions": action})["td_error"], [3 - 4])


def test_a_mask_forces_bits():
    dist = Bernoulli([[0.0, 5.0, -5.0]], mask=[[1, 1, 1, 0, 0, 1]])
    assert dist.deterministic_sample().numpy().tolist() == [[0, 0, 1]]
    close(dist.logp([[1, 0, 1]]), [np.log(0.5)])
    close(dist.entropy(), [np.log(2)])


PARTS = spaces.Dict(
    [("move", spaces.Discrete(3)), ("aim", AMOUNT), ("flags", spaces.MultiBinary(2))]
)
MASKS = {"move": [0, 1, 1], "flags": [1, 1, 0, 1]}


@pytest.mark.parametrize("algorithm", ["ppo", "sac", "td3"])
@pytest.mark.parametrize("by_part", [False, True])
def test_a_mask_covers_every_discrete_part(algorithm, by_part):
    mask, space = [*MASKS["move"], *MASKS["flags"]], spaces.MultiBinary(7)
    if by_part:
        mask, space = MASKS, spaces.Dict({k: spaces.MultiBinary(len(x)) for k, x in MASKS.items()})
    policy = make(EAGER, ["action_mask"], spaces.Dict(action_mask=space), PARTS, algorithm)
    actions = policy.compute_actions([{"action_mask": mask}] * 200)[0]
    found = set(zip(actions["move"], *actions["flags"].T, strict=True))
    assert found == set(itertools.product([1, 2], [0, 1], [1]))


def test_noise_draws_a_choice_anew_as_often_as_its_deviation():
    config = {**EAGER, "exploration_config": {"random_timesteps": 0, "stddev": 0.3}}
    policy = make(config, [constant_outputs([0, 0, 1, 0])], actions=MIXED, algorithm="td3")
    (choices, amounts), _, extra = policy.compute_actions(np.zeros((5000, 2)))
    close(np.bincount(choices) / 5000, [0.1, 0.1, 0.8], atol=0.02)
    density = np.exp(-0.5 * (amounts[:, 0] / 0.3) ** 2) / (0.3 * np.sqrt(2 * np.pi))
    inside = abs(amounts[:, 0]) < 1
    close((extra["action_prob"] / density)[inside], np.where(choices == 2, 0.8, 0.1)[inside])


def test_distributions_of_returns_need_one_branch():
    with refused("num_atoms needs Discrete actions"):
        make({"num_atoms": 5}, actions=spaces.MultiBinary(2), algorithm="dqn")


class Valve(gym.Env):
    """One step. The sign shows the right valve, and each valve has its own best opening."""

    observation_space, action_space = spaces.Discrete(2), MIXED

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = int(self.np_random.integers(2))
        return self.sign, {}

    def step(self, action):
        valve, (opening,) = action
        reward = (valve == 2 * self.sign) - (opening - (self.sign - 0.5)) ** 2
        return self.sign, float(reward), True, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "hooks"),
    [("sac", []), *((x, []) for x in ("tqc", "crossq", "td3", "iql")), ("sac", ["cql"])],
)
def test_it_learns_a_choice_and_an_amount(algorithm, hooks):
    config = {"model.fcnet_hiddens": [32], "train_batch_size": 64}
    config |= {"critic_hiddens": [32]} if algorithm == "crossq" else {}
    policy = make(config, hooks, env=Valve(), algorithm=algorithm)
    assert hookrl.train(policy, Valve, 5000).execution == "fused"
    assert hookrl.evaluate(policy, Valve, 20).mean_return > 0.9


@pytest.mark.slow
def test_fitted_q_evaluation_values_mixed_actions():
    env, rng = Valve(), np.random.default_rng(0)
    steps = hookrl.collect(lambda obs: (rng.integers(3), rng.uniform(-1, 1, 1)), env, 2000)
    policy = make(env=env, algorithm="td3")
    for weight in policy.model.heads[0].weights:
        weight.assign(np.broadcast_to([0, 0, 1, 0], weight.shape) * (len(weight.shape) == 1))
    # The last valve is right half of the time, and an opening of 0 always costs 0.25.
    close(hookrl.fitted_q_evaluation(policy, steps, 3000), 0.25, atol=0.05)


def test_returns_have_one_step_by_default_where_actions_mix():
    def n_step(actions, **config):
        policy_class, keys = hookrl.get_policy("sac"), {"model.fcnet_hiddens": [4], **config}
        return policy_class(BOX, actions, keys).config.n_step

    mixed = spaces.Tuple([spaces.Discrete(2), BOX])
    assert (n_step(mixed), n_step(mixed, n_step=2), n_step(spaces.Tuple([BOX, BOX]))) == (1, 2, 3)
