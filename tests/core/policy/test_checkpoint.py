import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import hookrl
from hookrl import HookRLError, hookimpl
from hookrl.core.spaces.as_json import same_space, space_from_json, space_to_json
from support import assert_same_weights, make, random_batch


class Dropping:
    @hookimpl
    def make_model(self):
        return keras.Sequential(
            [keras.layers.Dense(8), keras.layers.Dropout(0.5), keras.layers.Dense(2)]
        )

    @hookimpl
    def setup(self, policy):
        self.total = policy.track("total", tf.Variable(0.0))

    @hookimpl
    def after_update(self):
        self.total.assign_add(1.5)


@pytest.fixture(scope="module")
def policy():
    return make()


def test_a_loaded_policy_goes_on_exactly_as_the_saved_one(tmp_path):
    policy = make({"exploration_config.epsilon_timesteps": 10}, [Dropping()])
    batch = random_batch(policy)
    policy.learn_on_batch(batch)
    policy.compute_actions(batch["obs"])
    policy.save(tmp_path)
    loaded = hookrl.load(tmp_path, hooks=[Dropping()])
    assert (loaded.config, loaded.global_timestep, loaded.num_grad_updates) == (policy.config, 6, 1)
    for each in (policy, loaded):
        each.learn_on_batch(batch)
    assert_same_weights(policy, loaded)
    assert loaded.tracked["total"] == 3
    probabilities = [
        each.compute_actions(batch["obs"])[2]["action_prob"] for each in (policy, loaded)
    ]
    np.testing.assert_array_equal(*probabilities)
    with pytest.raises(HookRLError, match=r"saved with the hook Dropping.*hooks=\[Dropping\(\)\]"):
        hookrl.load(tmp_path)


def test_holds_only_json_and_arrays_however_often_it_is_saved(policy, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    policy.save(tmp_path)
    policy.save(tmp_path)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".npz", ".txt"]
    assert json.loads((tmp_path / "checkpoint.json").read_text())["format_version"] == 3


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("*.npz", lambda data: data[:-9], "is damaged: policy-.* does not match"),
        ("*.json", lambda data: data[:99], "is damaged: checkpoint.json cannot be read"),
        ("*.json", lambda data: data.replace(b"0.99", b"0.98"), "is damaged.*checksum"),
        ("*.json", lambda data: data.replace(b'_version": 3', b'_version": 4'), "format version 4"),
    ],
)
def test_refuses_what_it_cannot_trust(policy, tmp_path, pattern, change, message):
    policy.save(tmp_path)
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(HookRLError, match=message):
        hookrl.load(tmp_path)


def test_a_folder_that_is_no_checkpoint(tmp_path):
    with pytest.raises(HookRLError, match="is not a checkpoint"):
        hookrl.load(tmp_path / "nothing")


def test_spaces_round_trip_as_strict_json():
    space = spaces.Dict(
        b=spaces.Box(np.array([-np.inf, 0.1]), np.array([np.inf, 0.3]), dtype=np.float64),
        a=spaces.Tuple(
            [
                spaces.Discrete(3, start=-1),
                spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, 1], [2, 3]]),
                spaces.MultiBinary([2, 2]),
                spaces.Box(0, 255, (3, 3), np.uint8),
                spaces.Box(-np.inf, np.inf, ()),
            ]
        ),
    )
    again = space_from_json(json.loads(json.dumps(space_to_json(space), allow_nan=False)))
    assert again == space and same_space(again, space)
