"""A column that a hook sets has its effect, with what derives from it, or is refused."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
import tree
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

import hookrl
from support import (
    AT_ONCE,
    EAGER,
    RAW,
    ROOT,
    Seen,
    Spy,
    assert_same_weights,
    close,
    make,
    plugin,
    random_batch,
    refused,
    slow,
    told,
)
from support.envs import Counter
from support.inside import session_of

ROLLOUT = {**EAGER, "num_envs": 1, "rollout_fragment_length": 3, "gamma": 0.5, "lambda_": 1}


@pytest.mark.parametrize("way", [EAGER, slow({})], ids=["eager", "fused"])
def test_stacked_frames_follow_the_observations(way):
    def prepare_batch(train_batch):
        return train_batch.replace(obs=train_batch["obs"] + 7, new_obs=train_batch["new_obs"] + 7)

    config = {
        **AT_ONCE,
        **way,
        **RAW,
        "model.framestack": 4,
        "n_step": 2,
        "exploration_config.type": "Random",
    }
    hooked = make(config, [plugin(prepare_batch=prepare_batch)], env=Counter())
    shifted = make(config, env=Counter())
    hookrl.train(hooked, Counter(), 9)
    hookrl.train(shifted, TransformObservation(Counter(), lambda obs: obs + 7, None), 9)
    assert_same_weights(hooked, shifted, atol=1e-6)


def test_each_frame_gets_the_hooks_one_seed_and_its_state_moves_once():
    class Jitter:
        @hookrl.hookimpl
        def setup(self, policy):
            self.calls = policy.track("calls", tf.Variable(0.0, trainable=False))

        @hookrl.hookimpl
        def prepare_batch(self, train_batch, seed):
            noise = hookrl.ops.random_uniform(tf.shape(train_batch["obs"]), seed)
            train_batch["obs"] = noise + self.calls.assign_add(1.0)

    spy, jitter = Spy(32, frames=[2, 2], t=[]), Jitter()
    policy = make({**AT_ONCE, **EAGER, "model.framestack": 2}, [spy, jitter], env=Counter())
    hookrl.train(policy, Counter((9,)), 4)
    later = spy["frames"][spy["t"] > 0]
    assert jitter.calls == 4 and len(later) and (later > 4).all()
    close(later[:, 0], later[:, 1])
    close(spy["frames"][spy["t"] == 0][:, 0], 0)


def test_frames_follow_in_a_users_batch_through_an_op_that_forgets_its_shape():
    def prepare_batch(train_batch):
        train_batch["obs"] = tf.numpy_function(np.negative, [train_batch["obs"]], tf.float32)

    shown = plugin(extra_learn_fetches_fn=lambda train_batch: {"frames": train_batch["frames"]})
    policy = make({"model.framestack": 2}, [shown, plugin(prepare_batch=prepare_batch)])
    batch = policy.postprocess_trajectory(random_batch(policy))
    close(policy.learn_on_batch(batch)["frames"], -batch["frames"])


def test_frames_that_cannot_follow_are_refused():
    def postprocess_trajectory(sample_batch):
        sample_batch["obs"] *= 2

    hooks = [plugin(postprocess_trajectory=postprocess_trajectory)]
    with refused("Mine.postprocess_trajectory changes the observations, but their view 'frames'"):
        make({**EAGER, "model.framestack": 2}, hooks)


def doubling(hook, column):
    def double(batch):
        batch[column] = 2 * batch["rewards"]

    functions = {
        "prepare_batch": lambda train_batch: double(train_batch),
        "postprocess_trajectory": lambda sample_batch: double(sample_batch),
    }
    return plugin(**{hook: functions[hook]})


@pytest.mark.parametrize(
    ("algorithm", "hook", "column"),
    [
        ("simple_q", "prepare_batch", "reward"),
        ("simple_q", "postprocess_trajectory", "returns"),
        ("ppo", "prepare_batch", "rewards"),  # The advantages are computed already.
        ("ppo", "postprocess_trajectory", "advantages"),  # The algorithm's own replace them.
    ],
)
def test_a_column_that_nothing_reads_is_refused_unless_it_is_on_offer(algorithm, hook, column):
    with refused(f"Mine.{hook} sets '{column}', which nothing reads"):
        make(EAGER, [doubling(hook, column)], algorithm=algorithm)
    offer = plugin(setup=lambda policy: policy.offer_column(column))
    make(EAGER, [doubling(hook, column), offer], algorithm=algorithm)


def test_discounts_follow_terminations_in_a_minibatch():
    def prepare_batch(train_batch):
        train_batch["terminateds"] = train_batch["t"] == 0

    spy, config = Spy(32, t=[], discounts=[]), {**AT_ONCE, **EAGER, "gamma": 0.5, "n_step": 2}
    policy = make(config, [spy, plugin(prepare_batch=prepare_batch)], env=Counter())
    hookrl.train(policy, Counter((3,)), 3)
    # The steps 1 and 2 reached the episode's termination, in two steps and in one.
    assert dict(zip(spy["t"], spy["discounts"], strict=True)) == {0: 0, 1: 0.25, 2: 0.5}


def test_discounts_follow_terminations_in_a_fragment():
    def postprocess_trajectory(sample_batch):
        sample_batch["terminateds"] = tf.ones_like(sample_batch["terminateds"])

    spy = Spy(3, value_targets=[], discounts=[])
    hooks = [spy, plugin(postprocess_trajectory=postprocess_trajectory)]
    hookrl.train(make(ROLLOUT, hooks, algorithm="a2c", env=Counter()), Counter((9,)), 3)
    close(spy["value_targets"], [1, 2, 3])  # The rewards alone, with no value after them.
    close(spy["discounts"], 0)


def test_valid_from_postprocessing_is_honoured():
    def postprocess_trajectory(sample_batch):
        sample_batch["valid"] = sample_batch["t"] > 0

    def stats_fn(train_batch):
        return {"reward": train_batch.mean(train_batch["rewards"])}

    hooks = [plugin(postprocess_trajectory=postprocess_trajectory, stats_fn=stats_fn)]
    policy = make(ROLLOUT, hooks, algorithm="a2c", env=Counter())
    assert hookrl.train(policy, Counter((9,)), 3).metrics[-1]["reward"] == (2 + 3) / 2


def test_added_rows_leave_the_real_steps_their_priorities():
    def prepare_batch(train_batch):
        doubled = tree.map_structure(lambda x: tf.concat([x, x], 0), dict(train_batch))
        doubled["rewards"] = tf.concat([train_batch["rewards"], train_batch["rewards"] + 100], 0)
        return doubled

    def extra_learn_fetches_fn(train_batch, outputs):
        outputs["td_error"] = train_batch["rewards"]

    replay = {"prioritized_replay": True, "prioritized_replay_alpha": 1}
    hook = plugin(prepare_batch=prepare_batch, extra_learn_fetches_fn=extra_learn_fetches_fn)
    policy = make(AT_ONCE | EAGER | RAW | {"replay_buffer_config": replay}, [hook], env=Counter())
    hookrl.train(policy, Counter((9,)), 3)
    close(session_of(policy).groups["main"].experience.source.variables["tree/0"][0, :3], [1, 2, 3])


@pytest.mark.parametrize("way", [EAGER, {}], ids=["eager", "traced"])
def test_the_mean_of_a_broadcast_matrix_is_refused(way):
    def value_loss(values):
        def extra_loss(policy, train_batch):
            errors = train_batch["value_targets"] - values(policy, train_batch)
            return train_batch.mean(tf.square(errors))

        return [plugin(extra_loss=extra_loss)]

    with refused(r"Mine.extra_loss takes the mean of a \[rows, rows\] matrix"):
        make(
            way, value_loss(lambda policy, batch: policy.forward(batch)["values"]), algorithm="a2c"
        )
    guide = re.search(
        r'`(policy.forward\(batch\)\["values"\].*?)`', (ROOT / "docs/rllib.md").read_text("utf-8")
    )
    make(way, value_loss(eval(f"lambda policy, batch: {guide[1]}")), algorithm="a2c")


def test_postprocessing_gets_a_datasets_episodes_whole():
    def postprocess_trajectory(sample_batch):
        ends = sample_batch["terminateds"] | sample_batch["truncateds"]
        rewards, nothing = sample_batch["rewards"], 0 * sample_batch["rewards"]
        sample_batch["to_go"] = hookrl.ops.gae(rewards, nothing + 1, nothing, nothing, 1, ends)[0]

    lengths = [1000] * 20 + [5000]
    left = np.concatenate([np.arange(length, 0, -1) for length in lengths])
    dataset = {"obs": np.stack([left, left], 1) / 1e3, "actions": 0 * left, "rewards": left * 0 + 1}
    spy = Spy(4096, obs=[2], to_go=[])
    hooks = [spy, plugin(postprocess_trajectory=postprocess_trajectory)]
    policy = make({"train_batch_size": 4096}, hooks, algorithm="bc")
    hookrl.train(policy, {**dataset, "terminateds": left == 1}, 1)
    close(spy["to_go"], spy["obs"][:, 0] * 1e3, atol=0.01)


def test_a_standardised_stack_has_zeros_outside_the_episode():
    seen = Seen("t", "features", "new_features")

    def prepare_batch(policy, train_batch):
        train_batch["features"] = policy.features(train_batch)
        train_batch["new_features"] = policy.features(train_batch.next())

    def extra_action_out_fn(policy, input_dict):
        return {"shown": tf.reshape(policy.features(input_dict), [-1, 3, 2])}

    hook = plugin(prepare_batch=prepare_batch, extra_action_out_fn=extra_action_out_fn)
    config = {**AT_ONCE, **EAGER, "model.framestack": 3, "rollout_fragment_length": 8}
    policy, env = make(config, [seen, hook], env=Counter()), Counter((2,), first_episode=10)
    hookrl.train(policy, env, 8)
    first, (now, later) = seen.batches[-1]["t"] == 0, map(seen.batches[-1].get, seen.names[1:])
    assert first.any() and not now[first, :4].any() and now[:, 5].all()
    assert not later[first, :2].any() and later[first, 3].all()

    _, state, extra = policy.compute_single_action([0, 0])  # Real zeros are standardised.
    assert extra["shown"].any(1).tolist() == [False, False, True]
    extra = policy.compute_single_action([0, 0], state)[2]
    assert extra["shown"].any(1).tolist() == [False, True, True]


def test_an_info_key_that_never_appears_is_told():
    def setup(policy):
        policy.add_info_column("clock", default=0)
        policy.add_info_column("clok", default=0)

    policy = make({**AT_ONCE, **EAGER}, [plugin(setup=setup)], env=Counter())
    with told(r"info\['clok'\] has never been given.*Did you mean clock"):
        hookrl.train(policy, Counter(), 2)
    hookrl.train(policy, Counter(), 2)  # Once is enough.


def test_integers_are_standardised_unless_they_are_indices():
    space, config = (
        spaces.Box(0, 10_000, (1,), np.int64),
        {**EAGER, "observation_filter": "MeanStdFilter"},
    )

    def own(*layers):
        return plugin(make_encoder=lambda: keras.Sequential([*layers, keras.layers.Flatten()]))

    policy = make({**config, **AT_ONCE}, [own()], obs=space)
    policy.learn_on_batch({**random_batch(policy, 2), "obs": np.array([[1000], [3000]])})
    close(policy.model.features(np.int32([[5000]])), [[3]])

    table = keras.layers.Embedding(2, 2, embeddings_initializer="identity")
    with told("leaves the integer observations as they are"):
        policy = make(config, [own(table)], obs=space, algorithm="bc")
    policy.learn_on_batch({"obs": [[0], [0], [0], [1]], "actions": [0, 0, 0, 0]})
    close(policy.model.features(np.int32([[1]])), [[0, 1]], 0.01)
    with told("observation_filter has no effect"):
        make(config, obs=spaces.Discrete(3))
