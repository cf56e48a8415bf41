"""`load` and `resume` under other keys."""

import json

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf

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
    told,
    without_updates,
)

CARTPOLE = "CartPole-v1"


def rate_of(policy):
    return policy.learn_on_batch(random_batch(policy))["learner_stats"]["cur_lr"]


@pytest.mark.parametrize("before", [{"lr": 0.5}, {"lr_schedule": [[0, 0.5], [100, 0.1]]}])
def test_a_new_lr_wins_over_the_optimizers_saved_one(before, tmp_path):
    policy = make({**EAGER, **RAW, **before})
    rate_of(policy)
    policy.save(tmp_path)
    loaded = hookrl.load(tmp_path, config={"lr": 0, "gamma": 0.5, "seed": 3})
    assert (loaded.config.gamma, loaded.config.seed, loaded.num_grad_updates) == (0.5, 3, 1)
    assert rate_of(loaded) == 0
    assert_same_weights(loaded, policy)
    close(rate_of(hookrl.load(tmp_path, config={"lr_schedule": 0.25})), 0.25)


def test_a_rate_that_a_hook_has_adapted_stays_unless_its_key_changes(tmp_path):
    made = []
    hook = plugin(optimizer=lambda config: made.append(keras.optimizers.SGD(config.lr)) or made[-1])
    policy = make(EAGER, [hook])
    made[0].learning_rate = 0.125
    policy.save(tmp_path)
    assert rate_of(hookrl.load(tmp_path, [hook], config={"gamma": 0.5})) == 0.125
    assert rate_of(hookrl.load(tmp_path, [hook], config={"lr": 0.25})) == 0.25


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model.fcnet_hiddens": [9], "lr": 0.1}, r"^model.fcnet_hiddens cannot.*\(2, 8\) to"),
        ({"observation_filter": "NoFilter"}, "^observation_filter cannot"),
        ({"gama": 0.5}, "Did you mean gamma"),
        ([("lr", 1)], "must be a dict"),
    ],
)
def test_a_key_that_would_change_a_shape_is_refused_by_name(keys, message, tmp_path):
    make(EAGER).save(tmp_path)
    with pytest.raises(HookRLError, match=message):
        hookrl.load(tmp_path, config=keys)


@pytest.mark.slow
def test_a_key_that_only_sets_a_first_value_applies_until_that_value_has_been_learnt(tmp_path):
    def setup(policy):
        policy.track("unseeded", tf.Variable(np.random.default_rng().random(), trainable=False))

    hooks = [plugin(setup=setup)]
    policy = make({**EAGER, "initial_alpha": 1}, hooks, algorithm="sac")
    policy.save(tmp_path)
    close(
        hookrl.load(tmp_path, hooks, config={"initial_alpha": 0.1}).tracked["log_alpha"], -2.302585
    )
    policy.tracked["log_alpha"].assign(-1.0)
    policy.save(tmp_path)
    with told("^initial_alpha sets the first value of tracked/log_alpha"):
        loaded = hookrl.load(tmp_path, hooks, config={"initial_alpha": 0.1, "tau": 0.5})
    assert loaded.tracked["log_alpha"] == -1


def test_a_teams_keys_go_to_all_or_to_one(tmp_path):
    hookrl.Team({"a": make(EAGER), "b": make(EAGER)}).save(tmp_path)
    team = hookrl.load(tmp_path, config={"gamma": 0.5, "b.lr": 0.25})
    configs = [(each.config.gamma, each.config.lr) for each in team.policies.values()]
    assert configs == [(0.5, 1e-3), (0.5, 0.25)]


def start(folder, steps=12, algorithm="simple_q", **keys):
    config = {**EAGER, **(AT_ONCE if algorithm == "simple_q" else {}), **keys}
    policy = make(config, algorithm=algorithm, env=gym.make(CARTPOLE))
    return hookrl.train(policy, CARTPOLE, steps, out=folder, eval_every=0).policy


@pytest.mark.slow
def test_a_run_goes_on_under_a_changed_key_and_keeps_it(tmp_path):
    before = start(tmp_path, target_network_update_freq=1000, **RAW)
    resumed = hookrl.resume(tmp_path, 16, config={"lr": 0})
    assert resumed.policy.num_grad_updates == 16
    assert json.loads((tmp_path / "run.json").read_text())["config"]["lr"] == 0
    assert_same_weights(hookrl.resume(tmp_path, 20).policy, before)


@pytest.mark.slow
def test_a_buffer_that_is_not_full_can_grow_and_the_run_is_as_if_it_had_been_larger(tmp_path):
    start(tmp_path / "grown", **{"replay_buffer_config.capacity": 14})
    grown = hookrl.resume(tmp_path / "grown", 24, config={"replay_buffer_config.capacity": 50})
    large = start(tmp_path / "large", 24, **{"replay_buffer_config.capacity": 50})
    assert_same_weights(grown.policy, large)


@pytest.mark.parametrize(
    ("algorithm", "saved", "key", "value"),
    [
        ("simple_q", {"replay_buffer_config.capacity": 4}, "replay_buffer_config.capacity", 50),
        ("simple_q", {}, "replay_buffer_config.capacity", 4),
        ("simple_q", {}, "replay_buffer_config.prioritized_replay", True),
        ("simple_q", {}, "num_envs", 2),
        ("ppo", {}, "num_epochs", 3),
    ],
)
@without_updates
def test_a_key_that_would_change_the_stored_steps_is_refused(
    algorithm, saved, key, value, tmp_path
):
    start(tmp_path, 12, algorithm, **saved)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*.json")}
    with pytest.raises(HookRLError, match=f"^{key} cannot be changed in a run"):
        hookrl.resume(tmp_path, 32, config={key: value, "gamma": 0.5})
    assert files == {path: path.read_bytes() for path in tmp_path.rglob("*.json")}
