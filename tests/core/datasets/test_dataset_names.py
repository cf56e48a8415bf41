"""A dataset's columns and environment are read as they were meant."""

import gymnasium as gym
import minari
import numpy as np
import pytest

import hookrl
from hookrl.core.base.env_ids.ids import EnvId, recorded_env
from hookrl.core.datasets.files import open_dataset
from support import EAGER, close, make, plugin, told
from support.envs import Counter
from support.inside import dataset_columns

STEPS = {"obs": np.zeros((4, 2)), "actions": np.zeros(4, int)}


def read_t(**columns):
    policy = make(EAGER, algorithm="bc")
    return dataset_columns(policy, open_dataset({**STEPS, **columns}))["t"].tolist()


@pytest.mark.parametrize("name", ["Truncateds", "time_outs", "TimeOuts", "DONE"])
def test_a_column_is_read_whatever_its_case_and_punctuation(name):
    assert read_t(**{name: [0, 1, 0, 0]}) == [0, 1, 0, 1]


@pytest.mark.parametrize("name", ["truncatd", "is_terminal", "weights"])
def test_a_column_that_looks_meant_to_be_read_is_told(name):
    with told(f"column '{name}' is not read"):
        assert read_t(**{name: [0, 1, 0, 0]}) == [0, 1, 2, 3]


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


def test_what_minari_cannot_hold_is_told_when_it_is_written(tmp_path):
    policy = make(EAGER, [reading("a/b")], env=Counter())
    with told("Minari doesn't give 'a/b' and 'new_a/b'"):
        hookrl.collect(policy, Informative("a/b"), 1, out=tmp_path / "steps")


def test_a_minari_dataset_is_evaluated_in_its_own_environment(tmp_path):
    def limit():
        return recorded_env(open_dataset(folder).env, folder)().spec.max_episode_steps

    env, folder = EnvId("CartPole-v1", {"max_episode_steps": 3}), tmp_path / "steps"
    hookrl.collect(make(EAGER, env=env()), env, 1, out=folder)
    assert limit() == 3
    other = gym.make("CartPole-v1", max_episode_steps=7).spec.to_json()
    minari.MinariDataset(folder / "data").storage.update_metadata({"eval_env_spec": other})
    assert limit() == 7
