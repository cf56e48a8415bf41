"""What is wrong for certain is refused, and a valid program that looks like it is not."""

import json
import random

import keras
import numpy as np
import pytest
import tensorflow as tf

import hookrl
from hookrl import HookRLError, hookimpl, hookspec
from hookrl._cli.main import main
from hookrl.core.parts.build import excusing
from support import (
    AT_ONCE,
    EAGER,
    RAW,
    assert_same_weights,
    close,
    make,
    plugin,
    random_batch,
    told,
)
from support.envs import Counter

BOTH_WAYS = pytest.mark.parametrize("way", [EAGER, {}], ids=["eager", "traced"])
NAMES = "make_encoder make_source relabel transform_observation make_critic critic_loss soft_value"


@pytest.mark.parametrize("name", [*NAMES.split(), "on_evaluation"])
def test_a_plain_method_with_the_name_of_a_hook_is_refused(name):
    members = {name: lambda self: None, "on_train_end": hookimpl(lambda self: None)}
    with pytest.raises(HookRLError, match=f"Mine.{name} has the name of a hook"):
        make(EAGER, [type("Mine", (), members)()], algorithm="sac")
    sac = hookrl.get_policy("sac")
    hookrl.register_policy("plain_method", type("Mine", (sac.algorithm,), members))
    with pytest.raises(HookRLError, match=f"Mine.{name} has the name of a hook"):
        make(EAGER, algorithm="plain_method")
    with pytest.raises(HookRLError, match=f"Mine.{name} would never be called"):
        type("Mine", (sac,), {name: members[name]})


def test_an_algorithm_cannot_declare_one_of_the_engines_hooks():
    class Own:
        @hookspec
        def relabel(self, rewards):
            """Return other rewards."""

    parent = hookrl.get_policy("simple_q").algorithm
    hookrl.register_policy("clashing", type("Mine", (parent,), {"hookspecs": Own}))
    with pytest.raises(HookRLError, match=r"Mine\.hookspecs declares relabel"):
        make(EAGER, algorithm="clashing")


class Untracked:
    @hookimpl
    def setup(self):
        self.total, self.fixed = tf.Variable(0.0), tf.Variable(7.0)

    @hookimpl
    def after_update(self):
        self.total.assign_add(self.fixed)


class UntrackedInACallback:
    @hookimpl
    def setup(self):
        self.total = tf.Variable(0.0)

    @hookimpl
    def on_train_end(self):
        self.total.assign(21.0)


class UntrackedLater(UntrackedInACallback):
    on_train_end = None

    @hookimpl
    def after_update(self, policy):
        hookrl.ops.when(policy.num_grad_updates == 3, lambda: self.total.assign(21.0))


@pytest.mark.parametrize(
    ("kind", "way"),
    [(Untracked, EAGER), (Untracked, {}), (UntrackedInACallback, EAGER), (UntrackedLater, EAGER)],
)
def test_a_variable_that_changes_is_saved_without_being_tracked(kind, way, tmp_path):
    hook, again = kind(), kind()
    policy = make({**AT_ONCE, **way}, [hook], env=Counter())
    if way:
        hookrl.train(policy, Counter(), 3)
    else:
        for _ in range(3):
            policy.learn_on_batch(random_batch(policy))
    policy.save(tmp_path)
    hookrl.load(tmp_path, [again])
    assert hook.total == again.total == 21
    assert not [name for name in policy.get_weights() if "fixed" in name and "filter" not in name]


def test_a_model_that_a_callback_sets_is_saved_and_a_teacher_is_not(tmp_path):
    class Keeper:
        @hookimpl
        def setup(self, policy):
            self.best, self.teacher = policy.build_model(), policy.build_model()

        @hookimpl
        def stats_fn(self, policy, train_batch):
            policy.forward(train_batch, self.teacher)

        @hookimpl
        def on_train_end(self):
            self.best.set_weights([0 * each + 21 for each in self.best.get_weights()])

    hook, again = Keeper(), Keeper()
    policy = make(EAGER, [hook])
    hook.on_train_end()
    policy.save(tmp_path)
    hookrl.load(tmp_path, [again])
    close(again.best.weights[0], 21)
    assert not [name for name in policy.get_weights() if "teacher" in name]


@BOTH_WAYS
def test_a_changing_variable_that_has_no_name_to_be_saved_under_is_refused(way):
    total = tf.Variable(0.0)
    with pytest.raises(HookRLError, match=r"Mine\.after_update changes a variable.*policy\.track"):
        make(way, [plugin(after_update=lambda: total.assign_add(1.0))])


@pytest.mark.parametrize(
    ("draw", "way"),
    [
        (lambda: tf.random.normal([]), EAGER),
        (lambda: tf.random.normal([]), {}),
        (lambda: tf.random.shuffle([1.0, 2.0], seed=1)[0], {}),
        (lambda: tf.nn.dropout(1.0, 0.5), EAGER),
        (lambda: tf.random.get_global_generator().normal([]), EAGER),
        (lambda: keras.random.normal([]), EAGER),
        (lambda: np.random.normal(), {}),
        (lambda: random.random(), {}),
    ],
)
def test_random_numbers_that_ignore_the_seed_are_refused(draw, way):
    tf.random.get_global_generator(), keras.random.normal([])  # Each makes its state once.
    with pytest.raises(HookRLError, match=r"Mine\.stats_fn.*hookrl\.ops\.random_normal"):
        make(way, [plugin(stats_fn=lambda: {"noise": draw()})])


def test_first_values_from_tf_random_follow_the_seed():
    hook = plugin(setup=lambda policy: policy.track("x", tf.Variable(tf.random.normal([]))))
    one, same, other = (make({**EAGER, "seed": seed}, [hook]).tracked["x"] for seed in (0, 0, 1))
    assert one == same != other
    assert tf.random.normal([]) != tf.random.normal([])


class StartsLater:
    def __init__(self, has_started):
        self.has_started = has_started

    @hookimpl
    def setup(self, policy):
        policy.add_objective("late", policy.track("x", tf.Variable(1.0)), lr=0.5)

    @hookimpl
    def loss(self, policy, train_batch, objective):
        return self.term(policy, train_batch) if objective == "late" else None

    def term(self, policy, train_batch):
        if self.has_started(policy):
            return 1.0 * policy.tracked["x"]
        return train_batch.mean(train_batch["rewards"])


def test_a_term_that_starts_later_in_eager_execution_is_not_refused():
    with told("get no gradient.*at step 0"):
        policy = make(EAGER, [StartsLater(lambda policy: policy.num_grad_updates > 0)])
    for expected in (1, 0.5):  # Adam's first step is as long as its rate.
        policy.learn_on_batch(random_batch(policy))
        close(policy.tracked["x"], expected)


@BOTH_WAYS
def test_a_constant_zero_switches_a_term_or_an_objective_off(way):
    def loss(objective):
        return tf.constant(0.0) if objective == "temperature" else None

    policy = make(way, [plugin(loss=loss, extra_loss=lambda: tf.zeros([]))], algorithm="sac")
    policy.learn_on_batch(random_batch(policy))
    close(policy.tracked["log_alpha"], np.log(0.1), 0)


def test_a_coefficient_that_a_callback_sets_is_not_refused():
    class Annealed:
        @hookimpl
        def setup(self, policy):
            self.coef = policy.track("coef", tf.Variable(1.0))

        @hookimpl
        def extra_loss(self, outputs):
            return self.coef * tf.reduce_mean(outputs["q_values"])

        @hookimpl
        def on_train_result(self):
            self.coef.assign(0.5)

    with told("which no objective trains"):
        make(EAGER, [Annealed()])


def test_columns_that_are_kept_in_step_need_not_be_read():
    def prepare_batch(train_batch):
        return train_batch.replace(obs=2 * train_batch["obs"], new_obs=2 * train_batch["new_obs"])

    make(EAGER, [plugin(prepare_batch=prepare_batch)], algorithm="bc")

    def loss(policy, train_batch):
        values = policy.forward(train_batch)["values"][:, 0]
        return train_batch.mean(policy.distribution(train_batch).entropy() + values)

    make(EAGER, [plugin(loss=loss)], algorithm="a2c")  # It reads no advantages.


def test_dropout_that_leaves_the_actions_alone_is_not_refused():
    def make_model(policy):
        value = keras.Sequential([keras.layers.Dropout(0.5), keras.layers.Dense(1)])
        return policy.build_model({"action_dist_inputs": 2, "values": value})

    with told("other outputs in training"):
        make(EAGER, [plugin(make_model=make_model)], algorithm="ppo")


def test_rows_that_are_rearranged_under_prioritised_replay_change_no_weight():
    def prepare_batch(train_batch):
        return {name: column[::-1] for name, column in train_batch.items()}

    config = {**EAGER, **RAW, "num_steps_sampled_before_learning_starts": 4}
    config["replay_buffer_config.prioritized_replay"] = True
    policy = make(config, [plugin(prepare_batch=prepare_batch)], env=Counter())
    before = policy.get_weights()
    with pytest.raises(HookRLError, match="rearranges or drops rows"):
        hookrl.train(policy, Counter((9,)), 8)
    assert_same_weights(policy, before)


SQUARE = """
import hookrl

class Square:
    @hookrl.hookimpl
    def extra_loss(self, train_batch, outputs):
        return train_batch.mean(outputs["q_values"][:, :1] - train_batch["rewards"])
"""


@pytest.mark.slow
def test_explain_shows_what_train_refuses(tmp_path, capsys):
    (tmp_path / "square.py").write_text(SQUARE)
    flags = ["simple_q", "CartPole-v1", "--hook", f"{tmp_path / 'square.py'}:Square"]
    with told():  # The command prints its warnings itself.
        main(["explain", *flags, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["problems"] == report["refused"] and "[rows, rows]" in report["refused"][0]


def test_a_checkpoint_of_a_policy_that_would_be_refused_opens(tmp_path):
    hook = plugin(extra_loss=lambda: 1.0, setup=lambda policy: policy.refuse("Not this one."))
    with pytest.raises(HookRLError, match=r"Not this one\.\n.*reaches no variable"):
        make(EAGER, [hook])
    with told("reaches no variable", "Not this one"):
        with excusing(faults=True):
            policy = make(EAGER, [hook])
        policy.save(tmp_path / "faulty")
        assert_same_weights(hookrl.load(tmp_path / "faulty", [hook]), policy)
    make(EAGER).save(tmp_path / "sound")
    with pytest.raises(HookRLError, match="reaches no variable"):
        hookrl.load(tmp_path / "sound", [hook])
