import concurrent.futures

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import hookrl
from hookrl import HookRLError
from support import close, constant_outputs, make, plugin, random_batch, slow, without_updates
from support.envs import Bandit

shapes = st.sampled_from([(2,), (), (1,), (3, 2), (1, 2, 2)])
bounds = st.sampled_from([(-1, 1), (0.1, 0.3), (2, 10), (-np.inf, np.inf), (0, np.inf), (3, 3)])
floats = st.sampled_from([np.float16, np.float32, np.float64])
leaves = st.one_of(
    st.builds(lambda b, s, d: spaces.Box(d(b[0]), d(b[1]), s, d), bounds, shapes, floats),
    st.builds(spaces.Box, st.just(1), st.just(9), shapes, st.sampled_from([np.uint8, np.int64])),
    st.builds(spaces.Box, st.just(0), st.just(1), shapes, st.just(np.bool_)),
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-2, 2)),
    st.builds(
        lambda shape, start: spaces.MultiDiscrete(np.full(shape, 3), start=np.full(shape, start)),
        shapes.filter(bool),
        st.integers(-2, 2),
    ),
    st.builds(spaces.MultiBinary, shapes.filter(bool)),
)


@st.composite
def nested(draw, depth):
    kind = draw(st.sampled_from(["tuple", "dict", "leaf"])) if depth else "leaf"
    if kind == "leaf":
        return draw(leaves)
    parts = [draw(nested(depth - 1)) for _ in range(draw(st.integers(1, 2)))]
    return (
        spaces.Tuple(parts)
        if kind == "tuple"
        else spaces.Dict(list(zip("za", parts, strict=False)))
    )


nests = nested(2)


def check_acts_and_learns(observation_space, action_space, execution):
    config = {"execution": execution, "rollout_fragment_length": 2, "lr": 0.1}
    policy = make(config, obs=observation_space, actions=action_space, algorithm="reinforce")
    before = policy.get_weights(flat=True)
    env = Bandit(action_space, lambda action: 1.0, observation_space)  # It checks each action.
    assert hookrl.train(policy, env, 4).metrics[-1]["skipped_updates"] == 0
    assert np.isfinite(policy.learn_on_batch(random_batch(policy))["learner_stats"]["loss"])
    for explore in (True, False):
        action = policy.compute_single_action(observation_space.sample(), explore=explore)[0]
        assert action_space.contains(action)
    return before, policy


@pytest.mark.slow
@settings(max_examples=12)
@given(nests, nests)
def test_any_nested_spaces(observation_space, action_space):
    check_acts_and_learns(observation_space, action_space, "eager")


@pytest.mark.slow
@settings(max_examples=6)
@given(nests, nests)
def test_any_nested_spaces_fused(observation_space, action_space):
    check_acts_and_learns(observation_space, action_space, "fused")


@pytest.mark.parametrize("execution", [slow("fused"), slow("stepwise"), "eager"])
def test_every_kind_of_space_at_once(execution):
    space = spaces.Dict(
        z=spaces.Box(0.1, 0.3, (2, 1), np.float64),
        a=spaces.Tuple([spaces.MultiDiscrete([[2, 3], [4, 5]]), spaces.MultiBinary(2)]),
        b=spaces.Discrete(3, start=-1),
        c=spaces.Box(-np.inf, np.inf, ()),
        d=spaces.Box(0, 9, (1,), np.uint8),
    )
    before, policy = check_acts_and_learns(space, space, execution)
    assert (policy.get_weights(flat=True) != before).any()
    action = policy.compute_single_action(space.sample())[0]
    assert (action["z"].dtype, action["a"][0].shape) == (np.float64, (2, 2))


@pytest.mark.slow
def test_learns_the_best_multi_discrete_action_with_a_start():
    env = Bandit(spaces.MultiDiscrete([3, 2], start=[-1, 5]), lambda a: np.sum(a == [-1, 6]) - 1)
    policy = make({"lr": 0.05, "rollout_fragment_length": 32}, env=env, algorithm="reinforce")
    hookrl.train(policy, env, 1600)
    assert policy.compute_single_action([0.5], explore=False)[0].tolist() == [-1, 6]


@pytest.mark.parametrize(
    "space",
    [
        spaces.Text(3),
        spaces.Graph(spaces.Discrete(2), None),
        spaces.Sequence(spaces.Discrete(2)),
        spaces.OneOf([spaces.Discrete(2)]),
    ],
)
def test_actions_without_a_shape_are_refused_by_name(space):
    with pytest.raises(HookRLError, match=rf"action_space\['x'\] is a {type(space).__name__}"):
        make(actions=spaces.Dict(x=space), algorithm="ppo")


def test_dict_observations_are_matched_by_key():
    box = spaces.Box(0, 9, (1,))
    echo = plugin(extra_action_out_fn=lambda input_dict: {"b": input_dict["obs"]["b"]})
    policy = make(hooks=[echo], obs=spaces.Dict([("b", box), ("a", box)]))
    assert policy.compute_single_action({"a": [1], "b": [2]})[2]["b"] == 2
    rows = [{"a": [1], "b": [2]}, {"b": [3], "a": [4]}]
    close(policy.compute_actions(rows)[2]["b"], [[2], [3]])
    with pytest.raises(HookRLError, match=r"obs\['b'\] is missing"):
        policy.compute_single_action({"a": [1]})


@without_updates
def test_a_box_is_scaled_alike_in_acting_training_and_likelihoods():
    env = Bandit(spaces.Box(2, 10, (1,)), lambda action: 0)
    hooks = [constant_outputs([0.5, -20])]
    policy = make({"lr": 0}, hooks, env=env, algorithm="reinforce")
    hookrl.train(policy, env, 2)
    close([*env.actions, policy.compute_single_action([0])[0]], [[8]] * 3)
    policy = make({}, [constant_outputs([0.5, 0])], env=env, algorithm="reinforce")
    # 10 is 1 in the policy's units: half a standard deviation from the mean.
    close(policy.compute_log_likelihoods([[10]], [[0]]), [-0.125 - 0.5 * np.log(2 * np.pi)])
    unscaled = make({"normalize_actions": False}, hooks, env=env, algorithm="reinforce")
    assert unscaled.compute_single_action([0])[0] == 2


def test_mistaken_observations_are_named():
    env = gym.make("CartPole-v1")
    policy = make(env=env)
    for obs, message in [
        (env.reset(), r"the \(obs, info\) pair"),
        (np.zeros((3, 4)), "it is a batch, where one value"),
        ([0, 0, np.nan, 0], "obs has NaN"),
        ([0, 0], r"shape \(2,\)"),
    ]:
        with pytest.raises(HookRLError, match=message):
            policy.compute_single_action(obs)
    with pytest.raises(HookRLError, match="it is one value, where a batch"):
        policy.compute_actions(np.zeros(4))
    assert policy.global_timestep == 0
    with pytest.raises(HookRLError, match=r"obs has 2, outside Discrete\(3, start=-1\)"):
        make(obs=spaces.Discrete(3, start=-1)).compute_single_action(2)


def test_a_nan_action_never_reaches_the_environment():
    env = Bandit(spaces.Box(-1, 1, (1,)), float)
    sampler = plugin(
        action_sampler_fn=lambda obs_batch: (obs_batch * tf.constant(np.nan), None, None, [])
    )
    with pytest.raises(HookRLError, match="At step 1: The policy chose an action that is NaN"):
        hookrl.train(make({}, [sampler], env=env, algorithm="reinforce"), env, 5)
    assert not env.actions


def test_single_actions_from_several_threads_keep_apart():
    policy, obs = make(), np.random.default_rng(0).normal(size=(400, 2))
    expected = policy.compute_actions(obs, explore=False)[2]["q_values"]
    policy.compute_single_action(obs[0])
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(policy.compute_single_action, obs))
    np.testing.assert_allclose([extra["q_values"] for *_, extra in results], expected, atol=1e-5)
    assert policy.global_timestep == 801
