import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import hookrl
from hookrl import HookRLError
from support import (
    BOX,
    EAGER,
    RAW,
    TWO,
    assert_same_weights,
    close,
    make,
    plugin,
    random_batch,
    told,
)
from support.agent_envs import Signal, policy_for
from support.envs import Bandit

FORCE = spaces.Box(-2, 2, (1,), np.float32)
IMAGE = spaces.Box(0, 255, (8, 8, 3), np.uint8)
PLAIN = {"model.fcnet_use_layernorm": False}
RELU = {"model.fcnet_activation": "relu"}


def policy_of(algorithm, seed, keys=(), **more):
    return make({**EAGER, **RAW, **PLAIN, "seed": seed, **dict(keys)}, algorithm=algorithm, **more)


def outputs(policy):
    obs = random_batch(policy)["obs"]
    return policy.compute_actions(obs, explore=False)[2]["action_dist_inputs"]


@pytest.mark.parametrize(
    ("obs", "actions", "keys"),
    [
        (BOX, TWO, {}),
        (BOX, FORCE, {"model.fcnet_use_layernorm": True}),
        (IMAGE, TWO, {}),
        (BOX, TWO, {"model.use_lstm": True}),
    ],
)
def test_ppo_acts_as_the_cloned_policy_does(obs, actions, keys):
    clone = policy_of("bc", 1, keys, obs=obs, actions=actions)
    policy = policy_of("ppo", 2, {**RELU, **keys}, obs=obs, actions=actions)
    before = policy.get_weights()
    copied, left = policy.warm_start(clone)
    close(outputs(policy), outputs(clone))
    after = policy.get_weights()
    assert sorted(copied + left) == sorted(after)
    assert_same_weights({name: before[name] for name in left}, {name: after[name] for name in left})
    # The value function gets the convolution too, which is a kernel and a bias.
    assert len(copied) == len(clone.get_weights()) + (2 if obs is IMAGE else 0)


def test_statistics_come_along_and_a_policy_without_them_is_refused():
    filtered = {"observation_filter": "MeanStdFilter"}
    clone = policy_of("bc", 1, filtered)
    clone.learn_on_batch(random_batch(clone))
    policy = policy_of("ppo", 2, {**RELU, **filtered})
    policy.warm_start(clone)
    close(outputs(policy), outputs(clone))
    before = (policy := policy_of("ppo", 2, RELU)).get_weights()
    with pytest.raises(HookRLError, match=r"normalise.*Set observation_filter to MeanStdFilter"):
        policy.warm_start(clone)
    assert_same_weights(policy, before)


def test_so_does_the_scale_of_values():
    scaled = {"normalize_rewards": True}
    teacher, plain = policy_of("dqn", 1, scaled), policy_of("dqn", 1)
    for other in (teacher, plain):
        other.learn_on_batch(random_batch(other))
        policy = policy_of("dqn", 2, {**scaled, "lr": 1e-4})
        policy.warm_start(other)
        close(outputs(policy), outputs(other))
        policy.learn_on_batch({**random_batch(policy), "rewards": np.full(6, 1e3)})
        assert policy.return_scale == other.return_scale
    with pytest.raises(HookRLError, match="Set normalize_rewards to true"):
        plain.warm_start(teacher)


def test_layers_of_the_same_shape_with_another_activation_are_not_copied():
    policy, clone = policy_of("ppo", 2), policy_of("bc", 1)
    before = policy.get_weights()
    with pytest.raises(HookRLError, match=r"The other has model.fcnet_activation=relu"):
        policy.warm_start(clone)
    assert_same_weights(policy, before)


def test_a_network_is_copied_only_as_far_as_its_layers_are_alike():
    clone = policy_of("bc", 1, {"model.fcnet_hiddens": [8, 4, 8]})
    policy = policy_of("bc", 2, {"model.fcnet_hiddens": [8, 5, 8]})
    with told(r"Not all of the actor.*model.fcnet_hiddens=\[8, 4, 8\]"):
        copied, _ = policy.warm_start(clone)
    assert copied == ["model/0/kernel", "model/1/bias"]  # The last layer fits, and means nothing.


def test_an_output_layer_for_another_distribution_is_left():
    """A Gaussian of sac is squashed, and an output of td3 goes through tanh."""
    with told("Not all of the actor.*output layers differ"):
        copied, left = policy_of("td3", 2, actions=FORCE).warm_start(
            policy_of("sac", 1, actions=FORCE)
        )
    assert left == [f"{x}/{y}" for x in ("model", "target_model") for y in ("2/kernel", "3/bias")]
    assert "tracked/critic/0/kernel" in copied


def test_critics_come_along_targets_start_as_copies_and_counters_stay():
    teacher, policy = (policy_of("sac", seed, {"lr": 0.1}, actions=FORCE) for seed in (1, 2))
    teacher.learn_on_batch(random_batch(teacher))
    assert policy.warm_start(teacher)[1] == []
    teacher.update_target(1.0)
    assert_same_weights(policy, teacher)
    assert policy.num_grad_updates == 0


def test_a_model_of_ones_own_is_copied_whole_or_not_at_all():
    def own(activation):
        def make_model():
            layers = [keras.layers.Dense(3, activation), keras.layers.Dense(2)]
            return keras.Sequential([keras.Input((2,)), *layers])

        return [plugin(make_model=make_model)]

    clone, policy = policy_of("bc", 1, hooks=own("relu")), policy_of("ppo", 2, hooks=own("relu"))
    policy.warm_start(clone)
    close(outputs(policy), outputs(clone))
    with pytest.raises(HookRLError, match="No weight"):
        policy_of("bc", 2, hooks=own("tanh")).warm_start(clone)


def test_what_cannot_be_copied_from_is_named():
    with pytest.raises(HookRLError, match=r"This one observes Box.*and the other Box"):
        policy_of("bc", 1).warm_start(policy_of("bc", 1, obs=spaces.Box(0, 1, (3,))))
    with pytest.raises(HookRLError, match=r"as hookrl\.load gives"):
        policy_of("bc", 1).warm_start("runs/bc")


def test_the_opponent_of_self_play_is_the_clone():
    keys = {**EAGER, **RELU, "extensions": {"self_play": {"pool_size": 2}}}
    policy = policy_for(Signal(), None, keys, ["self_play"], "ppo")
    clone = policy_of("bc", 1, obs=policy.observation_space, actions=policy.action_space)
    policy.warm_start(clone)
    opponent, pool = (policy.tracked[f"self_play/{name}"] for name in ("opponent", "pool"))
    for own, entries, wanted in zip(opponent.weights, pool, policy.model.weights, strict=True):
        close([own.numpy(), *entries.numpy()], [wanted.numpy()] * 3, atol=0)
    close(outputs(policy), outputs(clone))


def test_a_hooks_copy_of_the_weights_follows_and_its_other_variables_stay():
    def setup(policy):
        for name, value_of in {"anchor": tf.identity, "sums": tf.zeros_like}.items():
            values = [value_of(each) for each in policy.model.weights]
            policy.track(name, [tf.Variable(value, trainable=False) for value in values])

    clone, policy = policy_of("bc", 1), policy_of("bc", 2, hooks=[plugin(setup=setup)])
    clone.set_weights(clone.get_weights(flat=True) + 1)
    policy.warm_start(clone)
    for anchor, sums, wanted in zip(*policy.tracked.values(), clone.model.weights, strict=True):
        close([anchor, sums], [wanted.numpy(), np.zeros(wanted.shape)], atol=0)


def test_the_predictor_of_rnd_comes_with_the_network_that_it_predicts():
    teacher, policy = (policy_of("simple_q", seed, hooks=["rnd"]) for seed in (1, 2))
    assert policy.warm_start(teacher)[1] == ["tracked/rnd/8"]  # Its usual error.


def explored(policy):
    return policy.compute_actions(np.zeros((200, 2)))[0]


@pytest.mark.parametrize(("keys", "is_random"), [({}, False), ({"random_timesteps": 7}, True)])
def test_sac_takes_no_random_first_steps_unless_it_is_told_to(keys, is_random, tmp_path):
    teacher = policy_of("sac", 1, actions=FORCE)
    teacher.model.heads[0].bias.assign([0.5, -10])
    policy = policy_of("sac", 2, {"exploration_config": keys}, actions=FORCE)
    policy.warm_start(teacher)
    policy.save(tmp_path)
    for each in (policy, hookrl.load(tmp_path)):
        assert np.allclose(explored(each), 2 * np.tanh(0.5), atol=0.1) != is_random


def test_epsilon_goes_on_from_where_the_other_policy_is():
    keys = {"exploration_config": {"epsilon_timesteps": 10, "final_epsilon": 0}}
    keys |= {"num_steps_sampled_before_learning_starts": 0, "rollout_fragment_length": 1}
    env = Bandit(TWO, float)
    teacher, policy = (policy_of("simple_q", seed, keys, env=env) for seed in (1, 2))
    hookrl.train(teacher, env, 6)
    policy.warm_start(teacher)
    close(hookrl.train(policy, env, 1).metrics[-1]["cur_epsilon"], 0.3)
