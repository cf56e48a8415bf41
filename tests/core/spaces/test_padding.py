"""Observations of varying size, from the environment to the arrays that hooks see."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import tree
from gymnasium import spaces
from gymnasium.spaces import GraphInstance
from hypothesis import given, settings
from hypothesis import strategies as st
from pettingzoo import ParallelEnv

import hookrl
from hookrl.core.spaces.as_json import same_space, space_from_json, space_to_json
from hookrl.core.spaces.padding import Limits, ObservationReader
from support import AT_ONCE, TWO, assert_same_weights, close, make, refused, slow, told
from support.varying import LIMITS, NESTED, PAIR, VARYING, Anything, draw

ALL = [*VARYING.values(), NESTED, spaces.Dict(**VARYING, plain=PAIR)]


def padded(space, value, items=3, edges=2):
    read = ObservationReader(space, Limits(items, edges)).read(value, batched=False)
    return tree.map_structure(lambda x: x.tolist(), read)


def test_a_sequence_is_padded_with_zeros():
    value = ({"kind": 4, "size": [0.5, 1]}, {"kind": 2, "size": [-1, 0]})
    assert padded(VARYING["Sequence"], value) == {
        "items": {"kind": [4, 2, 0], "size": [[0.5, 1], [-1, 0], [0, 0]]},
        "mask": [1, 1, 0],
    }


def test_a_stacked_sequence_has_a_column_for_each_key():
    space = spaces.Sequence(VARYING["Sequence"].feature_space, stack=True)
    found = padded(space, {"kind": np.array([3]), "size": np.ones((1, 2))}, items=2)
    assert found == {"items": {"kind": [3, 0], "size": [[1, 1], [0, 0]]}, "mask": [1, 0]}


@pytest.mark.parametrize("as_json", [False, True])
def test_a_graph_has_a_mask_of_nodes_and_one_of_edges(as_json):
    graph = GraphInstance([[1, 1], [0, 1]], [2], [[1, 0]])
    assert padded(VARYING["Graph"], graph._asdict() if as_json else graph) == {
        "nodes": [[1, 1], [0, 1], [0, 0]],
        "mask": [1, 1, 0],
        "edges": [2, 0],
        "edge_links": [[1, 0], [0, 0]],
        "edge_mask": [1, 0],
    }


def test_a_graph_may_have_no_edges():
    assert padded(VARYING["Graph"], GraphInstance([[1, 1]], None, None))["edge_mask"] == [0, 0]


def test_characters_are_places_among_the_sorted_ones():
    found = padded(VARYING["Text"], "b a")
    assert found == {"items": [2, 0, 1, 0, 0, 0], "mask": [1, 1, 1, 0, 0, 0]}


def test_one_of_has_zeros_for_the_other_spaces():
    found = padded(VARYING["OneOf"], (1, 2), items=1)
    assert found == {"items": ([0, 0], 2, {"items": [[0, 0]], "mask": [0]}), "mask": [0, 1, 0]}


ITEM, NODES = {"kind": 2, "size": [0, 0]}, np.zeros((2, 2))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("Sequence", (ITEM,) * 4, r"obs has 4 elements, and model.max_items is 3"),
        ("Sequence", ({**ITEM, "kind": 1},), r"obs\['kind'\] has 1, outside Discrete\(3, start=2"),
        ("Sequence", ({**ITEM, "size": [0]},), r"obs\['size'\] must hold numbers in the shape"),
        ("Sequence", ({**ITEM, "size": [0, np.nan]},), "has NaN"),
        ("Sequence", ({"kind": 2},), "obs is not a value of Sequence"),
        ("Graph", (np.zeros((4, 2)), None, None), "4 nodes, and model.max_items is 3"),
        ("Graph", (NODES, [0] * 3, [[0, 1]] * 3), "3 edges, and model.max_edges is 2"),
        ("Graph", (NODES, [0], [[0, 2]]), "edge_links must be places among its 2 nodes"),
        ("Graph", (NODES, [0, 1], [[0, 1]]), "obs.edges has 2 entries, where 1 belong"),
        ("Text", "aaaaaaa", "7 characters, and the max_length of its space is 6"),
        ("Text", "ax", "obs has 'x', which is not in Text"),
        ("Text", [1, 2], "obs is not a value of Text"),
        ("OneOf", (3, 0), "the index 3"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(name, value, message):
    with refused(message):
        padded(VARYING[name], value)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from(ALL), st.integers(0, 10**6), st.integers(4, 7))
def test_batches_and_other_limits_give_the_same_arrays(space, seed, other):
    rng, reader = np.random.default_rng(seed), ObservationReader(space, Limits(5, 8))
    values = [draw(space, rng) for _ in range(3)]
    expected = [np.stack(x) for x in zip(*(reader.arrays(x, False) for x in values), strict=True)]
    elsewhere = ObservationReader(space, Limits(other, other + 2)).read(values, True)
    for batch in (values, elsewhere):
        for found, wanted in zip(reader.arrays(batch, True), expected, strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)


def test_padded_rows_past_the_limit_are_refused():
    rows = ObservationReader(VARYING["Sequence"], Limits(9)).read([(ITEM,) * 4], True)
    with refused("obs has 4 elements, and model.max_items is 3"):
        ObservationReader(VARYING["Sequence"], Limits(3)).read(rows, True)


@pytest.mark.parametrize("space", ALL)
def test_a_space_survives_json(space):
    assert space_from_json(space_to_json(space)) == space
    assert [same_space(space, other) for other in ALL] == [space is other for other in ALL]


def test_an_environment_past_the_limit_stops_training_by_name():
    env = Anything(VARYING["Sequence"], TWO)
    with refused(r"from (step|reset)\(\) has [34] elements, and model.max_items is 2"):
        hookrl.train(make({"model.max_items": 2, "execution": "eager"}, env=env), env, 100)


def test_an_action_cannot_vary_in_size():
    with refused("action_space is a Text space"):
        make(actions=VARYING["Text"], algorithm="ppo")


def test_limits_without_such_a_space_are_told_of():
    with told("model.max_items has no effect"):
        make({"model.max_items": 3})


def trained(env, **keys):
    config = {**LIMITS, **AT_ONCE, "num_envs": 2, "train_batch_size": 4, **keys}
    policy = make(config, obs=ALL[-1])
    result = hookrl.train(policy, env, 24)
    assert result.execution == keys.get("execution", "fused")
    return policy


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"execution": "eager"}, {"gym_env_vectorize_mode": "async"}])
def test_every_way_to_step_gives_the_same_weights(keys):
    env = functools.partial(Anything, ALL[-1], TWO)
    assert_same_weights(trained(env), trained(env, **keys), atol=1e-4)


@pytest.mark.slow
def test_a_vector_env_trains():
    env = gym.vector.SyncVectorEnv([functools.partial(Anything, ALL[-1], TWO)] * 2)
    assert trained(env).num_grad_updates > 0


@pytest.mark.parametrize("by_rule", [True, slow(False)])
def test_collected_steps_open_under_other_limits(tmp_path, by_rule):
    env, path = Anything(ALL[-1], TWO), tmp_path / "steps.npz"
    player = (lambda obs: 1) if by_rule else make(LIMITS, env=env)
    steps = hookrl.collect(player, env, 2, seed=3, out=path)
    policy = make({**LIMITS, "model.max_items": 4, "execution": "eager"}, env=env, algorithm="bc")
    assert steps["obs"]["Text"]["mask"].shape == (8, 6)
    before = policy.compute_log_likelihoods(steps["actions"], steps["obs"]).mean()
    hookrl.train(policy, path, 5)
    assert policy.compute_log_likelihoods(steps["actions"], steps["obs"]).mean() > before


def test_a_rule_has_no_limit():
    class Growing(Anything):
        def step(self, action):
            return np.ones((20 * (self.t + 1), 2)), *super().step(action)[1:]

    steps = hookrl.collect(lambda obs: 0, Growing(spaces.Sequence(PAIR, stack=True), TWO), 1)
    close(steps["new_obs"]["mask"].sum(1), [20, 40, 60, 80])
    close(steps["new_obs"]["items"].sum((1, 2)), [40, 80, 120, 160])


def test_minari_is_refused_before_any_step(tmp_path):
    with refused("Write an .npz file"):
        hookrl.collect(lambda obs: 0, Anything(VARYING["Graph"], TWO), 1, out=tmp_path / "steps")


def test_texts_come_from_a_dict_of_columns_and_a_table_says_so(tmp_path):
    policy = make({"execution": "eager", "lr": 0.05}, obs=spaces.Text(3), algorithm="bc")
    (tmp_path / "log.csv").write_text("obs,actions\nno,0\n007,1\n")
    with refused("log.csv cannot hold a Text.* Pass a dict of columns"):
        hookrl.train(policy, tmp_path / "log.csv", 1)
    hookrl.train(policy, {"obs": ["no", "007"], "actions": [0, 1]}, 8)
    assert policy.compute_actions(["007", "no"], explore=False)[0].tolist() == [1, 0]


class Neighbours(ParallelEnv):
    """Two agents that each see a graph."""

    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return VARYING["Graph"]

    def action_space(self, agent):
        return TWO

    def reset(self, seed=None, options=None):
        self.agents, self.rng = list(self.possible_agents), np.random.default_rng(seed)
        return {x: draw(VARYING["Graph"], self.rng) for x in self.agents}, {"a": {}, "b": {}}

    def step(self, actions):
        self.agents, seen = [], {x: draw(VARYING["Graph"], self.rng) for x in actions}
        ends = [dict.fromkeys(actions, x) for x in (True, False)]
        return seen, {x: float(actions[x]) for x in actions}, *ends, {"a": {}, "b": {}}


@pytest.mark.slow
def test_agents_learn_from_graphs_which_make_no_global_state():
    def policy(*hooks):
        config, agents = {**LIMITS, "lr": 0.03}, hookrl.describe_agents(Neighbours)
        return make(config, hooks, VARYING["Graph"], algorithm="a2c", agents=agents)

    learnt = hookrl.train(policy(), Neighbours, 3000).policy
    assert hookrl.evaluate(learnt, Neighbours).mean_return == 1
    with refused("Give the environment a method state"):
        hookrl.train(policy("central_critic"), Neighbours, 8)
