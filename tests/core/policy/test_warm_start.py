import keras
import numpy as np
import pytest
from gymnasium import spaces

from hookrl import HookRLError
from support import BOX, EAGER, TWO, assert_same_weights, close, make, plugin, random_batch, told

FORCE = spaces.Box(-2, 2, (1,), np.float32)
IMAGE = spaces.Box(0, 255, (8, 8, 3), np.uint8)
RELU = {"model.fcnet_activation": "relu"}


def policy_of(algorithm, seed, keys=(), **more):
    return make({**EAGER, "seed": seed, **dict(keys)}, algorithm=algorithm, **more)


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


def test_normalisers_come_along_and_a_missing_one_is_told():
    filtered = {"observation_filter": "MeanStdFilter"}
    clone = policy_of("bc", 1, filtered)
    weights = clone.get_weights()
    clone.set_weights({n: x + 2 if "filter" in n else x for n, x in weights.items()})
    policy = policy_of("ppo", 2, {**RELU, **filtered})
    policy.warm_start(clone)
    close(outputs(policy), outputs(clone))
    with told("normalise.*Set observation_filter to MeanStdFilter"):
        policy_of("ppo", 2, RELU).warm_start(clone)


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
