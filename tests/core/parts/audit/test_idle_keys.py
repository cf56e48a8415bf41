"""A key that a user has set is read by the hook that replaces its reader, or is refused."""

import keras
import pytest
import tensorflow as tf
from gymnasium import spaces

import hookrl
from hookrl import HookRLError
from hookrl.core.parts.build import excusing
from hookrl.core.policy.policy import parts_of
from support import BOX, EAGER, TWO, assert_same_weights, constant_outputs, make, plugin, told
from support.agent_envs import Drifters, policy_for


def build(config, *hooks, algorithm="dqn", obs=BOX, **more):
    return hookrl.get_policy(algorithm)(obs, TWO, {**config, **EAGER}, hooks=hooks, **more)


def dense(*widths):
    return keras.Sequential([keras.layers.Dense(width) for width in widths])


def greedy(policy, input_dict):
    return policy.distribution(input_dict).deterministic_sample(), None, None, []


MODEL, SAMPLER = plugin(make_model=lambda: dense(2)), plugin(action_sampler_fn=greedy)


@pytest.mark.parametrize(
    ("algorithm", "hook", "key", "value"),
    [
        ("dqn", SAMPLER, "exploration_config.final_epsilon", 0.1),  # As in one preset.
        ("dqn", SAMPLER, "exploration_config.type", "SoftQ"),
        ("sac", SAMPLER, "exploration_config.random_timesteps", 50),
        ("dqn", MODEL, "model.fcnet_hiddens", [96, 96]),
        ("dqn", MODEL, "model.framestack", 4),
        ("ppo", MODEL, "model.framestack", 4),  # Only its critic would get the frames.
        ("sac", MODEL, "model.use_lstm", True),
        ("ppo", MODEL, "vf_share_layers", True),
        (
            "dqn",
            plugin(make_model=lambda policy: policy.build_model(config={"fcnet_hiddens": [4]})),
            "model.fcnet_hiddens",
            [8],
        ),
    ],
)
def test_a_key_that_a_hook_leaves_unread_is_refused(algorithm, hook, key, value):
    with pytest.raises(HookRLError, match=rf"{key} has no effect, as .*Mine\..*Leave it out"):
        build({key: value}, hook, algorithm=algorithm)


def test_filters_are_for_the_encoder_to_read():
    config, image = {"model.conv_filters": [[2, 2, 1]]}, spaces.Box(0, 255, (4, 4, 1), "uint8")
    flat = plugin(make_encoder=lambda: keras.Sequential([keras.layers.Flatten(), dense(2)]))
    with pytest.raises(HookRLError, match=r"conv_filters has no effect, as Mine\.make_encoder"):
        build(config, flat, obs=image)

    def make_encoder(config):
        return keras.Sequential([keras.layers.Flatten(), dense(config.model.conv_filters[0][0])])

    build(config, plugin(make_encoder=make_encoder), obs=image)


@pytest.mark.parametrize(
    "make_model",
    [
        lambda config: dense(*config.model.fcnet_hiddens, 2),
        lambda policy: dense(*policy.config["model"].to_dict()["fcnet_hiddens"], 2),
        lambda policy: policy.build_model(),
        lambda policy: policy.build_model(config=policy.config.model),
    ],
)
def test_a_key_that_the_hook_reads_applies(make_model):
    policy = build({"model.fcnet_hiddens": [5]}, plugin(make_model=make_model))
    assert policy.model.weights[0].shape == (2, 5)


def test_keys_that_still_have_a_use_are_not_refused():
    policy = build({"model.fcnet_hiddens": [5]}, MODEL, algorithm="sac")
    assert policy.tracked["critic"].weights[0].shape == (2, 5)
    build({"model.fcnet_hiddens": [5]}, existing_model=build({"model.fcnet_hiddens": [5]}).model)
    build({"dueling": False}, MODEL)

    def scaled(policy, input_dict):
        scale = policy.config.exploration_config.final_epsilon
        return tf.argmax(scale * policy.distribution(input_dict).inputs, 1), None, None, []

    def only_greedy(policy, input_dict, explore):
        return None if explore else greedy(policy, input_dict)

    for sampler in (scaled, only_greedy):
        build({"exploration_config.final_epsilon": 0.3}, plugin(action_sampler_fn=sampler))


@pytest.mark.parametrize("env", ["CartPole-v1", "LunarLander-v3"])
def test_a_presets_keys_are_not_refused_but_a_change_to_them_is(env):
    config = {**hookrl.preset("dqn", env)[0], "gamma": 0.5}
    policy = build(config, MODEL, SAMPLER)
    assert parts_of(policy).exploration.metrics(0) == {}  # It has no ε to report.
    with pytest.raises(HookRLError, match=r"^exploration_config\.final_epsilon has no effect"):
        build({**config, "exploration_config.final_epsilon": 0.3}, MODEL, SAMPLER)


def test_a_checkpoints_keys_are_not_refused_but_a_change_to_them_is(tmp_path):
    config = {"model.fcnet_hiddens": [5], "exploration_config.final_epsilon": 0.3}
    with excusing(config):
        policy = build(config, MODEL, SAMPLER)
    policy.save(tmp_path)
    with told():
        assert_same_weights(hookrl.load(tmp_path, [MODEL, SAMPLER], config={"gamma": 0.5}), policy)
    with pytest.raises(HookRLError, match="final_epsilon has no effect"):
        hookrl.load(tmp_path, [MODEL, SAMPLER], config={"exploration_config.final_epsilon": 0.4})


def test_noise_and_agent_ids_that_a_model_of_ones_own_lacks_are_refused():
    with pytest.raises(hookrl.HookRLError, match="noisy has no effect"):
        make({**EAGER, "noisy": True}, [constant_outputs([0, 0])], algorithm="dqn")
    with pytest.raises(hookrl.HookRLError, match="agent_id has no effect"):
        policy_for(Drifters(), None, EAGER, ["agent_id", constant_outputs([0, 0, 0])])
