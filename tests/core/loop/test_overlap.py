"""`overlap_updates`."""

import functools
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import hookrl
from support import AT_ONCE, RAW, assert_same_weights, close, make, plugin, refused
from support.worker_envs import Drift

OVERLAP = {**AT_ONCE, "overlap_updates": True}


def acting_on_updates():
    """Each action is a hundredth of the updates so far."""

    def setup(policy):
        policy.track("updates", keras.Variable(0.0, trainable=False))

    def after_update(policy):
        policy.tracked["updates"].assign_add(1.0)

    def action_sampler_fn(policy, obs_batch):
        return tf.zeros_like(obs_batch) + policy.tracked["updates"] / 100, None, None, []

    return plugin(setup=setup, after_update=after_update, action_sampler_fn=action_sampler_fn)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["fused", "stepwise", "eager"])
def test_a_step_begins_before_the_update_that_is_due_and_never_past_the_end(mode, tmp_path):
    log, seen = tmp_path / "log", []

    def steps_begun(expected):
        for _ in range(1000):  # The update waits, so only an overlapping step can arrive.
            if (count := len(log.read_text().split())) >= min(expected, 4):
                break
            time.sleep(0.01)
        seen.append(count)
        return 0

    def stats_fn(policy):
        wanted = policy.tracked["updates"] + 2
        return {"begun": policy.call_python(steps_begun, [wanted], tf.TensorSpec([]))}

    hooks = [acting_on_updates(), plugin("Watch", stats_fn=stats_fn)]
    config = {**OVERLAP, **RAW, "execution": mode, "exploration_config.random_timesteps": 0}
    policy = make(config, hooks, algorithm="sac", env=Drift())
    env = functools.partial(Drift, log=log)
    hookrl.train(policy, env, 4, report_every=4)
    assert seen == [2, 3, 4, 4] and policy.num_grad_updates == 4
    hookrl.train(policy, env, 1)
    close(np.loadtxt(log), [0, 0, 0.01, 0.02, 0.03])


@pytest.mark.slow
def test_a_seed_has_one_result_however_the_run_is_divided_or_timed():
    whole, divided = (make({**OVERLAP, "num_envs": 2}, algorithm="sac", env=Drift()) for _ in "ab")
    hookrl.train(whole, Drift, 60, report_every=60)
    waiting = functools.partial(Drift, seconds=0.003)
    for steps in (2, 34, 24):
        hookrl.train(divided, waiting, steps, report_every=6)
    assert_same_weights(whole, divided)


@pytest.mark.slow
def test_a_failure_during_an_update_is_raised_and_the_next_call_goes_on():
    policy, env = make(OVERLAP, algorithm="sac", env=Drift()), functools.partial(Drift, fails_at=4)
    with pytest.raises(ZeroDivisionError, match="copy 0 failed"):
        hookrl.train(policy, env, 9, report_every=9)
    assert policy.global_timestep == 3
    assert hookrl.train(policy, env, 3).steps == 3


def test_it_is_refused_where_nothing_could_overlap():
    for config, env, message in (
        ({}, Drift(), "overlap_updates needs an id or a factory"),
        ({"num_env_runners": 1}, Drift, "async_env_runners in place of"),
    ):
        with refused(message):
            hookrl.train(make({**OVERLAP, **config}, algorithm="td3", env=Drift()), env, 1)
