"""The keys that give settings of Stable-Baselines3 and RLlib their effect."""

import numpy as np
import pytest
from gymnasium import spaces

import hookrl
from support import AT_ONCE, EAGER, RAW, Spy, close, make, random_batch
from support.envs import Counter


def ppo_batch(policy, ratio):
    """Each value is 3 below its target, and no action has an advantage."""
    batch = policy.postprocess_trajectory(random_batch(policy))
    logp = policy.compute_log_likelihoods(batch["actions"], batch["obs"])
    batch.update(action_logp=logp - np.log(ratio), advantages=np.zeros(6))
    batch.update(value_targets=batch["vf_preds"] + 3)
    return batch


def stats(policy, batch):
    return policy.learn_on_batch(batch)["learner_stats"]


def test_the_value_loss_has_its_cap():
    policy = make({**EAGER, **RAW, "vf_loss_limit": 4}, algorithm="ppo")
    close(stats(policy, ppo_batch(policy, 1))["vf_loss"], 4)


def test_the_reach_of_a_value_follows_its_schedule():
    policy = make({**EAGER, **RAW, "vf_clip_param": [[0, 0.5], [10, 0]]}, algorithm="ppo")
    batch = ppo_batch(policy, 1)
    batch.update(vf_preds=batch["vf_preds"] - 2)  # Held at 0.5 from there, it is 4.5 off.
    close(stats(policy, batch)["vf_loss"], 4.5**2)


def test_the_kl_penalty_steers_to_its_target():
    policy = make({**EAGER, "lr": 0, "adaptive_kl_coeff": 2}, algorithm="ppo")
    kl = 1 - np.log(2)  # Of a ratio of 2, and far above the target.
    losses = [stats(policy, ppo_batch(policy, ratio))["policy_loss"] for ratio in (2, 2, 1, 2)]
    close(losses, [2 * kl, 3 * kl, 0, 2.25 * kl])  # 2, 3, 4.5, and then half of that.


def test_rmsprop_takes_its_first_step():
    config = {"lr": 0.1, "grad_clip": None, "rmsprop_epsilon": 0.64}
    policy = make(config | EAGER | RAW, algorithm="a2c")
    batch = ppo_batch(policy, 1)
    stats(policy, batch)
    # The value's bias has the gradient -3, so its mean square is 0.09.
    close(policy.model.heads[1].bias, [0.1 * 3 / np.sqrt(0.09 + 0.64)])


@pytest.mark.parametrize(("limit", "wanted"), [(2.5, {1, 2, 2.5}), (1, {1})])
def test_rewards_are_clipped_to_a_number(limit, wanted):
    spy, env = Spy(32, rewards=[]), Counter((4,))
    hookrl.train(make({**AT_ONCE, **EAGER, "clip_rewards": limit}, [spy], env=env), env, 5)
    assert set(spy["rewards"]) == wanted


@pytest.mark.parametrize(("padding", "side"), [("valid", 1), ("same_but_last", 2), ("same", 4)])
def test_padding_keeps_the_size_of_an_image(padding, side):
    # 7 becomes 3 and 1 without padding, and 4 and 4 with it.
    model = {"conv_filters": [[1, 3, 2], [1, 3, 1]], "conv_padding": padding}
    policy = make({**EAGER, "model": model}, obs=spaces.Box(0, 255, (7, 7, 1), np.uint8))
    assert policy.model.features(np.zeros((1, 7, 7, 1), np.uint8)).shape == (1, side * side)
    assert policy.model.towers[0].encoder.width == side * side
