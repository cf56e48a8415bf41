"""Fitted Q evaluation against exact values."""

import numpy as np
import pytest
from gymnasium import spaces

import hookrl
from hookrl import HookRLError
from support import assert_same_weights, make, plugin

STATES, ACTIONS, GAMMA = 5, 2, 0.9
RNG = np.random.default_rng(0)
# The last of the next states is the end of the episode.
MOVES = RNG.dirichlet(np.ones(STATES + 1), (STATES, ACTIONS))
REWARDS = RNG.uniform(0, 1, (STATES, ACTIONS)) + np.array([0, 2])


def exact_value(probs):
    """Solves V = r + γ P V, and gives V of the first state."""
    moves = np.einsum("sa,san->sn", probs, MOVES[..., :STATES])
    return np.linalg.solve(np.eye(STATES) - GAMMA * moves, (probs * REWARDS).sum(1))[0]


@pytest.fixture(scope="module")
def dataset():
    """Steps of the uniform policy, in episodes that are cut after 6."""
    rng, rows, state, t = np.random.default_rng(1), [], 0, 0
    for _ in range(30_000):
        action = rng.integers(ACTIONS)
        following = rng.choice(STATES + 1, p=MOVES[state, action])
        over, t = following == STATES, t + 1
        rows.append((state, action, REWARDS[state, action], following % STATES, over, t == 6))
        state, t = (0, 0) if over or t == 6 else (following, t)
    names = ("obs", "actions", "rewards", "new_obs", "terminateds", "truncateds")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


@pytest.mark.slow
def test_given_probabilities(dataset):
    probs = np.array([[0.1, 0.9], [0.3, 0.7], [0, 1], [0.5, 0.5], [0.2, 0.8]])
    estimate = hookrl.fitted_q_evaluation(probs.__getitem__, dataset, 3000, config={"gamma": GAMMA})
    assert estimate == pytest.approx(exact_value(probs), rel=0.05)
    assert exact_value(np.full((STATES, ACTIONS), 0.5)) < 0.8 * estimate  # Not the data's own.


@pytest.mark.slow
@pytest.mark.parametrize("explore", [False, True])
def test_a_policy_as_it_plays_or_explores(explore, dataset):
    config = {"gamma": GAMMA, "exploration_config.epsilon_schedule": 0.6}
    policy = make(config, obs=spaces.Discrete(STATES))
    before = policy.get_weights()
    estimate = hookrl.fitted_q_evaluation(policy, dataset, 3000, explore=explore)
    assert_same_weights(policy, before)
    assert policy.global_timestep == 0
    greedy = np.eye(ACTIONS)[policy.compute_actions(np.arange(STATES), explore=False)[0]]
    assert estimate == pytest.approx(
        exact_value(0.4 * greedy + 0.3 if explore else greedy), rel=0.05
    )


@pytest.mark.slow
def test_box_actions():
    # Each step pays its action, and the policy always takes 8: 8 / (1 - 0.5) = 16.
    actions, obs = np.random.default_rng(0).uniform(2, 10, (500, 1)), np.zeros((500, 2))
    data = {"obs": obs, "new_obs": obs, "actions": actions, "rewards": actions[:, 0]}
    eight = plugin(action_sampler_fn=lambda obs_batch: (0 * obs_batch[:, :1] + 0.5, None, None, []))
    policy = make({"gamma": 0.5}, [eight], actions=spaces.Box(2, 10, (1,)), algorithm="bc")
    estimate = hookrl.fitted_q_evaluation(policy, {**data, "terminals": np.zeros(500)}, 2000)
    assert estimate == pytest.approx(16, rel=0.05)


def test_refusals(dataset):
    with pytest.raises(HookRLError, match="for row 0 of obs, are no probabilities"):
        hookrl.fitted_q_evaluation(lambda obs: np.ones((len(obs), 2)), dataset)
    recurrent = make({"model.framestack": 2}, obs=spaces.Discrete(STATES))
    with pytest.raises(HookRLError, match="acts on one observation alone"):
        hookrl.fitted_q_evaluation(recurrent, dataset)
