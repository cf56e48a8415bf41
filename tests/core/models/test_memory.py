"""The hook make_memory, and the memories on it."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import hookrl
from hookrl.core.models import memory
from hookrl.ops import random_normal
from hookrl.plugins.transformer import TransformerCell
from support import AT_ONCE, BOX, EAGER, TWO, close, make, plugin, refused
from support.envs import Recall
from support.inside import store_of
from support.varying import Anything

CELLS = {
    "lstm": lambda: keras.layers.LSTMCell(4),
    "gru": lambda: keras.layers.GRUCell(4),
    "plain": lambda: keras.layers.SimpleRNNCell(4),
    "transformer": lambda: TransformerCell(4, window=3, layers=2, heads=2),
}
WINDOW = {"extensions.transformer.window": 3, "model.lstm_cell_size": 4, "model.max_seq_len": 4}


@functools.cache
def built(name):
    cell, rng = CELLS[name](), np.random.default_rng(0)
    memory.step(cell, tf.zeros([1, 3]), [x[None] for x in memory.first_state(cell)])
    for weight in cell.trainable_weights:
        weight.assign(rng.normal(0, 0.3, weight.shape))
    return cell


@pytest.mark.parametrize("name", CELLS)
@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.lists(st.booleans(), min_size=12, max_size=12), st.integers(0, 4))
def test_a_whole_sequence_gives_what_its_steps_do(name, starts, earlier):
    cell, starts = built(name), tf.reshape(starts, [6, 2])
    inputs = tf.constant(np.random.default_rng(earlier).normal(size=(10, 2, 3)), tf.float32)
    first = [tf.stack([x, x]) for x in memory.first_state(cell)]
    for row in inputs[:earlier]:
        first = memory.step(cell, row, first)[1]
    with tf.GradientTape(persistent=True) as tape:
        outputs, after = memory.unroll(cell, inputs[4:], first, starts)
        state, stepped = first, []
        for time in range(6):
            kept = [tf.transpose(tf.transpose(x) * tf.cast(~starts[time], x.dtype)) for x in state]
            output, state = memory.step(cell, inputs[4 + time], kept)
            stepped.append(output)
            for whole, own in zip(after, state, strict=True):
                close(whole[time], own)
        losses = [tf.reduce_sum(tf.sin(x)) for x in (outputs, tf.stack(stepped))]
    close(outputs, stepped)
    for pair in zip(*(tape.gradient(x, cell.trainable_weights) for x in losses), strict=True):
        close(*map(tf.convert_to_tensor, pair), atol=1e-4)


def test_each_role_is_asked_for_its_memory():
    roles = []

    def make_memory(role):
        roles.append(role)
        return keras.layers.GRUCell(3 + len(role))

    policy = make(EAGER, [plugin(make_memory=make_memory)], algorithm="ppo")
    assert roles == ["policy", "value"]
    assert [x.shape for x in policy.get_initial_state()] == [(9,), (8,)]
    roles.clear()
    make(EAGER, [plugin(make_memory=make_memory)], actions=BOX, algorithm="sac")
    assert roles == ["policy", *["critic"] * 4]


def test_what_is_no_cell_is_refused():
    with refused("Mine.make_memory must return a Keras layer with a state_size"):
        make(hooks=[plugin(make_memory=lambda: keras.layers.Dense(3))])


class Wandering(keras.layers.Layer):
    state_size = 1

    def call(self, inputs, states, seed):
        following = states[0] + random_normal(tf.shape(states[0]), seed)
        return inputs + following, [following]


def test_a_memory_gets_a_new_seed_at_each_step():
    def walk():
        policy, state, places = make(EAGER, [plugin(make_memory=lambda: Wandering())]), None, [0.0]
        for _ in range(3):
            state = policy.compute_single_action([0, 0], state)[1]
            places.append(state[0].item())
        return np.diff(places)

    assert len(set(walk())) == 3
    close(walk(), walk())
    zeros, starts = tf.zeros([3, 1, 1]), tf.zeros([3, 1], tf.bool)
    places = memory.unroll(Wandering(), zeros, [zeros[0]], starts)[0]
    assert len(set(np.diff(np.ravel(places), prepend=0))) == 3


class Long(Anything):
    def step(self, action):
        obs, reward, _, _, info = super().step(action)
        return obs, reward, self.t == 7, False, info


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "keys"),
    [
        ("ppo", {"rollout_fragment_length": 8, "num_envs": 2, "minibatch_size": 8}),
        ("dqn", {**AT_ONCE, "replay_buffer_config.capacity": 12, "n_step": 3}),
        ("dqn", {**AT_ONCE, "replay_buffer_config.replay_burn_in": 2}),
        ("dqn", {**AT_ONCE, "execution": "stepwise"}),
    ],
)
def test_learning_sees_the_window_that_acting_saw(algorithm, keys):
    def stats_fn(policy, train_batch):
        gap = policy.distribution(train_batch).inputs - train_batch["action_dist_inputs"]
        size = tf.abs(train_batch["action_dist_inputs"])
        return {"gap": train_batch.mean(tf.abs(gap)), "size": train_batch.mean(size)}

    config = {
        **WINDOW,
        **keys,
        "lr": 0,
        "observation_filter": "NoFilter",
        "normalize_rewards": False,
    }
    env = functools.partial(Long, BOX, TWO)
    policy = make(config, ["transformer", plugin(stats_fn=stats_fn)], algorithm=algorithm)
    last = hookrl.train(policy, env, 64, report_every=64).metrics[-1]
    assert last["gap"] < 1e-4 * last["size"]
    assert {tuple(x.shape) for x in store_of(policy).specs["state_in"]} == {(5,)}
    assert policy.get_initial_state()[0].shape == (3, 5)


class Counting(keras.layers.Layer):
    state_size = 1

    def call(self, inputs, states):
        return inputs + states[0], [states[0] + 1]


@pytest.mark.parametrize(
    ("burn_in", "n_step", "expected"),
    [(0, 1, [2, 3, 4, 4]), (2, 1, [4, 5, 6, 6]), (2, 2, [5, 6, 5, 6])],
)
def test_a_target_comes_from_no_longer_a_memory_than_the_critic_learns_from(
    burn_in, n_step, expected
):
    def stats_fn(policy, train_batch):
        counts = policy.forward(train_batch.next(), policy.tracked["critic"])["state_out"][0]
        # The median, as the first and the latest steps have fewer around them.
        usual = tf.sort(tf.reshape(counts, [-1, 4]), 0)[counts.shape[0] // 8]
        return {f"row_{i}": usual[i] for i in range(4)}

    class Endless(Anything):
        def step(self, action):
            return *super().step(action)[:2], False, False, {}

    config = {**EAGER, "model.max_seq_len": 4, "n_step": n_step, "train_batch_size": 64}
    config |= {"replay_buffer_config.replay_burn_in": burn_in}
    config |= {"num_steps_sampled_before_learning_starts": 20}
    hooks = [plugin(make_memory=lambda: Counting(), stats_fn=stats_fn)]
    policy = make(config, hooks, actions=BOX, algorithm="td3")
    last = hookrl.train(policy, Endless(BOX, BOX), 21, report_every=21).metrics[-1]
    assert [last[f"row_{i}"] for i in range(4)] == expected


def test_what_joins_after_the_memory_is_not_remembered():
    space = spaces.Dict(place=BOX, goal=BOX, flag=TWO)
    config = {**EAGER, "model.use_lstm": True, "model.bypass_memory": ["goal", "flag"]}
    policy, obs = make(config, obs=space), {"place": [1, 2], "goal": [0, 0], "flag": 0}
    _, state, extra = policy.compute_single_action(obs)
    for key, value in {"goal": [3, 1], "flag": 1, "place": [0, 0]}.items():
        _, other_state, other = policy.compute_single_action({**obs, key: value})
        assert np.array_equal(state[0], other_state[0]) == (key != "place")
        assert not np.allclose(extra["q_values"], other["q_values"])
    with refused("model.bypass_memory has 'gaol'"):
        make({**config, "model.bypass_memory": ["gaol"]}, obs=space)


@pytest.mark.parametrize("hooks", [[], ["gru"]])
def test_batches_that_pass_together_give_their_own_outputs(hooks):
    def stats_fn(policy, train_batch):
        both = train_batch, train_batch.next()
        alone = tf.concat([policy.forward(x)["action_dist_inputs"] for x in both], 0)
        together = policy.forward(both)["action_dist_inputs"]
        return {"gap": tf.reduce_max(tf.abs(alone - together)), "spread": tf.math.reduce_std(alone)}

    policy = make({**EAGER, **AT_ONCE}, [*hooks, plugin(stats_fn=stats_fn)])
    last = hookrl.train(policy, Anything(BOX, TWO), 3, report_every=3).metrics[-1]
    assert last["gap"] < 1e-4 * last["spread"]


@pytest.mark.slow
@pytest.mark.parametrize("memory_name", ["gru", "transformer"])
@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "sac", "crossq", "iql", "sac+droq"])
def test_it_recalls_the_first_step(algorithm, memory_name):
    name, *hooks = algorithm.split("+")
    config = {"model.lstm_cell_size": 16, "model.max_seq_len": 8, "model.fcnet_hiddens": [32]}
    config |= {"extensions.transformer.window": 8} if memory_name == "transformer" else {}
    config |= {"extensions.droq.update_multiplier": 1} if hooks else {}
    config |= {"critic_hiddens": [32]} if name == "crossq" else {}
    policy = make(config, [memory_name, *hooks], env=Recall(), algorithm=name)
    assert (
        hookrl.train(policy, Recall, 10_000 if name in ("ppo", "dqn") else 4000).execution
        == "fused"
    )
    assert hookrl.evaluate(policy, Recall, 40).mean_return > 0.95
