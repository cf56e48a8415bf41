"""Networks standardise their inputs and scale their values. Hooks see the environment's units."""

import gc

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import hookrl
from hookrl.core.models.statistics import InputStatistics, ReturnScale
from support import (
    AT_ONCE,
    EAGER,
    Seen,
    close,
    make,
    plugin,
    refused,
)
from support.envs import Bandit, Counter

KELVIN = spaces.Box(230, 320, (1,))
OWN_TOO = {"observation_filter": "MeanStdFilter"}


def seen(statistics, values):
    values = tf.constant(np.asarray(values, np.float32))
    statistics.observe(values, tf.ones(len(values), tf.bool))
    return statistics


def two_rooms(rows=64):
    """At 240 K the first action pays 1,000, and at 320 K the second. Their mean is 280 ± 40."""
    obs, actions = np.resize(np.float32([240, 320]), (rows, 1)), np.arange(rows) // 2 % 2
    rewards = 1000.0 * (actions == (obs[:, 0] > 280))
    ends = np.ones(rows, bool)
    return {"obs": obs, "new_obs": obs, "actions": actions, "rewards": rewards, "terminateds": ends}


def q_values(policy, obs):
    return policy.compute_actions(np.float32(obs), explore=False)[2]["action_dist_inputs"]


def test_the_first_rows_set_the_statistics_and_what_has_not_varied_shows_as_zero():
    statistics = InputStatistics([2], 1.0)
    close(statistics(tf.constant([300.0, 7.0])), [300, 7])
    seen(statistics, [[240, 5], [320, 5]])
    close(statistics(tf.constant([300.0, 7.0])), [0.5, 0])
    # 15 deviations are 5, and 10 · 5 / (5 + 10) of the tail.
    close(statistics(tf.constant([[880.0, 5], [-1e30, 1e30]])), [[5 + 10 / 3, 0], [-10, 0]], 1e-3)


@pytest.mark.parametrize("is_first", [True, False])
def test_one_wild_value_changes_little(is_first):
    usual = np.random.default_rng(0).normal(300, 2, (4096, 1))
    wild = np.r_[[[1e30], [np.nan]], usual[:62]]
    statistics = InputStatistics([1], 1.0)
    for rows in (wild, usual) if is_first else (usual, wild):
        seen(statistics, rows)
    for _ in range(20):
        statistics.follow(tf.constant(0.5))
    # It counts as 20 deviations away, which adds 400 / 4,160 to the variance.
    close([statistics.mean[0], statistics.std[0]], [300, 2 * 1.047], 0.06)


def test_they_move_by_their_share_and_a_new_element_fades_in():
    statistics = seen(InputStatistics([2], 1.0), [[-1, 0], [1, 0]] * 16)
    seen(statistics, [[-7, -2], [7, 2]] * 16)  # Now the variances are 25 and 2.
    statistics.follow(tf.constant(0.0))
    close(statistics(tf.ones(2)), [1, 0])
    statistics.follow(tf.constant(0.1))
    close(statistics(tf.ones(2)), [0.9, 0.1 / 2**0.5])
    for _ in range(20):
        statistics.follow(tf.constant(0.1))
    close(statistics(tf.ones(2)), [1 / 5, 1 / 2**0.5])


@pytest.mark.parametrize(
    ("values", "shown"),
    [([0, 255], [0, 1]), ([0] * 99 + [255], [0] * 99 + [1]), ([2, 10], [-1, 1])],
    ids=["full", "sparse", "dim"],
)
def test_an_image_keeps_its_fixed_scale_where_its_values_fill_it(values, shown):
    images = np.resize(values, (2, 10, 10))
    statistics = seen(InputStatistics([10, 10], 255.0, is_image=True), images)
    close(statistics(tf.constant(images)), np.resize(shown, images.shape))


@pytest.mark.parametrize(
    ("returns", "scale"),
    [([0, 0], 1), ([0, 0, 0, 8], 2), ([-3, 3], 3), ([12 - 4, 12 + 4], 5)],
    ids=["none", "rare", "spread", "both"],
)
def test_the_scale_of_the_return(returns, scale):
    statistics = seen(ReturnScale(), returns)
    statistics.start()
    close(statistics(), scale)


def test_train_takes_the_scale_from_discounted_returns():
    # Three steps of 2 with γ = ½ give 2, 3 and 3.5, whose mean is 17/6 and variance 7/18.
    env = gym.wrappers.TransformReward(gym.make("MountainCar-v0", max_episode_steps=3), lambda _: 2)
    policy = make({**EAGER, **AT_ONCE, "gamma": 0.5, "rollout_fragment_length": 6}, env=env)
    assert float(policy.return_scale) == 1
    hookrl.train(policy, env, 6)
    close([policy.return_scale, policy.reward_scale], [(7 / 18 + (17 / 24) ** 2) ** 0.5] * 2)


@pytest.mark.parametrize(("gamma", "ends", "share"), [(0.99, 0, 0.04), (0.9, 0, 0.4), (1, 8, 0.5)])
def test_a_reward_is_a_larger_share_of_a_shorter_return(gamma, ends, share):
    policy = make({**EAGER, "gamma": gamma}, obs=KELVIN)
    policy.learn_on_batch({**two_rooms(), "terminateds": np.arange(64) < ends})
    close(policy.reward_scale / policy.return_scale, share)


def test_a_loop_of_ones_own_learns_in_kelvin_and_hooks_see_kelvin():
    spy = Seen("obs", "rewards")
    policy, batch = make({"lr": 1e-2}, [spy], KELVIN), two_rooms()
    for _ in range(300):
        policy.learn_on_batch(batch)
    close(spy.batches[-1]["obs"], batch["obs"])
    close(spy.batches[-1]["rewards"], batch["rewards"])
    close(q_values(policy, [[240], [320]]), [[1000, 0], [0, 1000]], 20)
    close(policy.model(np.float32([[240], [320]])), q_values(policy, [[240], [320]]), 1e-2)


@pytest.mark.parametrize(
    ("space", "low", "high"),
    [(spaces.Box(0, 0.001, (1,)), 0.0002, 0.0004), (spaces.Box(0, 255, (1,), np.uint8), 2, 10)],
    ids=["price", "bytes"],
)
def test_inputs_are_scaled_by_what_they_are_and_not_by_their_bounds(space, low, high):
    features = {}
    spy = plugin(
        stats_fn=lambda policy, train_batch: features.update(x=policy.features(train_batch))
    )
    policy = make(EAGER, [spy], spaces.Dict(x=space), algorithm="bc")
    policy.learn_on_batch({"obs": {"x": np.array([[low], [high]], space.dtype)}, "actions": [0, 1]})
    close(features["x"], [[-1], [1]])


def doubling(hook):
    """A model or an encoder that gives its one input twice."""

    def layers():
        ones = keras.layers.Dense(2, kernel_initializer="ones")
        return keras.Sequential([keras.Input([1]), ones])

    return plugin(**{hook: layers})


@pytest.mark.parametrize(("key", "shown", "scale"), [("auto", 320, 1), ("MeanStdFilter", 1, 250)])
def test_a_model_of_ones_own_is_scaled_only_on_request(key, shown, scale, tmp_path):
    policy = make({**EAGER, "lr": 0, "observation_filter": key}, [doubling("make_model")], KELVIN)
    policy.learn_on_batch(two_rooms())
    policy.save(tmp_path)
    for each in (policy, hookrl.load(tmp_path, [doubling("make_model")])):
        for model in (each.model, each.target_model):
            close(model(np.float32([[320]])), [[shown * scale] * 2])
        close(q_values(each, [[320]]), [[shown * scale] * 2])


@pytest.mark.parametrize(("key", "shown"), [("auto", 320), ("MeanStdFilter", 1)])
def test_so_is_an_encoder(key, shown):
    policy = make({**EAGER, "lr": 0, "observation_filter": key}, [doubling("make_encoder")], KELVIN)
    policy.learn_on_batch(two_rooms())
    close(policy.model.features(np.float32([[320]])), [[shown] * 2])


def test_a_built_in_model_inside_ones_own_standardises_and_scales_once():
    def make_model(policy):
        return keras.Sequential([keras.Input([1]), policy.build_model()])

    config = {**EAGER, "observation_filter": "MeanStdFilter"}
    plain, nested = make(config, obs=KELVIN), make(config, [plugin(make_model=make_model)], KELVIN)
    nested.model.set_weights(plain.model.get_weights())
    for policy in (plain, nested):
        policy.learn_on_batch(two_rooms())
    close(q_values(nested, [[250]]), q_values(plain, [[250]]))


def test_a_standardizer_serves_a_model_of_ones_own_and_names_a_wrong_column():
    def make_model(policy):
        ones = keras.layers.Dense(2, kernel_initializer="ones")
        return keras.Sequential([keras.Input([1]), policy.standardizer(), ones])

    policy = make({**EAGER, "lr": 0}, [plugin(make_model=make_model)], KELVIN)
    policy.learn_on_batch(two_rooms())
    close(q_values(policy, [[360]]), [[2, 2]])
    with refused("Did you mean prev_rewards"):
        make(hooks=[plugin(setup=lambda policy: policy.standardizer("prev_reward"))])


def test_a_column_that_only_acting_standardises_gets_its_statistics():
    layers = {}

    def setup(policy):
        policy.add_info_column("clock")
        layers["clock"] = policy.standardizer("clock")

    def extra_action_out_fn(input_dict):
        return {"shown": layers["clock"](input_dict["clock"])}

    hooks = [plugin(setup=setup, extra_action_out_fn=extra_action_out_fn)]
    config = {**EAGER, "lr": 0, "num_envs": 1, "rollout_fragment_length": 2}
    policy = make(config, hooks, env=Counter(), algorithm="a2c")
    hookrl.train(policy, Counter(), 2)  # Its clock shows 0.5 and 1.5.
    close(policy.compute_single_action([0, 0], info={"clock": 2})[2]["shown"], 2)


def test_only_the_heads_that_give_values_are_scaled():
    models = {}

    def setup(policy):
        bare = {"fcnet_hiddens": []}
        models["plain"] = policy.build_model({"values": 1, "logits": 2}, bare)
        models["critic"] = policy.build_model({"q": 2, "logits": 5}, bare, role="critic")
        models["named"] = policy.build_model({"a": 5, "values": 1}, bare, values=["a"])
        for model in models.values():
            model.set_weights([np.full_like(x, x.ndim == 1) for x in model.get_weights()])

    policy = make(EAGER, [plugin(setup=setup)], KELVIN)
    policy.learn_on_batch(two_rooms())
    outputs = {name: model(np.float32([[0]])) for name, model in models.items()}
    assert {n: {k: float(x[0, 0]) for k, x in own.items()} for n, own in outputs.items()} == {
        "plain": {"values": 250, "logits": 1},
        "critic": {"q": 250, "logits": 1},
        "named": {"a": 250, "values": 1},
    }
    with refused("no output"):
        make(hooks=[plugin(setup=lambda policy: policy.build_model(values=["value"]))])


@pytest.mark.parametrize("key", ["auto", "NoFilter"])
@pytest.mark.parametrize("lr", [0, 1e-7])
@pytest.mark.slow
def test_after_a_warm_start_the_inputs_stay_as_the_weights_know_them(key, lr):
    wide = spaces.Box(-12, 12, (2,))
    logs = {"obs": np.random.default_rng(0).uniform([-1, -12], [1, 12], (64, 2))}
    clone = make({**EAGER, "observation_filter": key}, obs=wide, algorithm="bc")
    clone.learn_on_batch({**logs, "actions": (logs["obs"][:, 0] > 0) * 1})
    config = {**EAGER, "lr": lr, "num_envs": 1, "rollout_fragment_length": 64, "num_epochs": 1}
    model = {"fcnet_hiddens": [8], "fcnet_activation": "relu"}
    policy = make({**config, "model": model}, obs=wide, algorithm="ppo")
    policy.warm_start(clone)
    hookrl.train(policy, Bandit(policy.action_space, float, wide), 128)
    obs = [[-12, 3], [0.5, 0], [11, -11]]
    close(q_values(policy, obs), q_values(clone, obs), 1e-4)


@pytest.mark.slow
def test_at_the_rate_0_a_trained_policy_acts_as_before_wherever_it_goes_on(tmp_path):
    policy = make({**EAGER, **AT_ONCE}, obs=KELVIN)
    policy.learn_on_batch(two_rooms())
    policy.save(tmp_path)
    later = hookrl.load(tmp_path, config={"lr": 0})
    hookrl.train(later, Bandit(policy.action_space, float, KELVIN), 16)
    close(q_values(later, [[230], [300]]), q_values(policy, [[230], [300]]), 0)


def test_gradients_bring_their_statistics_to_a_policy_that_sees_no_data():
    whole, worker, server = (make(EAGER, obs=KELVIN) for _ in range(3))
    for _ in range(2):
        whole.learn_on_batch(two_rooms())
        server.apply_gradients(worker.compute_gradients(two_rooms())[0])
        worker.set_weights(server.get_weights())
    close(q_values(server, [[250], [300]]), q_values(whole, [[250], [300]]))


def test_without_them_it_and_its_workers_agree_on_raw_inputs():
    worker, server = (make(EAGER, obs=KELVIN) for _ in range(2))
    server.apply_gradients([0 * each for each in worker.compute_gradients(two_rooms())[0]])
    worker.set_weights(server.get_weights())
    worker.compute_gradients(two_rooms())
    raw = make({"observation_filter": "NoFilter", "normalize_rewards": False}, obs=KELVIN)
    for policy in (server, worker):
        close(q_values(policy, [[300]]), q_values(raw, [[300]]))


def test_policies_that_share_a_model_share_its_statistics():
    first = make(EAGER, obs=KELVIN)
    second = make(EAGER, obs=KELVIN, existing_model=first.model)
    second.learn_on_batch(two_rooms())
    assert float(first.return_scale) == 250
    second.update_target()
    close(second.target_model(np.float32([[300]])), q_values(first, [[300]]))


@pytest.mark.parametrize(
    ("first_keys", "raw"),
    [({}, "observations"), ({**OWN_TOO, "normalize_rewards": False}, "values")],
)
def test_a_shared_model_is_not_rescaled_under_the_policy_that_has_it(first_keys, raw):
    first = make({**EAGER, **first_keys}, [doubling("make_model")], KELVIN)
    with refused(f"Another policy uses this Sequential with raw {raw}"):
        make({**EAGER, **OWN_TOO}, obs=KELVIN, existing_model=first.model)
    second = make({**EAGER, **first_keys}, obs=KELVIN, existing_model=first.model)
    close(q_values(first, [[320]]), [[320, 320]])
    del first
    gc.collect()
    with refused(f"Another policy uses this Sequential with raw {raw}"):
        make({**EAGER, **OWN_TOO}, obs=KELVIN, existing_model=second.model)


def test_half_floats_get_inputs_that_are_standardised_already():
    space, obs = spaces.Box(0, 1e6, (1,)), np.float32([[100_000], [100_002]])
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        policy = make(EAGER, obs=space, algorithm="bc")
    finally:
        keras.mixed_precision.set_global_policy("float32")
    policy.learn_on_batch({"obs": obs, "actions": [0, 1]})
    close(policy.model.features(obs), [[-1], [1]])
