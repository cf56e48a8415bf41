"""What a plain-Python hook returns or sets has its effect, or the user is told."""

import csv
import warnings

import numpy as np
import pytest
import tensorflow as tf

import hookrl
from hookrl import hookimpl
from support import AT_ONCE, EAGER, close, make, plugin, random_batch, refused, told
from support.envs import Counter


class Weighted(hookrl.Extension):
    name = "weighted"

    class Config(hookrl.Config):
        coef: float = hookrl.option(1.0, "A weight.")

    @hookimpl
    def setup(self, policy):
        self.count = policy.track("count", tf.Variable(0.0, trainable=False))

    @hookimpl
    def stats_fn(self):
        return {"coef": self.config.coef, "count": self.count.assign_add(1.0)}


def test_one_object_in_several_policies_gives_each_its_own():
    shared = Weighted(coef=2)
    keys = [{"extensions.weighted.coef": 5}, {"extensions.weighted.coef": 0}, {}]
    policies = [make({**EAGER, **each}, [shared]) for each in keys]
    for count in (1, 2):
        for policy, coef in zip(policies, (5, 0, 2), strict=True):
            stats = policy.learn_on_batch(random_batch(policy))["learner_stats"]
            assert (stats["coef"], stats["count"]) == (coef, count)
            assert policy.config.extensions["weighted"]["coef"] == coef


def logged(folder, *hooks):
    policy = make({**AT_ONCE, **EAGER}, hooks, env=Counter())
    hookrl.train(policy, Counter(), 2, out=folder)
    with (folder / "metrics.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_numbers_that_a_hook_adds_or_returns_are_logged(tmp_path):
    def on_train_result(result):
        result.update(numpy=np.float32(1.5), tensor=tf.constant([2]), flag=np.True_)
        return {"returned": 3}

    row = logged(tmp_path, plugin(on_train_result=on_train_result))[-1]
    close([float(row[name]) for name in ("numpy", "tensor", "flag", "returned")], [1.5, 2, 1, 3])


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({"on_train_end": lambda: {"score": 1}}, "Mine.on_train_end returned a dict"),
        ({"on_train_result": lambda: {"note": "hi"}}, "'note' is not logged"),
        ({"on_train_result": lambda: {"timestep": 0}}, "cannot change the metric timestep"),
    ],
)
def test_what_has_no_effect_is_told_once(tmp_path, functions, message):
    with told(message) as caught:
        rows = logged(tmp_path, plugin(**functions))
    assert len(caught) == 1 and [row["timestep"] for row in rows] == ["1", "2"]


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({"on_train_result": lambda: False}, "Mine.on_train_result returned False.*request_stop"),
        ({"validate_spaces": lambda: False}, "Mine.validate_spaces returned False"),
        ({"stats_fn": lambda: {"episodes": 7.0}}, "'episodes', from .*Mine.stats_fn.*not logged"),
        ({"setup": lambda policy: policy.tracked.update(critic=1)}, "tracked cannot be changed"),
        ({"setup": lambda policy: policy.tracked.pop("critic")}, "tracked cannot be changed"),
        (
            {"setup": lambda policy: policy.view_requirements.__setitem__("x", 1)},
            "policy.view_requirements cannot be changed.*add_view",
        ),
    ],
)
def test_what_would_not_be_obeyed_is_refused(tmp_path, functions, message):
    with refused(message):
        logged(tmp_path, plugin(**functions))


def test_a_setting_of_algorithms_on_an_extension_is_refused():
    with refused("Sourced.source has no effect"):
        make(EAGER, [type("Sourced", (Weighted,), {"source": hookrl.Rollouts})()])
    make(EAGER, [type("Named", (Weighted,), {"source": "a paper"})()])


def test_a_warning_is_a_runtime_warning_at_the_users_own_line():
    with pytest.warns(RuntimeWarning) as caught:
        hookrl.get_policy("dqn")(Counter.observation_space, Counter.action_space, {"sigma0": 1})
    assert (caught[0].category, caught[0].filename) == (hookrl.HookRLWarning, __file__)


def test_pluggy_has_nothing_to_say():
    """It warned from Python 3.12 on, and CI runs this on the newest."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        make(EAGER, ["rnd"], algorithm="sac")
    # Its warning about a call's arguments names the caller's file.
    assert not [each for each in caught if "hookspec" in str(each) or "pluggy" in each.filename]


@pytest.mark.parametrize("mode", ["stepwise", "eager"])
@pytest.mark.slow
def test_an_environment_that_asks_the_policy_takes_no_steps_away(mode):
    class Opponent(Counter):
        def step(self, action):
            answers.extend(policy.compute_single_action(self.observe())[0] for _ in range(2))
            return super().step(action)

    policy, env, answers = make({**AT_ONCE, "execution": mode}, env=Counter()), Opponent(), []
    hookrl.train(policy, env, 20)
    assert len(env.actions) == policy.global_timestep == 20
    assert answers[::2] != answers[1::2] != env.actions  # Each call explores by itself.
