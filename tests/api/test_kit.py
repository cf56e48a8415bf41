"""Each check of the conformance kit fails on a plugin with that fault."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

from hookrl import HookRLError, hookimpl
from hookrl.testing import Conformance
from support import slow


class OnlyScalarActions:
    @hookimpl
    def stats_fn(self, train_batch):
        return {"first": tf.ensure_shape(tf.cast(train_batch["actions"][0], tf.float32), [])}


class OneBased:
    @hookimpl
    def action_sampler_fn(self, policy, input_dict):
        return tf.fill(tf.shape(input_dict["seq_lens"]), policy.num_outputs), None, None, []


class CountsInPython:
    calls = 0

    @hookimpl
    def extra_loss(self, model):
        self.calls += 1
        return (-1.0) ** self.calls * tf.reduce_sum(model.weights[0])


class NeedsTheBatchSize:
    @hookimpl
    def stats_fn(self, train_batch):
        return {"mean": tf.reduce_sum(train_batch["rewards"]) / train_batch["rewards"].shape[0]}


class SpareLayer:
    @hookimpl
    def make_model(self, policy):
        return policy.build_model({"action_dist_inputs": policy.num_outputs, "spare": 1})


class SetsAColumnInVain:
    @hookimpl
    def prepare_batch(self, train_batch):
        train_batch["reward"] = 2 * train_batch["rewards"]


class ForgetsToTrack:
    total = 0

    @hookimpl
    def stats_fn(self):
        self.total += 1
        return {"total": self.total}


class OwnRandomness:
    draws = itertools.count(1)

    @hookimpl
    def setup(self, policy):
        noise = np.random.default_rng(next(self.draws)).normal(size=policy.model.weights[0].shape)
        policy.model.weights[0].assign_add(noise)


class Contrary:
    @hookimpl
    def prepare_batch(self, train_batch):
        return train_batch.replace(rewards=-train_batch["rewards"])


FAULTS = {
    "test_builds_on_its_spaces": (OnlyScalarActions, "OnlyScalarActions.stats_fn failed"),
    "test_actions_lie_in_the_space": (OneBased, "index that the action space doesn't have"),
    "test_compiled_equals_eager": (CountsInPython, "differs between compiled and eager"),
    "test_no_retrace": (NeedsTheBatchSize, "traced again"),
    "test_every_variable_gets_a_gradient": (SpareLayer, "get no gradient: model/./kernel"),
    "test_every_hook_has_an_effect": (SetsAColumnInVain, "sets 'reward', which nothing reads"),
    "test_save_and_load": (ForgetsToTrack, "total differs after loading"),
    "test_one_seed_gives_one_result": (OwnRandomness, "differs between two runs with one seed"),
    "test_learns_a_tiny_task": (Contrary, "It earns 0.[0-4]"),
}
CHECKS = [name for name in vars(Conformance) if name.startswith("test_")]
TRAINING = ("test_one_seed_gives_one_result", "test_learns_a_tiny_task")


@pytest.mark.filterwarnings("ignore::hookrl.HookRLWarning")
@pytest.mark.parametrize("check", [slow(name) if name in TRAINING else name for name in CHECKS])
def test_a_check_fails_on_its_fault(check):
    fault, message = FAULTS[check]
    members = {"algorithm": "simple_q", "hooks": [fault]}
    if fault is OnlyScalarActions:
        members.update(algorithm="a2c", action_spaces=(spaces.Discrete, spaces.Box))
    with pytest.raises((AssertionError, HookRLError), match=message):
        getattr(type("Faulty", (Conformance,), members)(), check)()


def test_an_unknown_type_of_observation_is_named():
    members = {"algorithm": "simple_q", "observation_type": "images"}
    with pytest.raises(HookRLError, match=r"cannot be 'images'\. Did you mean image"):
        type("Mine", (Conformance,), members)().test_every_hook_has_an_effect()
