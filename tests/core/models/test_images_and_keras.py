"""Which observations get convolutions, and what the global settings of Keras change."""

import os
import subprocess
import sys

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import hookrl
from hookrl import HookRLError
from support import (
    AT_ONCE,
    EAGER,
    RAW,
    assert_same_weights,
    close,
    make,
    plugin,
    random_batch,
    slow,
)
from support.envs import Counter
from support.varying import Anything


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def shapes(policy):
    return [weight.shape for weight in policy.model.get_weights()]


@pytest.mark.parametrize("shape", [(2, 64, 64, 3), (2, 3, 64, 64)])
def test_a_stack_of_colour_frames_gets_convolutions_over_all_its_channels(shape):
    assert shapes(make(EAGER, obs=image(*shape)))[0] == (8, 8, 6, 32)


def test_a_stack_from_the_environment_is_seen_as_the_engines_own():
    frames = np.random.default_rng(0).integers(256, size=(2, 6, 7, 3), dtype=np.uint8)
    stacked, stacking = (
        make(EAGER, obs=image(*frames.shape)),
        make({**EAGER, "model.framestack": 2}, obs=image(6, 7, 3)),
    )
    state = stacking.compute_single_action(frames[0])[1]
    close(
        stacked.compute_single_action(frames)[2]["q_values"],
        stacking.compute_single_action(frames[1], state)[2]["q_values"],
    )


def test_a_volume_stays_with_the_dense_layers():
    assert shapes(make(EAGER, obs=spaces.Box(0, 1, (6, 6, 6, 6))))[0] == (6**4, 8)


def test_pqn_normalises_after_each_convolution():
    policy = make(EAGER, obs=image(6, 6, 3), algorithm="pqn")
    assert shapes(policy)[:4] == [(3, 3, 3, 16), (16,), (16,), (16,)]
    obs = random_batch(policy)["obs"]
    before = policy.model(obs)
    for weight in policy.model.weights[:2]:
        weight.assign(100 * weight)
    close(policy.model(obs), before, atol=1e-2)  # A scale is normalised away.


@pytest.fixture
def keras_settings():
    yield
    keras.mixed_precision.set_global_policy("float32")
    keras.config.set_image_data_format("channels_last")


def test_channels_first_in_keras_changes_nothing(keras_settings):
    usual = make(EAGER, obs=image(9, 7, 3))
    keras.config.set_image_data_format("channels_first")
    policy, obs = make(EAGER, obs=image(9, 7, 3)), random_batch(usual)["obs"]
    assert shapes(policy) == shapes(usual)
    close(policy.model(obs), usual.model(obs), atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "config"), [("simple_q", {}), ("ppo", {"model.use_lstm": True})]
)
def test_mixed_precision_works(keras_settings, algorithm, config):
    usual = make({**EAGER, **config}, algorithm=algorithm)
    keras.mixed_precision.set_global_policy("mixed_float16")
    policy, obs = make(config, algorithm=algorithm), random_batch(usual)["obs"]
    policy.set_weights(usual.get_weights())
    found, expected = (
        each.compute_actions(obs)[2]["action_dist_inputs"] for each in (policy, usual)
    )
    assert found.dtype == np.float32
    close(found, expected, atol=0.02)
    if algorithm == "simple_q":
        losses = [
            x.learn_on_batch(random_batch(x))["learner_stats"]["loss"] for x in (policy, usual)
        ]
        close(*losses, atol=0.02)


def test_mixed_precision_is_named_where_it_fails(keras_settings):
    keras.mixed_precision.set_global_policy("mixed_float16")
    hook = plugin(
        extra_loss=lambda model, train_batch: tf.reduce_sum(
            model(train_batch["obs"]) * train_batch["obs"]
        )
    )
    with pytest.raises(HookRLError, match="global dtype policy of Keras is mixed_float16"):
        make(RAW, [hook])


def test_another_backend_is_named():
    done = subprocess.run(
        [sys.executable, "-c", "import hookrl; hookrl.get_policy('dqn')"],
        env={**os.environ, "KERAS_BACKEND": "jax"},
        capture_output=True,
        text=True,
    )
    assert "HookRLError: Keras is set to the backend jax, by KERAS_BACKEND" in done.stderr


@pytest.mark.parametrize("memory", [{"model.framestack": 2}, slow({"model.use_lstm": True})])
@pytest.mark.slow
def test_the_values_of_next_images_are_those_of_a_pass_of_their_own(memory):
    space, seen = spaces.Box(0, 255, (6, 6, 1), np.uint8), []

    def env():
        pictures = np.random.default_rng(0).integers(256, size=(99, 6, 6, 1), dtype=np.uint8)
        counter = Counter((3, 1, 9))
        return gym.wrappers.TransformObservation(
            counter, lambda x: pictures[int(x @ [9, 1])], space
        )

    def advantages(policy, values, next_values):
        count = policy.call_python(lambda x: seen.append(x) or 0, [next_values], tf.TensorSpec([]))
        return next_values + count, values

    for mode in ("fused", "eager"):
        config = {"execution": mode, "num_envs": 2, "rollout_fragment_length": 20, **RAW, **memory}
        hookrl.train(make(config, [plugin(advantages=advantages)], space, algorithm="a2c"), env, 40)
    assert np.ptp(seen[1]) > 0.01
    close(*seen)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["simple_q", "ppo", "sac"])
def test_a_frozen_encoder_keeps_its_weights_and_its_batch_statistics(algorithm):
    made = []

    def make_encoder(is_frozen):
        layers = keras.layers.Conv2D(2, 3), keras.layers.BatchNormalization()
        made.append(keras.Sequential([keras.Input((6, 6, 1)), *layers, keras.layers.Flatten()]))
        made[-1].trainable, layers[1].trainable = not is_frozen, False
        return made[-1]

    def changes(policy):
        before = [x.numpy() for x in made[0].weights]
        hookrl.train(policy, env, 40)
        assert policy.num_grad_updates
        return [(x.numpy() != y).any() for x, y in zip(made[0].weights, before, strict=True)]

    env = Anything(spaces.Box(0, 1, (6, 6, 1)), spaces.Discrete(2))
    keys = {"rollout_fragment_length": 8, "num_envs": 1} if algorithm == "ppo" else AT_ONCE
    keys |= {"exploration_config.random_timesteps": 0}
    frozen = make(
        keys, [plugin(make_encoder=lambda: make_encoder(True))], env=env, algorithm=algorithm
    )
    assert changes(frozen) == [False] * 6
    made.clear()
    tuned = make(
        keys, [plugin(make_encoder=lambda: make_encoder(False))], env=env, algorithm=algorithm
    )
    tuned.warm_start(frozen)
    assert_same_weights(
        tuned.get_weights(),
        tuned.get_weights()
        | {n: x for n, x in frozen.get_weights().items() if n.startswith("model/")},
    )
    assert changes(tuned) == [True, True, False, False, False, False]
