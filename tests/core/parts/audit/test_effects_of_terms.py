"""A loss term, a regulariser or an optimizer has its effect, or is refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

from hookrl import HookRLError, hookimpl
from hookrl.distributions import Categorical
from hookrl.testing import Conformance
from support import (
    EAGER,
    RAW,
    assert_same_weights,
    close,
    make,
    plugin,
    random_batch,
    refused,
    told,
)

TORQUE = spaces.Box(-1, 1, (1,))
BOTH_WAYS = pytest.mark.parametrize("way", [EAGER, {}], ids=["eager", "traced"])


class SmallLogits:
    @hookimpl
    def extra_loss(self, policy, train_batch, outputs):
        outputs["size"] = train_batch.mean(tf.square(policy.distribution(train_batch).inputs))
        return outputs["size"]


def gradients(policy):
    return policy.compute_gradients(random_batch(policy))


@pytest.mark.parametrize(("algorithm", "way"), [("sac", EAGER), ("td3", {})])
def test_a_term_serves_the_objective_whose_variables_it_reaches(algorithm, way):
    plain, hooked = (
        make(way | RAW, h, actions=TORQUE, algorithm=algorithm) for h in ([], [SmallLogits()])
    )
    (before, plain_info), (after, info) = gradients(plain), gradients(hooked)
    logits = hooked.model(random_batch(hooked)["obs"]).numpy()
    # The last bias adds to each logit, so the mean square's gradient is 2·Σ logits / their number.
    close(after["actor"][-1] - before["actor"][-1], 2 * logits.sum(0) / logits.size)
    assert info["learner_stats"]["loss"] == plain_info["learner_stats"]["loss"]


def test_a_term_that_another_hook_needs_sooner_cannot_move_to_its_objective():
    needs = plugin("Needs", extra_loss=lambda outputs: 0 * outputs["size"] + outputs["td_error"][0])
    with refused("SmallLogits.extra_loss serves the objective 'critic'.*'actor'"):
        make(EAGER, [needs, SmallLogits()], actions=TORQUE, algorithm="sac")


def test_a_wrapper_of_the_loss_that_reaches_another_objective_is_refused():
    def loss(policy, train_batch):
        return (yield) + train_batch.mean(policy.distribution(train_batch).inputs)

    with refused("Mine.loss serves the objective 'critic'.*'actor'"):
        make(EAGER, [plugin(wrapper=True, loss=loss)], actions=TORQUE, algorithm="td3")


def test_a_hook_whose_caller_was_replaced_is_refused():
    def loss(policy, train_batch):
        return train_batch.mean(policy.distribution(train_batch).inputs)

    with refused("Munchausen.td_target is never called"):
        make(EAGER, ["munchausen", plugin(loss=loss)])


class Head:
    def __init__(self, tracked=True):
        self.is_tracked = tracked

    @hookimpl
    def setup(self, policy):
        self.head = keras.Sequential([keras.Input([policy.num_outputs]), keras.layers.Dense(1)])
        if self.is_tracked:
            policy.track("head", self.head)

    @hookimpl
    def extra_loss(self, outputs):
        return tf.reduce_mean(tf.square(self.head(outputs["q_values"])))


class Constant:
    @hookimpl
    def extra_loss(self, train_batch):
        return train_batch.mean(train_batch["rewards"])


class IdleObjective:
    @hookimpl
    def setup(self, policy):
        policy.add_objective("idle", policy.track("x", tf.Variable(1.0)))

    @hookimpl
    def loss(self, train_batch, objective):
        return train_batch.mean(train_batch["rewards"]) if objective == "idle" else None


DEAD = [
    (Head, "Head.extra_loss uses tracked/head/0/kernel, tracked/head/1/bias, which no objective"),
    (Constant, "Constant.extra_loss returns a term that reaches no variable"),
    (IdleObjective, "objective 'idle', tracked/x/0 get no gradient from IdleObjective.loss"),
]


@BOTH_WAYS
@pytest.mark.parametrize(("hook", "message"), [*DEAD, (lambda: Head(False), "uses Head.head, ")])
def test_what_is_never_trained_is_refused(hook, message, way):
    with refused(message):
        make(way, [hook()])


@pytest.mark.parametrize(("hook", "message"), DEAD)
def test_the_kit_fails_what_is_never_trained(hook, message):
    kit = type("Faulty", (Conformance,), {"algorithm": "simple_q", "hooks": [hook]})()
    with refused(message):
        kit.test_every_hook_has_an_effect()


@BOTH_WAYS
def test_what_is_frozen_or_moved_by_hand_is_not_refused(way):
    class Multiplier(Head):
        @hookimpl(specname="setup")
        def more(self, policy):
            self.weight = policy.track("weight", tf.Variable(1.0))

        @hookimpl
        def setup(self, policy):
            super().setup(policy)
            self.head.trainable = False

        @hookimpl
        def extra_loss(self, outputs):
            return self.weight * super().extra_loss(outputs)

        @hookimpl
        def after_update(self):
            self.weight.assign_add(1.0)

    def compute_gradients_fn():
        (_, first), *rest = yield
        return [(None, first), *rest]

    freeze = plugin(wrapper=True, compute_gradients_fn=compute_gradients_fn)
    policy = make(way, [Multiplier(), freeze])
    policy.learn_on_batch(random_batch(policy))
    assert policy.tracked["weight"] == 2


def dense_model(*before, **options):
    def make_model():
        return keras.Sequential([keras.Input([2]), *before, keras.layers.Dense(2, **options)])

    return plugin("Model", make_model=make_model)


@BOTH_WAYS
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_models_own_losses_count_once(way, by_hand):
    config, l2 = {**way, **RAW, "grad_clip": None}, keras.regularizers.L2
    adds = [plugin(extra_loss=lambda model: tf.add_n(model.losses))] if by_hand else []
    plain = make(config, [dense_model()])
    policy = make(config, [dense_model(kernel_regularizer=l2(100)), *adds])
    kernel = policy.model.get_weights()[0]
    close(gradients(policy)[0][0] - gradients(plain)[0][0], 200 * kernel, atol=1e-3)


@BOTH_WAYS
def test_an_activity_loss_counts_for_the_training_pass_alone(way):
    class Penalised(keras.layers.Layer):
        def call(self, x):
            self.add_loss(tf.reduce_sum(x))
            return x

    plain, policy = (make(way, [dense_model(*x)], algorithm="dqn") for x in ([], [Penalised()]))
    policy.set_weights(plain.get_weights(flat=True))
    losses = [gradients(each)[1]["learner_stats"]["loss"] for each in (policy, plain)]
    close(losses[0] - losses[1], random_batch(policy)["obs"].sum(), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_loss_scale_gives_the_plain_optimizers_step(by_hand):
    def compute_gradients_fn(tape, optimizer, loss, variables):
        with tape:
            loss = optimizer.scale_loss(loss)
        return list(zip(tape.gradient(loss, variables), variables, strict=True))

    sgd, config = keras.optimizers.SGD, {"grad_clip": None}
    scaled = plugin(optimizer=lambda: keras.optimizers.LossScaleOptimizer(sgd(0.1)))
    own = [plugin(compute_gradients_fn=compute_gradients_fn)] if by_hand else []
    policies = make(config, [plugin(optimizer=lambda: sgd(0.1))]), make(config, [scaled, *own])
    for policy in policies:
        policy.learn_on_batch(random_batch(policy))
    assert_same_weights(*policies, atol=1e-6)


def test_an_extensions_optimizer_keeps_its_own_rate_under_a_schedule():
    class Own:
        @hookimpl
        def setup(self, policy):
            policy.add_objective("own", policy.track("x", tf.Variable(1.0)))

        @hookimpl
        def optimizer(self, objective):
            return keras.optimizers.Adam(0.05) if objective == "own" else None

        @hookimpl
        def loss(self, policy, objective):
            return 1.0 * policy.tracked["x"] if objective == "own" else None

    config = {**EAGER, "lr_schedule": [[0, 3e-4], [1000, 1e-4]]}
    policy = make(config, [Own()])
    close(policy.learn_on_batch(random_batch(policy))["learner_stats"]["cur_lr"], 3e-4, atol=0)
    close(policy.tracked["x"], 1 - 0.05)  # Adam's first step is as long as its rate.
    with told("lr_schedule replaces the learning rate of the optimizer from Mine.optimizer"):
        make(config, [plugin(optimizer=lambda: keras.optimizers.SGD(0.05))])


@BOTH_WAYS
def test_a_pass_after_the_step_has_the_new_weights(way):
    def logits(policy, train_batch):
        return train_batch.mean(policy.distribution(train_batch).inputs)

    def prepare_batch(policy, train_batch):
        train_batch["before"] = logits(policy, train_batch)

    def stats_fn(policy, train_batch):
        return {"before": train_batch["before"], "after": logits(policy, train_batch)}

    hook = plugin(prepare_batch=prepare_batch, stats_fn=stats_fn)
    policy = make({**way, **RAW, "lr": 0.1}, [hook])
    batch = random_batch(policy)
    before = np.mean(policy.model(batch["obs"]))
    stats = policy.learn_on_batch(batch)["learner_stats"]
    close([stats["before"], stats["after"]], [before, np.mean(policy.model(batch["obs"]))])
    assert abs(stats["after"] - before) > 0.01


@BOTH_WAYS
def test_sharpness_aware_minimisation_gets_the_gradient_at_the_moved_weights(way):
    def loss(policy, train_batch):
        return 0.5 * train_batch.mean(tf.square(policy.distribution(train_batch).inputs))

    class Sharpness:
        @hookimpl
        def prepare_batch(self, train_batch):
            self.kept = [train_batch]

        @hookimpl
        def compute_gradients_fn(self, policy, variables):
            variables[1].assign_add([1.0, 1.0])
            with tf.GradientTape() as tape:
                moved = loss(policy, self.kept[0])
            grads = tape.gradient(moved, variables)
            variables[1].assign_sub([1.0, 1.0])
            return list(zip(grads, variables, strict=True))

    hooks = [dense_model(kernel_initializer="zeros"), plugin(loss=loss), Sharpness()]
    # Both outputs are then the bias, 1, and each is one of the mean's two columns.
    close(gradients(make(way, hooks))[0][1], [0.5, 0.5])


@BOTH_WAYS
def test_a_tape_inside_the_loss_sees_its_own_pass(way):
    def extra_loss(policy, train_batch, outputs):
        with tf.GradientTape() as tape:
            tape.watch(train_batch["obs"])
            q_values = policy.distribution(train_batch).inputs
        outputs["slope"] = train_batch.mean(tape.gradient(q_values, train_batch["obs"]))
        return outputs["slope"]

    hook = plugin(extra_loss=extra_loss, stats_fn=lambda outputs: {"slope": outputs["slope"]})
    policy = make(way, [dense_model(kernel_initializer="ones"), hook])
    close(gradients(policy)[1]["learner_stats"]["slope"], 2)


@BOTH_WAYS
def test_two_passes_in_training_mode_have_two_masks_and_plain_ones_share_one(way):
    def extra_loss(policy, train_batch, outputs):
        def gap(**mode):
            one, two = (policy.forward(train_batch, **mode) for _ in range(2))
            return tf.reduce_sum(tf.abs(one["action_dist_inputs"] - two["action_dist_inputs"]))

        outputs["gaps"] = {"asked": gap(training=True), "plain": gap()}
        return outputs["gaps"]["asked"]

    hook = plugin(extra_loss=extra_loss, stats_fn=lambda outputs: outputs["gaps"])
    stats = gradients(make(way, [dense_model(keras.layers.Dropout(0.5)), hook]))[1]["learner_stats"]
    assert stats["asked"] > 1 and stats["plain"] == 0


@pytest.mark.parametrize(
    "layer", [keras.layers.BatchNormalization, lambda: keras.layers.Dropout(0.1)]
)
def test_a_model_that_trains_otherwise_than_it_acts_is_refused_where_ratios_need_both(layer):
    with refused("Model.make_model gives other outputs in training than in acting"):
        make({**EAGER, "lr": 0}, [dense_model(layer())], algorithm="ppo")
    make(EAGER, [dense_model(layer())], algorithm="a2c")


def test_the_gradients_of_another_policy_are_applied():
    worker, server = (make(EAGER, ["rnd"]) for _ in range(2))
    grads = gradients(worker)[0]
    for policy in (worker, server):
        policy.apply_gradients(grads)
    close(server.model.get_weights()[0], worker.model.get_weights()[0], atol=0)
    assert server.num_grad_updates == 1

    server = make(EAGER, ["rnd", plugin(after_update=lambda outputs: outputs["td_error"])])
    with refused(r"(?s)Mine.after_update failed.*no outputs..td_error.*computed elsewhere"):
        server.apply_gradients(grads)


def test_a_distribution_that_ignores_the_target_network_is_refused():
    def action_distribution_fn(policy, input_dict):
        return policy.forward(input_dict)["action_dist_inputs"], Categorical, []

    hook = plugin(action_distribution_fn=action_distribution_fn)
    with refused("Mine.action_distribution_fn is also asked about another model"):
        make(EAGER, [hook])
    with told():
        make(EAGER, [hook], algorithm="a2c")


def test_a_loss_that_leaves_out_the_weights_of_prioritised_replay_is_refused():
    def loss(policy, train_batch, outputs):
        outputs["q_values"] = policy.distribution(train_batch).inputs
        outputs["td_error"] = outputs["q_values"][:, 0] - train_batch["rewards"]
        return train_batch.mean(tf.square(outputs["td_error"]))

    with refused('Mine.loss does not read train_batch."weights"'):
        make({**EAGER, "replay_buffer_config.prioritized_replay": True}, [plugin(loss=loss)])
    replay = {"prioritized_replay": True, "prioritized_replay_beta": 0}
    for config in ({}, {"replay_buffer_config": replay}):
        make({**EAGER, **config}, [plugin(loss=loss)])


def test_a_model_without_the_output_to_act_on_is_refused():
    hook = plugin(make_model=lambda policy: policy.build_model({"q0": 2, "q1": 2}))
    with pytest.raises(HookRLError, match=r"outputs \['q0', 'q1'\], and none is 'action_dist_"):
        make(EAGER, [hook])
