"""`policy.call_python`, in acting and in learning."""

import numpy as np
import pytest
import tensorflow as tf

import hookrl
from hookrl import HookRLError
from support import (
    AT_ONCE,
    EAGER,
    MODES,
    RAW,
    assert_same_weights,
    close,
    make,
    plugin,
    random_batch,
    slow,
)
from support.envs import Counter

ROWS = tf.TensorSpec([None])


def rewarding(function):
    def prepare_batch(policy, train_batch):
        train_batch["rewards"] = policy.call_python(function, [train_batch["obs"]], ROWS)

    return plugin(prepare_batch=prepare_batch)


@pytest.mark.parametrize("mode", MODES)
def test_it_is_called_once_each_time_and_does_what_tensorflow_would(mode):
    calls = []

    def by_step(obs):
        calls.append(obs)
        return 3 * obs[:, 1]

    def action_sampler_fn(policy, obs_batch):
        specs = {"odd": tf.TensorSpec([None], tf.int32)}
        result = policy.call_python(lambda x: {"odd": x["t"] % 2}, [{"t": obs_batch[:, 1]}], specs)
        return result["odd"], None, None, []

    def prepare_batch(train_batch):
        train_batch["rewards"] = 3 * train_batch["obs"][:, 1]

    policies, env = [], Counter((5,))
    for hook, execution in [
        (rewarding(by_step), mode),
        (plugin(prepare_batch=prepare_batch), "eager"),
    ]:
        env = Counter((5,))
        hooks = [hook, plugin(action_sampler_fn=action_sampler_fn)]
        policies.append(make({**AT_ONCE, "execution": execution}, hooks, env=env))
        assert hookrl.train(policies[-1], env, 7).execution == execution
        assert env.actions == [0, 1, 0, 1, 0, 0, 1]
    assert len(calls) == 7 and all(type(each) is np.ndarray for each in calls)
    assert_same_weights(*policies, atol=1e-5)


@pytest.mark.parametrize("mode", ["fused", slow("stepwise"), "eager"])
def test_its_exception_is_raised_and_no_weight_changes(mode):
    def fail(obs):
        raise ZeroDivisionError("mine")

    policy = make({**AT_ONCE, **RAW, "execution": mode}, [rewarding(fail)], env=Counter())
    before = policy.get_weights()
    with pytest.raises(ZeroDivisionError, match="mine"):
        hookrl.train(policy, Counter(), 5)
    assert_same_weights(policy, before)


def test_batches_of_any_size_by_hand():
    def stats_fn(policy, train_batch):
        return {
            "median": policy.call_python(np.median, [train_batch["rewards"]], tf.TensorSpec([]))
        }

    policy = make({}, [plugin(stats_fn=stats_fn)])
    for rows in (3, 4):
        batch = random_batch(policy, rows)
        close(policy.learn_on_batch(batch)["learner_stats"]["median"], np.median(batch["rewards"]))


def test_a_result_of_another_shape_is_named():
    policy = make(EAGER, [rewarding(lambda obs: obs)])
    with pytest.raises(HookRLError, match=r"shape \(6, 2\), and its spec asks for \(6,\)"):
        policy.learn_on_batch(random_batch(policy))
