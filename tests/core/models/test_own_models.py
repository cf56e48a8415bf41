"""Keras models of a user's own: their state, their losses, their precision, and as critics."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import hookrl
from hookrl import HookRLError, ViewRequirement
from support import AT_ONCE, EAGER, close, make, plugin, random_batch, slow
from support.envs import Counter

TORQUE = spaces.Box(-1, 1, (1,))
BOTH_WAYS = pytest.mark.parametrize("way", [EAGER, {}], ids=["eager", "traced"])


class Recurrent(keras.Model):
    def __init__(self, start=(0.0,), step=lambda state: state + 1):
        super().__init__()
        self.start, self.step, self.head = np.array(start), step, keras.layers.Dense(2)

    def build(self, *shapes):
        pass

    def get_initial_state(self):
        return [self.start]

    def call(self, x, state):
        return self.head(x) + tf.cast(state[0], tf.float32), [self.step(state[0])]


@pytest.mark.parametrize("way", [EAGER, slow({})], ids=["eager", "fused"])
@pytest.mark.parametrize(
    ("start", "step", "expected"),
    [
        ([True], tf.logical_not, np.array([False])),
        ([2**40], lambda state: state + 1, np.array([2**40 + 1])),
        ([0], lambda state: state + 0.5, np.float32([0.5])),
    ],
    ids=["bool", "int", "float from whole numbers"],
)
def test_a_recurrent_state_keeps_its_dtype(start, step, expected, way):
    config = {**way, "num_envs": 1, "rollout_fragment_length": 4, "model.max_seq_len": 2}
    hook = plugin(make_model=lambda: Recurrent(start, step))
    policy = make(config, [hook], algorithm="a2c", env=Counter())
    np.testing.assert_array_equal(policy.compute_single_action([0, 0])[1][0], expected, strict=True)
    assert hookrl.train(policy, Counter(), 4).metrics[-1]["num_grad_updates"] == 1


def test_a_state_that_changes_its_dtype_is_refused():
    with pytest.raises(HookRLError, match=r"state of \['float32'\].*returns one of \['bool'\]"):
        make(EAGER, [plugin(make_model=lambda: Recurrent(step=lambda state: state > 0))])


class Penalised(keras.layers.Layer):
    def call(self, x):
        self.add_loss(tf.constant(100.0) + 0 * tf.reduce_sum(x))
        return x


def loss_of(policy):
    return policy.compute_gradients(random_batch(policy, 3))[1]["learner_stats"]["loss"]


@BOTH_WAYS
@pytest.mark.slow
def test_a_term_from_the_encoder_of_a_recurrent_model_counts_once(way):
    config = {**way, "model.use_lstm": True, "model.lstm_cell_size": 2, "model.max_seq_len": 3}
    plain, penalised = (
        make(config, [plugin(make_encoder=lambda: kind())])  # noqa: B023
        for kind in (keras.layers.Identity, Penalised)
    )
    close(loss_of(penalised) - loss_of(plain), 100, atol=1e-3)


def test_a_term_from_a_branch_counts_eagerly_and_is_refused_in_a_graph():
    def loss(policy, train_batch):
        def zero():
            return 0 * tf.reduce_sum(policy.distribution(train_batch).inputs)

        return tf.cond(policy.num_grad_updates >= 0, zero, lambda: tf.constant(0.0))

    hooks = [plugin(make_encoder=lambda: Penalised(), loss=loss)]
    close(loss_of(make(EAGER, hooks)), 100)
    with pytest.raises(HookRLError, match=r"add_loss.*inside a branch or a loop"):
        make({}, hooks)


def in_half_floats(optimizer, factor, *hooks, **config):
    def make_model():
        return keras.Sequential([keras.Input([2]), keras.layers.Dense(2, dtype="mixed_float16")])

    def loss(policy, train_batch):
        return factor * train_batch.mean(policy.distribution(train_batch).inputs[:, 0])

    own = plugin(make_model=make_model, optimizer=lambda: optimizer, loss=loss)
    return make(config, [own, *hooks])


def own_gradients(tape, loss, variables):
    return list(zip(tape.gradient(loss, variables), variables, strict=True))


def scaled_by_hand(tape, optimizer, loss, variables):
    with tape:
        loss = optimizer.scale_loss(loss)
    return own_gradients(tape, loss, variables)


@pytest.mark.parametrize("gradients", [lambda: None, own_gradients, scaled_by_hand])
@pytest.mark.parametrize("is_dynamic", [True, False])
def test_a_loss_scale_keeps_small_gradients_and_is_not_clipped(is_dynamic, gradients):
    optimizer = keras.optimizers.SGD(1e8, loss_scale_factor=None if is_dynamic else 2.0**15)
    if is_dynamic:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    # The least half float is 6e-8.
    policy = in_half_floats(optimizer, 1e-8, plugin(compute_gradients_fn=gradients), grad_clip=1e-6)
    policy.learn_on_batch(random_batch(policy))
    close(policy.model.weights[1], [-1, 0], atol=0.01)


@BOTH_WAYS
def test_a_loss_scale_that_overflows_comes_down(way):
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0), 2.0**17)
    policy = in_half_floats(optimizer, 1.0, **way)
    batch = {**random_batch(policy, 1), "obs": np.zeros((1, 2))}
    skipped = [policy.learn_on_batch(batch)["learner_stats"]["skipped_updates"] for _ in range(3)]
    assert skipped == [1, 1, 0]  # The greatest half float is just below 2¹⁶.
    close(policy.model.weights[1], [-1, 0])


def critic(view=None, reads=True):
    """Its value is the action."""

    def make_critic():
        obs, actions = keras.Input([2], name="obs"), keras.Input([1], name=view)
        value = keras.layers.Dense(1, kernel_initializer="zeros")(obs)
        if view is None:
            return keras.Model(obs, value)
        model = keras.Model({"obs": obs, view: actions}, value + actions if reads else value)
        model.view_requirements = {view: ViewRequirement("actions")}
        return model

    return plugin(make_critic=make_critic)


@pytest.mark.parametrize(
    ("algorithm", "hook", "way"),
    [("sac", critic(), EAGER), ("sac", critic(), {}), ("td3", critic("a", reads=False), EAGER)],
)
def test_a_critic_that_never_reads_the_actions_is_refused(algorithm, hook, way):
    with pytest.raises(HookRLError, match=r"does not depend on the actions.*view_requirements"):
        make(way, [hook], actions=TORQUE, algorithm=algorithm)


@pytest.mark.parametrize("view", ["actions", "torque"])
def test_a_critic_gets_the_actors_actions_under_any_name(view):
    policy = make({**EAGER, **AT_ONCE}, [critic(view)], actions=TORQUE, algorithm="td3")
    batch = random_batch(policy)
    stats = policy.compute_gradients(batch)[1]["learner_stats"]
    close(stats["mean_q"], batch["actions"].mean())
    close(stats["actor_loss"], -np.tanh(policy.model(batch["obs"])).mean())


def test_a_recurrent_actor_needs_critics_with_memory():
    hooks = [plugin(make_model=lambda: Recurrent())]
    config = {**EAGER, "model.max_seq_len": 2}
    with pytest.raises(HookRLError, match=r"critics have no memory.*model\.use_lstm=true"):
        make(config, hooks, actions=TORQUE, algorithm="sac")
    config |= {"model.use_lstm": True, "model.lstm_cell_size": 3}
    policy = make(config, hooks, actions=TORQUE, algorithm="sac")
    assert [part.shape for part in policy.tracked["critic"].get_initial_state()] == [[3]] * 4
    assert policy.learn_on_batch(random_batch(policy))["learner_stats"]["grad_gnorm"] > 0


def test_a_recurrent_critic_does_not_start_from_the_actors_state():
    def make_critic():
        model = Recurrent([7.0])
        model.head = keras.layers.Dense(2, kernel_initializer="zeros")
        model.head.build([None, 2])
        return model

    hook = plugin(make_model=lambda: Recurrent([1000.0]), make_critic=make_critic)
    policy = make({**EAGER, "model.max_seq_len": 1}, [hook], algorithm="sac")
    batch = {**random_batch(policy, 1), "t": [5]}
    close(policy.compute_gradients(batch)[1]["learner_stats"]["mean_q"], 7)
