import keras
import numpy as np
import pytest
from gymnasium import spaces

import hookrl
from hookrl import HookRLError
from support import AT_ONCE, EAGER, Spy, close, make, plugin, random_batch
from support.envs import Counter


def test_channels_first_and_last_give_the_same_q_values():
    image = np.random.default_rng(0).integers(0, 256, (40, 36, 3), np.uint8)
    values = []
    for pixels in (image, image.transpose(2, 0, 1)):
        policy = make(obs=spaces.Box(0, 255, pixels.shape, np.uint8))
        assert policy.model.weights[0].shape == (8, 8, 3, 32)
        values.append(policy.compute_actions([pixels])[2]["q_values"])
    close(*values)


def test_an_lstm_over_mixed_observations_with_every_input():
    space = spaces.Dict(image=spaces.Box(0, 255, (6, 6), np.uint8), n=spaces.Discrete(3))
    model = {"use_lstm": True, "lstm_cell_size": 5, "framestack": 2, "max_seq_len": 3}
    model.update(lstm_use_prev_action=True, lstm_use_prev_reward=True)
    policy = make({**EAGER, "model": model}, obs=space)
    # 4·4·16 from the CNN, two one-hots of 3, a one-hot action, a reward.
    assert policy.model.weights[2].shape == (256 + 6 + 2 + 1, 8)
    assert [part.shape for part in policy.get_initial_state()[:2]] == [(5,), (5,)]
    batch = policy.postprocess_trajectory(random_batch(policy))
    assert all(g is not None for g in policy.compute_gradients(batch)[0])


def test_dropout_is_on_in_learning_only():
    def make_model():
        return keras.Sequential([keras.layers.Dense(2), keras.layers.Dropout(0.5)])

    policy = make({"lr": 0}, [plugin(make_model=make_model)])
    batch = random_batch(policy, 32)
    close(*(policy.compute_actions(batch["obs"])[2]["q_values"] for _ in range(2)))
    assert not np.allclose(*(policy.learn_on_batch(batch)["td_error"] for _ in range(2)))


def test_a_model_of_the_wrong_width_is_named():
    narrow = plugin(make_model=lambda: keras.Sequential([keras.layers.Dense(3)]))
    with pytest.raises(HookRLError, match=r"needs inputs of shape \(batch, 2\)"):
        make(hooks=[narrow])


def test_rewards_are_clipped_step_by_step_and_reported_whole():
    spy, env = Spy(32, rewards=[], n_steps=[]), Counter((4,))
    policy = make(
        {**AT_ONCE, **EAGER, "clip_rewards": True, "n_step": 3, "gamma": 1}, [spy], env=env
    )
    assert hookrl.train(policy, env, 8).metrics[-1]["episode_return_mean"] == 10
    assert set(spy["n_steps"]) == {1, 2, 3}
    close(spy["rewards"], spy["n_steps"])
