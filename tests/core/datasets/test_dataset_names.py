"""A dataset's columns and environment are read as they were meant."""

import json

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces

import hookrl
from hookrl import HookRLError
from hookrl.core.datasets.columns import read_steps
from hookrl.core.datasets.files import open_dataset
from hookrl.core.envs.ids import EnvId, recorded_env
from hookrl.core.policy.policy import parts_of
from support import EAGER, close, make, plugin
from support.envs import Counter
from support.inside import dataset_columns

STEPS = {"obs": np.zeros((4, 2)), "actions": np.zeros(4, int)}


@pytest.fixture(scope="module")
def read_t():
    parts = parts_of(make(EAGER, algorithm="bc"))
    return lambda **given: read_steps(parts, open_dataset(STEPS | given), {"obs", "t"})[
        "t"
    ].tolist()


@pytest.mark.parametrize("name", ["Truncateds", "time_outs", "TimeOuts", "DONE"])
def test_a_column_is_read_whatever_its_case_and_punctuation(name, read_t):
    assert read_t(**{name: [0, 1, 0, 0]}) == [0, 1, 0, 1]


@pytest.mark.parametrize("name", ["truncatd", "TimeLimit.truncated", "is_terminal", "episode"])
def test_a_near_miss_is_refused_where_it_would_change_what_is_read(name, read_t):
    column = {name: [0, 0, 1, 1] if name == "episode" else [0, 1, 0, 0]}
    with pytest.raises(HookRLError, match=f"column '{name}' is not read.*rename it"):
        read_t(**column)
    assert read_t(**column, terminals=[0, 1, 0, 0]) == [0, 1, 0, 1]
    assert read_t(**{name: [3, 4, 5, 6]}) == [0, 1, 2, 3]
    assert len(dataset_columns(make(EAGER, algorithm="bc"), open_dataset(STEPS | column))["t"]) == 4


def test_a_near_miss_for_the_truncations_among_dones_is_refused(read_t):
    with pytest.raises(HookRLError, match="'truncatd' is not read"):
        read_t(dones=[0, 1, 0, 1], truncatd=[0, 1, 0, 0])


def test_weights_of_its_own_are_refused_unless_they_are_all_alike():
    policy = make(EAGER, algorithm="bc")
    assert len(dataset_columns(policy, open_dataset({**STEPS, "weights": np.ones(4)}))["t"]) == 4
    with pytest.raises(HookRLError, match="'weights' would not be read"):
        dataset_columns(policy, open_dataset({**STEPS, "weights": [1, 2, 1, 1]}))


def test_fitted_q_evaluation_refuses_shuffled_rows():
    obs = np.random.default_rng(0).permutation(10)[:, None] * np.ones(2)
    steps = {"obs": obs, "new_obs": obs + 1, "actions": [0] * 10, "rewards": [1] * 10}
    with pytest.raises(HookRLError, match="Put the rows in the order of their episodes"):
        hookrl.fitted_q_evaluation(make(EAGER), {**steps, "terminateds": obs[:, 0] == 9}, 1)


class Informative(Counter):
    def __init__(self, key):
        super().__init__()
        self.key = key

    def reset(self, **options):
        return super().reset(**options)[0], {self.key: 7.0}

    def step(self, action):
        return *super().step(action)[:4], {self.key: 7.0 + self.t}


def reading(key):
    return plugin(
        setup=lambda policy: policy.add_info_column(key),
        stats_fn=lambda train_batch: {"seen": train_batch.mean(train_batch[key])},
    )


@pytest.mark.parametrize("name", ["steps.npz", "steps"])
@pytest.mark.parametrize("key", ["reward", "done", "file"])
def test_what_collect_writes_is_read_back_whatever_the_info_is_called(tmp_path, name, key):
    policy = make(EAGER, [reading(key)], env=Counter())
    hookrl.collect(policy, Informative(key), 1, out=tmp_path / name)
    columns = dataset_columns(policy, open_dataset(tmp_path / name))
    close([columns["rewards"], columns[key], columns["t"]], [[1, 2, 3], [7, 8, 9], [0, 1, 2]])


@pytest.mark.parametrize("where", ["info", "obs"])
def test_a_key_that_minari_cannot_hold_is_refused_before_any_step(where, tmp_path):
    env = counter = Informative("km/h")
    if where == "obs":
        space = spaces.Dict({"km/h": env.observation_space})
        env = gym.wrappers.TransformObservation(env, lambda obs: {"km/h": obs}, space)
    policy = make(EAGER, [reading("km/h")] * (where == "info"), env=env)
    with pytest.raises(HookRLError, match=r"cannot hold the key 'km/h'\. Write an \.npz"):
        hookrl.collect(policy, env, 1, out=tmp_path / "new/steps")
    assert not counter.actions and not list(tmp_path.iterdir())
    hookrl.collect(policy, env, 1, out=tmp_path / "steps.npz")
    assert dataset_columns(policy, open_dataset(tmp_path / "steps.npz"))["t"].tolist() == [0, 1, 2]


def test_a_folder_that_minari_would_not_read_back_never_appears(tmp_path):
    policy = make(EAGER, [reading("a\0b")], env=Counter())  # HDF5 ends a name at the zero.
    with pytest.raises(HookRLError, match=r"would not give 'a\\x00b'"):
        hookrl.collect(policy, Informative("a\0b"), 1, out=tmp_path / "steps")
    assert not list(tmp_path.iterdir())


def test_a_minari_dataset_is_evaluated_in_its_own_environment(tmp_path):
    def limit():
        return recorded_env(open_dataset(folder).env, folder)().spec.max_episode_steps

    env, folder = EnvId("CartPole-v1", {"max_episode_steps": 3}), tmp_path / "steps"
    hookrl.collect(make(EAGER, env=env()), env, 1, out=folder)
    assert limit() == 3
    other = gym.make("CartPole-v1", max_episode_steps=7).spec.to_json()
    gymnasium_0_29 = {"autoreset": False, "apply_api_compatibility": False, **json.loads(other)}
    for spec in (other, json.dumps(gymnasium_0_29)):
        minari.MinariDataset(folder / "data").storage.update_metadata({"eval_env_spec": spec})
        assert limit() == 7
