"""Its losses against NumPy, and its planner in a model that is known."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import hookrl
from hookrl.core.policy.policy import parts_of
from support import EAGER, RAW, close, make, random_batch, refused

UNIT = spaces.Box(-1, 1, (1,))
SMALL = {**EAGER, **RAW, "latent_size": 16, "hiddens": [8], "num_bins": 5, "horizon": 2}
BINS = np.array([1 - np.exp(8), 1 - np.exp(4), 0, np.exp(4) - 1, np.exp(8) - 1])


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def simnorm(x):
    x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    return softmax(x.reshape(-1, 8)).reshape(x.shape)


def cross_entropy(logits, value):
    """The values here lie between the bins at −53.6 and 53.6."""
    share, log_p = np.abs(value) / BINS[3], np.log(softmax(logits))
    return -(1 - share) * log_p[:, 2] - share * np.where(value > 0, log_p[:, 3], log_p[:, 1])


def test_its_losses():
    config = {**SMALL, "gamma": 0.01, "entropy_coeff": 0}
    policy, rng = make(config, actions=UNIT, algorithm="tdmpc2"), np.random.default_rng(0)
    policy.set_weights({k: rng.normal(0, 0.3, w.shape) for k, w in policy.get_weights().items()})
    prior = policy.model.heads[0].prior
    kernel, bias = prior.layers[-1].get_weights()
    prior.layers[-1].set_weights([kernel * [1, 0], [bias[0], -20] + 0 * bias])  # It has no spread.
    batch = {**random_batch(policy, 4), "t": [5, 6, 0, 1], "terminateds": np.arange(4) == 1}

    def run(name, z, actions):
        return np.array(policy.tracked[name](np.hstack([z, actions])), float)

    def of_prior(z):
        return np.tanh(np.array(prior(z))[:, :1])

    z, encoded = (np.array(policy.model(batch[x])["latent"]) for x in ("obs", "new_obs"))
    # Rows 1 and 3 start from what the dynamics make of rows 0 and 2.
    z[1::2] = simnorm(run("dynamics", z[::2], batch["actions"][::2]))
    latent = ((simnorm(run("dynamics", z, batch["actions"])) - encoded) ** 2).mean(1)
    outcome = run("outcome", z, batch["actions"])
    q_t = (softmax(run("target_critic", encoded, of_prior(encoded))) @ BINS).min(0)
    target = batch["rewards"] + 0.01 * ~batch["terminateds"] * q_t
    value = np.mean([cross_entropy(x, target) for x in run("critic", z, batch["actions"])], 0)
    ends = 1 / (1 + np.exp(6 - outcome[:, 0]))
    end = -np.log(np.where(batch["terminateds"], ends, 1 - ends))
    errors = 20 * latent + 0.1 * (cross_entropy(outcome[:, 1:], batch["rewards"]) + value) + end
    gains = (softmax(run("critic", z, of_prior(z))) @ BINS).mean(0)

    found, weights = policy.compute_gradients(batch)[1]["learner_stats"], [1, 0.5, 1, 0.5]
    close(found["loss"], np.mean(weights * errors), atol=1e-4)
    close(found["actor_loss"], -np.mean(weights * gains), atol=1e-2)


def with_known_model(ends_above=None, **config):
    """The latent state holds the last action. A step pays if that was near 0.6."""
    config = {**SMALL, "num_bins": 3, "iterations": 6, "temperature": 50, "gamma": 1, **config}
    policy = make(
        {**config, "min_std": 0.01, "num_samples": 1024}, actions=UNIT, algorithm="tdmpc2"
    )
    planner = parts_of(policy).algorithm

    def outcome(given):
        last = 0.5 * tf.math.log(given[:, 0] / given[:, 1])
        ends = 100 * (given[:, -1] - (ends_above or 9))
        return tf.stack([ends, 3 - tf.square(last - 0.6) - tf.square(given[:, -1]) / 2], 1)

    def dynamics(given):
        """Has a mean of 0 and a spread of 1, so that only the softmax changes it."""
        rest = tf.sqrt(8 - given[:, -1:] ** 2)
        return tf.pad(tf.concat([given[:, -1:], -given[:, -1:], rest, -rest], 1), [(0, 0), (0, 12)])

    planner.outcome, planner.dynamics, planner.mean = outcome, dynamics, lambda x: x[:, 0]
    return policy


def test_it_plans_for_a_reward_that_comes_a_step_later():
    # The first action a costs a² / 2 at once, and (a − 0.6)² in the next step: the best is 0.4.
    action, _, _ = with_known_model().compute_single_action([0, 0], explore=False)
    close(action, [0.4], atol=0.05)


def test_it_plans_to_avoid_a_termination():
    action, _, _ = with_known_model(0.1).compute_single_action([0, 0], explore=False)
    assert 0 < action[0] < 0.16  # Above that, the episode more likely ends than not.


@pytest.mark.parametrize("sign", [-1, 1])
def test_it_pushes_fully_though_many_plans_tie_at_the_bound(sign):
    policy = with_known_model(horizon=1)
    parts_of(policy).algorithm.outcome = lambda given: given[:, -1:] * [0.0, sign]
    close(policy.compute_single_action([0, 0], explore=False)[0], [sign])


def test_the_next_plan_starts_from_the_rest_of_this_one():
    policy = with_known_model(horizon=3)
    (plan,) = policy.compute_single_action([0, 0], explore=False)[1]
    close(plan.ravel(), [0.4, 0, 0], atol=0.15)


def test_without_rounds_the_prior_acts():
    policy = make({**SMALL, "iterations": 0}, actions=UNIT, algorithm="tdmpc2")
    policy.model.heads[0].prior.layers[-1].bias.assign([0.5, 0])
    close(policy.compute_single_action([0, 0], explore=False)[0], [np.tanh(0.5)])


def test_it_needs_bounds():
    with refused("tdmpc2 plans within bounds"):
        make(actions=spaces.Box(-np.inf, np.inf, (1,)), algorithm="tdmpc2")


@pytest.mark.slow
def test_it_swings_a_pendulum_up_within_three_thousand_steps():
    both = spaces.Box(np.float32([-1, -1, -8]), np.float32([1, 1, 8])), spaces.Box(-2, 2, (1,))
    policy = hookrl.get_policy("tdmpc2")(*both, {"seed": 0})
    hookrl.train(policy, "Pendulum-v1", 3000)
    assert hookrl.evaluate(policy, "Pendulum-v1", 30).mean_return > -250
