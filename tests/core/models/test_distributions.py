import numpy as np
import pytest
import tensorflow as tf
import tree
from gymnasium import spaces

import hookrl
from hookrl import distributions as d
from hookrl.core.models.distributions import distribution_for
from support import close, constant_outputs, make, plugin

SEED = tf.constant([1, 2])
BOX = spaces.Box(-1, 1, (2,))


@pytest.mark.parametrize(
    ("structure", "continuous"),
    [
        (spaces.Discrete(3), None),
        (spaces.MultiDiscrete([[2, 3], [1, 2]]), None),
        (spaces.MultiBinary([2, 2]), None),
        (BOX, d.DiagGaussian),
        (BOX, d.SquashedGaussian),
        ({"b": BOX, "a": (spaces.Discrete(2), spaces.Discrete(2))}, d.DiagGaussian),
    ],
)
def test_entropy_and_kl_agree_with_the_samples(structure, continuous):
    make_dist, size = distribution_for(
        structure, type("Own", (hookrl.Algorithm,), {"continuous_distribution": continuous})
    )
    inputs = np.random.default_rng(0).normal(size=(2, 1, size)).astype(np.float32) / 2
    one, other = (make_dist(np.repeat(each, 100_000, 0)) for each in inputs)
    actions, logp = one.sample_with_logp(SEED)
    close(np.median(np.abs(one.logp(actions) - logp)), 0)
    tree.map_structure(close, one.sample(SEED), actions)
    for samples, exact in [(-logp, one.entropy()), (logp - other.logp(actions), one.kl(other))]:
        close(np.mean(samples), exact[0], atol=4 * np.std(samples) / np.sqrt(len(samples)))


def test_values_worked_by_hand():
    bits = d.Bernoulli([[np.log(3), -np.log(4)]])
    close(bits.logp([[1, 1]]), [np.log(0.75 * 0.2)])
    close(bits.deterministic_sample(), [[1, 0]])
    # The density of tanh(x) at tanh(1) is that of x at 1, over the slope 1 − tanh²(1).
    squashed = d.SquashedGaussian([[1.0, 0.0]])
    close(squashed.logp([[np.tanh(1)]]), [-0.5 * np.log(2 * np.pi) - np.log(1 - np.tanh(1) ** 2)])
    close(squashed.deterministic_sample(), [[np.tanh(1)]])
    assert np.isfinite(d.SquashedGaussian([[50.0, 0.0]]).sample_with_logp(SEED)[1])
    fixed = d.Deterministic([[0.5], [0.5]])
    close(
        [fixed.logp([[0.5], [0.6]]), fixed.entropy(), fixed.kl(fixed)],
        [[0, -np.inf], [0, 0], [0, 0]],
    )


def test_a_mask_keeps_values_and_gradients_finite():
    logits = tf.constant([[0.0, 50.0, 0.0], [1.0, 1.0, 1.0]])
    with tf.GradientTape() as tape:
        tape.watch(logits)
        dist = d.Categorical(logits, mask=[[1, 0, 1], [0, 0, 0]])
        entropy = dist.entropy()
    close([entropy, dist.kl(dist)], [np.log([2, 3]), [0, 0]])
    close(tape.gradient(entropy, logits), np.zeros((2, 3)))


def test_a_users_own_distribution():
    class Laplace(d.Distribution):
        def sample(self, seed):
            return self.inputs + 0.25

        def deterministic_sample(self):
            return self.inputs

        def logp(self, actions):
            return -tf.reduce_sum(tf.abs(actions - self.inputs) + np.log(2.0).item(), -1)

    own = plugin(action_distribution_fn=lambda model, obs_batch: (model(obs_batch), Laplace, []))
    policy = make({}, [constant_outputs([0, 0.5]), own], actions=BOX, algorithm="reinforce")
    action, _, extra = policy.compute_single_action([0, 0])
    close([*action, extra["action_logp"]], [0.25, 0.75, -0.5 - 2 * np.log(2)])
    close(policy.compute_log_likelihoods([[1, 0.5]], [[0, 0]]), [-1 - 2 * np.log(2)])
