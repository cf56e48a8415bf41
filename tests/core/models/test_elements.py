"""The encoders of what varies in size, and pointers."""

import functools

import gymnasium as gym
import keras
import numpy as np
import pytest
import tree
from gymnasium import spaces
from gymnasium.spaces import GraphInstance
from hypothesis import given, settings
from hypothesis import strategies as st

import hookrl
from hookrl.core.policy.policy import parts_of
from hookrl.core.spaces.padding import Limits, ObservationReader
from support import AT_ONCE, EAGER, TWO, close, make, plugin, refused
from support.varying import LIMITS, NESTED, PAIR, VARYING, Anything, Largest, draw

EVERYTHING = spaces.Dict(**VARYING, nested=NESTED)
SEEDS = st.integers(0, 10**6)
quickly = settings(max_examples=15, deadline=None, derandomize=True)


def shaken(policy):
    """With no weight at zero, so that every path counts."""
    rng = np.random.default_rng(0)
    for weight in policy.model.trainable_weights:
        weight.assign(rng.normal(0, 0.4, weight.shape))
    return policy


@functools.cache
def policy_with(items):
    config = {**LIMITS, "model.max_items": items, "model.max_edges": items + 2}
    return shaken(make(config, obs=EVERYTHING))


@functools.cache
def pointer(kind="Graph", **keys):
    config = {**LIMITS, "model.points_at": "obs", **{f"model.{k}": x for k, x in keys.items()}}
    return shaken(make(config, obs=VARYING[kind], actions=spaces.Discrete(5), algorithm="bc"))


def outputs(policy, batch):
    return policy.compute_actions(batch, explore=False)[2]["action_dist_inputs"]


def probabilities(policy, obs):
    count = policy.action_space.n
    return np.exp(policy.compute_log_likelihoods(np.arange(count), [obs] * count))


@pytest.mark.slow
@quickly
@given(SEEDS)
def test_padding_changes_no_output(seed):
    rng = np.random.default_rng(seed)
    batch = [draw(EVERYTHING, rng) for _ in range(3)]
    expected = outputs(policy_with(4), batch)
    close(outputs(policy_with(9), batch), expected, atol=1e-4)
    reader = ObservationReader(EVERYTHING, Limits(9, 11))
    slots, arrays = tree.flatten(reader.slots), reader.arrays(batch, True)
    for slot, array in zip(slots, arrays, strict=True):
        if slot.mask:
            mask = arrays[slots.index(slot.mask)]
            is_missing = (mask if slot.choice is None else mask[..., slot.choice]) == 0
            array[is_missing] = 1 if array.dtype.kind == "i" else 50.0
    close(outputs(policy_with(9), reader.nest(arrays)), expected, atol=1e-4)
    assert np.ptp(expected[:, 0]) > 1e-3


@quickly
@given(SEEDS)
def test_reordering_nodes_only_reorders_the_probabilities(seed):
    rng = np.random.default_rng(seed)
    nodes, edges, links = graph = draw(VARYING["Graph"], rng, least=2)
    order, among_edges = rng.permutation(len(nodes)), rng.permutation(len(links))
    moved = GraphInstance(nodes[order], edges[among_edges], np.argsort(order)[links][among_edges])
    before, after = probabilities(pointer(), graph), probabilities(pointer(), moved)
    close(after[: len(nodes)], before[order], atol=1e-4)
    close(before[: len(nodes)].sum(), 1)
    assert not before[len(nodes) :].any()


@pytest.mark.slow
@pytest.mark.parametrize(("hops", "reaches"), [(2, False), (3, True)])
def test_a_node_hears_from_as_far_as_there_are_hops(hops, reaches):
    def score_of_first(last_node):
        nodes = np.array([[0, 1], [1, 0], [1, 1], last_node])
        graph = GraphInstance(nodes, [0, 1, 2], [[0, 1], [2, 1], [2, 3]])
        policy = pointer(element_layers=hops, element_size=16)
        from_whole = policy.model.pointers[0].of_whole.kernel
        from_whole.assign(np.zeros(from_whole.shape))
        return outputs(policy, [graph])[0, 0]

    assert (abs(score_of_first([0, 0]) - score_of_first([-1, -1])) > 1e-6) == reaches


def test_order_counts_in_a_sequence_and_in_text():
    base = draw(EVERYTHING, np.random.default_rng(1))
    first, second = {"kind": 2, "size": [1, 0]}, {"kind": 3, "size": [0, 1]}
    for key, one, other in [("Sequence", (first, second), (second, first)), ("Text", "ab", "ba")]:
        found = outputs(policy_with(4), [{**base, key: one}, {**base, key: other}])
        assert abs(found[0] - found[1]).max() > 1e-4


def test_the_statistics_are_of_real_elements_alone():
    space = spaces.Sequence(spaces.Box(-np.inf, np.inf, (1,)), stack=True)
    policy = make({**EAGER, **LIMITS}, obs=space)
    obs = [np.array([[10.0]]), np.array([[12.0], [14.0]]), np.zeros((0, 1))]
    steps = {"actions": [0] * 3, "rewards": [0] * 3, "terminateds": [True] * 3}
    policy.learn_on_batch({"obs": obs, "new_obs": obs, **steps})
    (statistics,) = parts_of(policy).networks.units.observations().leaves.values()
    close(statistics.mean, [12])
    close(statistics.std, [np.sqrt(8 / 3)])


@pytest.mark.slow
def test_stacked_frames_point_into_the_latest():
    config = {**AT_ONCE, "model.points_at": "numbers", "model.framestack": 3}
    policy = make(config, env=Largest())
    assert hookrl.train(policy, Largest, 40).execution == "fused"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "hooks", "steps"),
    [
        ("dqn", [], 4000),
        ("ppo", [], 15_000),
        ("pqn", [], 30_000),
        ("sac", [], 3000),
        ("dqn", ["gru"], 5000),
    ],
)
def test_a_pointer_learns_on_four_and_plays_eight(tmp_path, algorithm, hooks, steps):
    config = {"model.points_at": "numbers", "model.element_size": 8, "gamma": 0.5}
    if algorithm == "dqn":
        config |= {"train_batch_size": 32, "exploration_config.epsilon_timesteps": 2000}
    policy = make(config, hooks, env=Largest(), algorithm=algorithm)
    assert hookrl.train(policy, Largest, steps).execution == "fused"
    policy.save(tmp_path / "saved")
    larger = hookrl.load(tmp_path / "saved", config={"model.max_items": 8})
    assert larger.action_space == spaces.Discrete(8)
    # Chance earns 1 + 1/2 + … + 1/8, which is 2.7.
    assert hookrl.evaluate(larger, functools.partial(Largest, 8), 20).mean_return > 6
    close(*(hookrl.evaluate(x, Largest, 5, seed=1).returns for x in (policy, larger)))


@pytest.mark.slow
def test_a_pointer_bears_the_empty_last_step_of_a_vector_env():
    policy = make({**AT_ONCE, "model.points_at": "numbers", "num_envs": 2}, env=Largest())
    assert hookrl.train(policy, gym.vector.SyncVectorEnv([Largest] * 2), 40).steps == 40


def test_a_pointer_obeys_an_action_mask_too():
    space = spaces.Dict(**Largest.observation_space, action_mask=spaces.MultiBinary(4))
    config = {**EAGER, "model.points_at": "numbers"}
    policy = make(config, ["action_mask"], space, spaces.Discrete(4), "ppo")
    obs = {"numbers": np.ones((3, 1)), "action_mask": [1, 0, 1, 1]}
    close(probabilities(policy, obs), [0.5, 0, 0.5, 0])


def test_a_pointer_without_an_element_is_an_error():
    with refused("points at no element"):
        pointer("Sequence").compute_single_action(())


def test_more_elements_than_actions_are_an_error():
    policy = make({**EAGER, "model.points_at": "numbers", "model.max_items": 6}, env=Largest())
    with refused("more elements to choose from than the 4 actions"):
        policy.compute_single_action({"numbers": np.ones((5, 1))})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"config": {"model.points_at": "number"}}, "These have: numbers. Did you mean"),
        ({"actions": PAIR, "algorithm": "ppo"}, "needs Discrete actions"),
        (
            {
                "hooks": [
                    plugin(
                        make_model=lambda policy: policy.build_model(
                            keras.Sequential([keras.layers.Dense(2)])
                        )
                    )
                ]
            },
            "scores one element at a time",
        ),
    ],
)
def test_a_pointer_that_cannot_work_is_refused(keys, message):
    with refused(message):
        make(**{"config": {"model.points_at": "numbers"}, "obs": Largest.observation_space, **keys})


@pytest.mark.slow
def test_images_in_a_sequence_get_a_cnn():
    env = Anything(spaces.Sequence(spaces.Box(0, 255, (6, 6, 1), np.uint8), stack=True), TWO)
    policy = make({**LIMITS, **AT_ONCE}, env=env)
    assert (3, 3, 1, 16) in [tuple(x.shape) for x in policy.model.weights]
    assert hookrl.train(policy, env, 20).execution == "fused"
