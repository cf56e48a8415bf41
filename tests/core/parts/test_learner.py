import keras
import numpy as np
import pytest
import tensorflow as tf

import hookrl
from hookrl import HookRLError, hookimpl
from support import (
    AT_ONCE,
    MODES,
    RAW,
    assert_same_weights,
    close,
    make,
    plugin,
    random_batch,
    slow,
    toy_loss,
    with_toy_losses,
)
from support.envs import Counter

SGD = plugin("Sgd", optimizer=lambda: keras.optimizers.SGD(1.0))


class Chain:
    """With plain SGD, `a` rises by 1 at each update, and `b` by `a` at every second one."""

    @hookimpl
    def setup(self, policy):
        self.a, self.b = (policy.track(name, tf.Variable(0.0)) for name in "ab")
        policy.add_objective("a", [self.a])
        policy.add_objective("b", [self.b], every=2)

    @hookimpl
    def loss(self, objective):
        return {"a": -self.a, "b": -self.a * self.b}.get(objective)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_objectives_step_in_order_and_see_the_earlier_steps(mode):
    extra = plugin(extra_loss=lambda model: toy_loss(model, 1000.0))
    policy = make({**AT_ONCE, "execution": mode}, [SGD, Chain(), extra], env=Counter())
    stats = hookrl.train(policy, Counter(), 4).metrics[-1]
    assert (policy.tracked["a"], policy.tracked["b"], policy.num_grad_updates) == (4, 2 + 4, 4)
    assert stats["loss"] > 1000 and stats["a_loss"] == -3
    grads = policy.compute_gradients(random_batch(policy))[0]
    assert (set(grads), grads["a"], grads["b"]) == ({"main", "a", "b"}, [-1], [-4])


def test_compute_then_apply_equals_learn_on_batch():
    one, two = make({"grad_clip": 0.1}), make({"grad_clip": 0.1})
    for seed in range(3):
        batch = random_batch(one, 4 + seed, seed)
        grads, info = one.compute_gradients(batch)
        one.apply_gradients(grads)
        close(info["td_error"], two.learn_on_batch(batch)["td_error"])
    assert_same_weights(one, two, atol=1e-7)
    assert one.num_grad_updates == two.num_grad_updates == 3


@pytest.mark.parametrize(
    ("by", "first", "second"),
    [
        ("value", [2, 2], [2]),
        ("norm", [1.2, 1.6], [2]),
        ("global_norm", [6 / 13, 8 / 13], [24 / 13]),
    ],
)
@with_toy_losses
def test_grad_clip_by(by, first, second):
    def loss(model):
        return 3 * model.weights[3][0] + 4 * model.weights[3][1] + 12 * model.weights[1][0]

    policy = make({"grad_clip": 2, "grad_clip_by": by}, [plugin(loss=loss)])
    grads, info = policy.compute_gradients(random_batch(policy))
    close([*grads[3], grads[1][0], info["learner_stats"]["grad_gnorm"]], [*first, *second, 13])
    assert grads[0] is None


def test_a_gradient_that_is_not_finite_skips_the_update_and_is_counted():
    def extra_loss(policy, model):
        return model.weights[1][0] * tf.where(policy.num_grad_updates < 3, np.nan, 0.0)

    policy = make(AT_ONCE | RAW, [plugin(extra_loss=extra_loss)], env=Counter())
    before = policy.get_weights()
    assert hookrl.train(policy, Counter, 3, report_every=3).metrics[0]["skipped_updates"] == 3
    assert_same_weights(policy, before)
    assert hookrl.train(policy, Counter, 1).metrics[0]["skipped_updates"] == 0
    assert np.isfinite(policy.get_weights(flat=True)).all()


def test_stats_say_how_old_the_batch_is():
    config = {"rollout_fragment_length": 4, "num_epochs": 3, "lr": 0.25}
    policy = make(config, env=Counter(), algorithm="reinforce")
    stats = hookrl.train(policy, Counter(), 8, report_every=4).metrics[-1]
    assert (stats["policy_lag"], stats["num_grad_updates"], stats["cur_lr"]) == (1, 6, 0.25)


def test_a_variable_as_a_stat_or_a_fetch_comes_back_as_its_value():
    level = tf.Variable(2.0, trainable=False)
    shows = plugin(
        "Shows", stats_fn=lambda: {"a": level}, extra_learn_fetches_fn=lambda: {"b": level}
    )
    policy = make({"execution": "eager"}, [shows])
    info = policy.learn_on_batch(random_batch(policy))
    level.assign(3.0)
    assert (info["learner_stats"]["a"], info["b"]) == (2, 2)


@pytest.mark.parametrize("algorithm", ["simple_q", "dqn"])
def test_an_existing_model_is_shared(algorithm):
    one = make({"model.fcnet_activation": "tanh"}, algorithm=algorithm)
    two = make({"seed": 1}, existing_model=one.model, algorithm=algorithm)
    batch = random_batch(one)
    close(two.target_model(batch["obs"]), one.model(batch["obs"]))
    two.learn_on_batch(batch)
    assert two.model is one.model and two.target_model is not one.target_model
    assert (one.model.get_weights()[0] != two.target_model.get_weights()[0]).any()


def test_learning_on_slices_of_a_loaded_batch():
    one, two = (make({"train_batch_size": 4}) for _ in range(2))
    batch = random_batch(one, 8)
    assert one.get_num_samples_loaded_into_buffer() == 0
    assert one.load_batch_into_buffer(batch) == one.get_num_samples_loaded_into_buffer() == 8
    loaded = one.learn_on_loaded_batch(offset=4)
    direct = two.learn_on_batch({name: column[4:] for name, column in batch.items()})
    close(loaded["td_error"], direct["td_error"])
    assert_same_weights(one, two)
    with pytest.raises(HookRLError, match="Rows 6 to 10"):
        one.learn_on_loaded_batch(offset=6)


def test_weights_are_copies_with_exact_names():
    policy = make()
    policy.learn_on_batch(random_batch(policy))
    weights, flat = policy.get_weights(), policy.get_weights(flat=True)
    policy.get_weights()["model/0/kernel"][:] = 7
    policy.set_weights(policy.get_weights())
    assert_same_weights(policy, weights)
    with pytest.raises(HookRLError, match="no variable 'model/0/kernal'"):
        policy.set_weights({**{n: w + 1 for n, w in weights.items()}, "model/0/kernal": 0})
    assert_same_weights(policy, weights)
    policy.set_weights(flat * 2)
    assert_same_weights(policy, {name: 2 * value for name, value in weights.items()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": [0, 0, np.nan, 0, 0, 0]}, "rewards has NaN or infinity in row 2"),
        ({"rewards": [0]}, "rewards has 1 rows, and obs has 6"),
        (
            {"actions": [0, 1, 2, 0, 0, 0]},
            r"actions is 2.0 in row 2, which is outside Discrete\(2\)",
        ),
        ({"new_obs": None}, "no column 'new_obs'"),
        ({"terminateds": None}, "no column 'terminateds'"),
    ],
)
def test_bad_batches(change, message):
    policy = make()
    batch = {k: v for k, v in {**random_batch(policy), **change}.items() if v is not None}
    with pytest.raises(HookRLError, match=message):
        policy.learn_on_batch(batch)


def test_no_call_traces_again():
    traces = []
    hooks = plugin(extra_action_out_fn=lambda: traces.append(1), stats_fn=lambda: traces.append(1))
    policy = make(hooks=[hooks])
    counts = []
    for rows in (2, 3, 9):
        batch = random_batch(policy, rows)
        policy.learn_on_batch(batch)
        policy.compute_actions(batch["obs"])
        for obs in (batch["obs"][0], [1, rows], np.float64([rows, 0])):
            policy.compute_single_action(obs)
        counts.append(len(traces))
    assert 0 < counts[0] == counts[2]


@pytest.mark.slow
def test_a_retrace_that_repeats_names_its_cause():
    def extra_loss(model, outputs):
        return toy_loss(model, tf.reduce_sum(tf.ones(outputs["td_error"].shape)))

    policy = make(hooks=[plugin(extra_loss=extra_loss)])
    for rows in (2, 3, 4):
        assert policy.learn_on_batch(random_batch(policy, rows))["learner_stats"]["loss"] > rows
    with pytest.warns(RuntimeWarning, match=r"learn_on_batch .*batch\['actions'\].*\(4,\).*\(5,\)"):
        policy.learn_on_batch(random_batch(policy, 5))


@pytest.mark.parametrize("execution", ["auto", "eager"])
def test_the_dummy_pass_leaves_no_trace_even_where_zeros_give_nan(execution):
    def make_model():
        unit = keras.layers.Lambda(lambda x: x / tf.norm(x, axis=1, keepdims=True))
        layers = [unit, keras.layers.BatchNormalization(momentum=0.5), keras.layers.Dense(2)]
        return keras.Sequential([keras.Input((2,)), *layers])

    policy = make({"execution": execution}, [plugin(make_model=make_model), Chain()])
    norm = policy.model.layers[1]
    assert np.isfinite(policy.get_weights(flat=True)).all()
    assert (policy.tracked["a"], policy.num_grad_updates, policy.global_timestep) == (0, 0, 0)
    batch = {**random_batch(policy), "obs": np.tile([3, 4], (6, 1))}
    policy.compute_actions(batch["obs"])
    close(norm.moving_mean, [0, 0])
    policy.learn_on_batch(batch)  # Only this is training, and only for the online model.
    close([norm.moving_mean, policy.target_model.layers[1].moving_mean], [[0.3, 0.4], [0, 0]])


@pytest.mark.parametrize("mode", ["fused", slow("eager")])
def test_an_objective_is_computed_and_logged_only_where_it_steps(mode):
    policy = make({**AT_ONCE, "execution": mode}, [SGD, Chain()], env=Counter())
    stats = hookrl.train(policy, Counter(), 6, report_every=5).metrics
    # It steps when `a` is 2, 4 and 6, and `b` is 0, 2 and 6. A report's first update counts too.
    close([stats[0]["b_loss"], stats[0]["b_grad_gnorm"]], [-8 / 3, (1 + 2 + 4) / 3])
    assert (policy.tracked["b"], stats[1]["b_loss"]) == (12, -36)


@pytest.mark.slow
def test_a_seldom_loss_that_writes_to_a_variable_runs_once_in_each_update():
    class Counting(Chain):
        @hookimpl(specname="setup")
        def track_calls(self, policy):
            self.calls = policy.track("calls", tf.Variable(0.0, trainable=False))

        @hookimpl
        def extra_loss(self, objective):
            if objective == "b":
                self.calls.assign_add(1.0)
            return 0.0

    policy = make({**AT_ONCE, "execution": "fused"}, [SGD, Counting()], env=Counter())
    hookrl.train(policy, Counter(), 5)
    assert (policy.tracked["calls"], policy.tracked["b"]) == (5, 6)
