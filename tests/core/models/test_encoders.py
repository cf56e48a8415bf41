"""`make_encoder`, `policy.features`, `share_encoder` and `transform_observation`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import hookrl
from hookrl import HookRLError, SampleBatch
from hookrl.core.models.encoder import LayerNormalization
from hookrl.ops import random_uniform
from support import AT_ONCE, EAGER, RAW, Seen, close, make, plugin, random_batch, told
from support.envs import Counter

UNIT = spaces.Box(-1, 1, (1,))


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [("dqn", ["policy"] * 2), ("ppo", ["policy", "value"]), ("sac", ["policy"] + ["critic"] * 4)],
)
def test_each_tower_is_asked_for_by_its_role(algorithm, expected):
    roles = []
    make(EAGER, [plugin(make_encoder=lambda role: roles.append(role))], algorithm=algorithm)
    assert roles == expected


class SumOfFrames(keras.layers.Layer):
    def call(self, obs):
        return tf.reduce_sum(obs["x"], 1) + tf.cast(obs["n"][:, -1:], tf.float32)


def test_it_gets_the_spaces_structure_with_frames_and_a_critics_actions_join_it():
    space = spaces.Dict(x=spaces.Box(-9, 9, (2,)), n=spaces.Discrete(5))
    config = {**EAGER, **RAW, "model.framestack": 3, "model.fcnet_hiddens": []}
    frames = {"x": tf.constant([[[1.0, 2], [3, 4], [5, 6]]]), "n": tf.constant([[0, 0, 4]])}
    obs = {"x": frames["x"][:, -1], "n": frames["n"][:, -1]}
    batch = SampleBatch(obs=obs, frames=frames, actions=tf.constant([[0.5]]))

    def stats_fn(policy):
        first, second = tf.unstack(policy.features(batch)[0])
        q = policy.forward(batch, policy.tracked["critic"])["q1"][0, 0]
        return {"first": first, "second": second, "q": q}

    hooks = [plugin(make_encoder=lambda: SumOfFrames(), stats_fn=stats_fn)]
    policy = make(config, hooks, space, UNIT, "ddpg")
    policy.tracked["critic"].set_weights([np.array([[1], [10], [100]]), np.zeros(1)])
    steps = policy.postprocess_trajectory(random_batch(policy, 3))
    stats = policy.compute_gradients(steps)[1]["learner_stats"]
    close([stats["first"], stats["second"], stats["q"]], [13, 16, 13 + 160 + 50])


def dense_encoder():
    return keras.layers.Dense(3, name="encoder")


def test_a_loss_on_the_features_reaches_the_encoder_alone():
    def extra_loss(policy, train_batch):
        return tf.reduce_sum(policy.features(train_batch))

    encoder, term = plugin(make_encoder=dense_encoder), plugin(extra_loss=extra_loss)
    config = {**EAGER, **RAW, "grad_clip": None}
    plain, changed = make(config, [encoder]), make(config, [encoder, term])
    batch = random_batch(plain)
    before, after = (policy.compute_gradients(batch)[0] for policy in (plain, changed))
    kernel, bias, *rest = (new - old for old, new in zip(before, after, strict=True))
    close(kernel, np.tile(batch["obs"].sum(0)[:, None], 3), atol=1e-4)
    close(bias, [6, 6, 6])
    assert len(rest) == 4 and not any(np.any(each) for each in rest)


@pytest.mark.parametrize("algorithm", ["sac", "td3"])
def test_a_shared_encoder_is_trained_by_the_critics_alone(algorithm):
    def stats_fn(policy, train_batch):
        critics = policy.features(train_batch, policy.tracked["critic"])
        return {"apart": tf.norm(critics - policy.features(train_batch))}

    def moves(**rates):
        config = {**EAGER, "model.share_encoder": True, "policy_delay": 1, **rates}
        hooks = [plugin(make_encoder=dense_encoder, stats_fn=stats_fn)]
        policy = make(config, hooks, actions=UNIT, algorithm=algorithm)
        before = policy.model.get_weights()[0]
        assert policy.learn_on_batch(random_batch(policy))["learner_stats"]["apart"] == 0
        return bool(np.any(policy.model.get_weights()[0] != before))

    assert moves(actor_lr=0) and not moves(critic_lr=0)


def test_sharing_nothing_gives_a_warning():
    with told("share_encoder has no effect"):
        make({**EAGER, "model.share_encoder": True}, actions=UNIT, algorithm="sac")


@pytest.mark.parametrize(
    ("make_encoder", "message"),
    [
        (lambda: tf.tanh, "Mine.make_encoder must return a Keras layer"),
        (lambda: keras.layers.Reshape([2, 1]), r"must give \[rows, features\]"),
    ],
)
def test_a_wrong_encoder_is_named(make_encoder, message):
    with pytest.raises(HookRLError, match=message):
        make(EAGER, [plugin(make_encoder=make_encoder)])


def test_transforms_chain_over_every_frame_with_one_seed_and_leave_acting_alone():
    def shifted(obs, seed):
        return obs + 100 + random_uniform([tf.shape(obs)[0], 1], seed)

    hooks = [plugin(transform_observation=lambda obs: -obs), plugin(transform_observation=shifted)]
    config = {**AT_ONCE, **EAGER, "model.framestack": 2}
    env, seen = Counter((4,)), Seen("frames", "new_frames", "t")
    policy = make(config, [*hooks, seen], env=env)
    obs = np.float32([0, 1])
    untouched = make(config, env=env).compute_single_action(obs)[2]["q_values"]
    close(policy.compute_single_action(obs)[2]["q_values"], untouched)
    hookrl.train(policy, env, 3)
    batch = seen.batches[-1]
    t, frames, following = batch["t"], -batch["frames"], -batch["new_frames"]
    shifts, later_shifts = frames[:, 1, 0], following[:, 1, 0]
    assert np.all((shifts >= 100) & (shifts < 101) & (shifts != later_shifts))
    # A frame from before the episode stays zero.
    close(frames[..., 1], np.transpose([(t > 0) * (t - 1 + shifts), t + shifts]))
    close(following[..., 1], np.transpose([t + later_shifts, t + 1 + later_shifts]))


def test_a_transform_keeps_the_shape():
    with pytest.raises(HookRLError, match=r"Mine.transform_observation must"):
        make(EAGER, [plugin(transform_observation=lambda obs: obs[:, :1])])


def test_the_catalogs_layer_normalisation_is_that_of_keras():
    x = np.random.default_rng(0).normal(3, 2, size=(2, 3, 4)).astype(np.float32)
    ours, theirs = LayerNormalization(epsilon=0.1), keras.layers.LayerNormalization(epsilon=0.1)
    for layer in (ours, theirs):
        layer.build(x.shape)
        layer.set_weights([np.array([1.0, 2, -1, 0.5]), np.array([0.0, 1, 2, 3])])
    np.testing.assert_allclose(ours(x), theirs(x), atol=1e-5)
