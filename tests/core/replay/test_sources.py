import re

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import hookrl
from hookrl.core.replay.sources import SumTree
from hookrl.core.replay.store import Span
from support import AT_ONCE, Reinforce, Spy, close, make, plugin, without_updates
from support.envs import Bandit, Counter
from support.inside import session_of, store_of


def test_prioritised_frequencies_and_weights():
    buffer = {"capacity": 40, "prioritized_replay": True, "prioritized_replay_beta": 0.7}
    config = hookrl.ReplayConfig(train_batch_size=60_000, replay_buffer_config=buffer)
    replay = hookrl.Replay(config, 2, 1)
    # The ring has gone round: it holds the times 5 to 24 of two environments.
    span = Span(*(tf.constant([time, time], tf.int64) for time in (5, 24, 25)))
    times, envs = np.repeat(np.arange(5, 25), 2), np.tile([0, 1], 20)
    errors = np.random.default_rng(0).normal(size=40).astype(np.float32) * 3
    everything = hookrl.Selection(
        tf.constant(times), tf.constant(envs), tf.ones(40), tf.ones([40, 1], bool)
    )
    replay.learned(span, everything, {"td_error": errors})

    drawn = replay.select(span, 0, 0, tf.constant([1, 2]))
    index = (drawn.times.numpy() - 5) * 2 + drawn.envs.numpy()
    priorities = (np.abs(errors) + 1e-6) ** 0.6
    shares = priorities / priorities.sum()
    close(np.bincount(index, minlength=40) / len(index), shares, atol=0.003)
    weights = (40 * shares[index]) ** -0.7
    close(drawn.weights, weights / weights.max())

    replay.added(span._replace(end=span.end + 1), tf.constant([True, False]))
    close(replay._tree.get(tf.constant([10, 11], tf.int64)), [priorities.max(), priorities[1]])


def test_a_sum_tree_never_draws_a_zero_and_does_not_drift():
    sum_tree = SumTree(5000)
    leaves = tf.constant([0, 17, 4999], tf.int64)
    sum_tree.set(leaves, tf.constant([1e12, 1e-3, 3e-3]))
    sum_tree.set(leaves[:1], tf.constant([0.0]))
    drawn = sum_tree.sample(4000, tf.constant([0, 0])).numpy()
    assert set(drawn) == {17, 4999} and len(sum_tree.levels) == 4
    close(np.mean(drawn == 17), 0.25, atol=0.03)


@pytest.mark.parametrize("prioritized", [False, True])
def test_replay_holds_exactly_the_last_steps(prioritized):
    spy = Spy(512, obs=[2])
    buffer = {"capacity": 10}
    if prioritized:
        buffer.update(prioritized_replay=True, prioritized_replay_alpha=0)
    env = Counter((1000,))
    config = {**AT_ONCE, "train_batch_size": 512, "replay_buffer_config": buffer}
    hookrl.train(make(config, [spy], env=env), env, 37)
    assert set(spy["obs"][:, 1]) == set(range(27, 37))


@pytest.mark.slow
@settings(max_examples=8)
@given(*(st.integers(1, top) for top in (3, 7, 4, 23, 30)), st.integers(40, 90))
def test_the_schedule_with_periods_that_do_not_divide_each_other(
    num_envs, fragment, updates, target_period, start, ticks
):
    def after_update(policy):
        policy.model.weights[-1].assign_add([1.0, 1.0])

    config = {
        "lr": 0,
        "num_envs": num_envs,
        "rollout_fragment_length": fragment,
        "updates_per_iteration": updates,
        "target_network_update_freq": target_period,
        "num_steps_sampled_before_learning_starts": start,
    }
    policy = make(config, [plugin(after_update=after_update)], env=Counter())
    bias = policy.model.get_weights()[-1]
    hookrl.train(policy, Counter, ticks * num_envs, report_every=11)
    made = copied = 0
    size = num_envs * fragment
    for timestep in range(size, ticks * num_envs + 1, size):
        made += updates * (timestep > start)
        if any(t % target_period == 0 for t in range(timestep - size + 1, timestep + 1)):
            copied = made
    assert (policy.global_timestep, policy.num_grad_updates) == (ticks * num_envs, made)
    close(policy.target_model.get_weights()[-1], bias + copied, atol=1e-3)


def test_a_source_of_ones_own():
    class Newest(hookrl.Source):
        capacity, batch_size, updates = 4, 2, 3

        def select(self, span, update, timestep, seed):
            times = span.end - tf.constant([2, 1], tf.int64)
            return hookrl.Selection(times, times * 0, tf.ones(2), tf.ones([2, 1], tf.bool))

    members = {"Config": hookrl.AlgorithmConfig, "source": Newest}
    hookrl.register_policy("newest", type("Own", (Reinforce,), members))
    spy, env = Spy(2, obs=[2]), Counter((100,))
    policy = make({"rollout_fragment_length": 5}, [spy], env=env, algorithm="newest")
    hookrl.train(policy, env, 10)
    assert (spy["obs"][:, 1].tolist(), policy.num_grad_updates) == ([8, 9], 6)


@pytest.mark.slow
def test_atari_shaped_replay_keeps_each_frame_once():
    env = Bandit(spaces.Discrete(2), float, spaces.Box(0, 255, (84, 84), np.uint8))
    policy = make({"model.framestack": 4, "replay_buffer_config.capacity": 100_000}, env=env)
    assert hookrl.train(policy, env, 0).execution == "stepwise"
    variables = [each for ring in store_of(policy).rings.values() for each in ring.variables]
    assert 100_000 * 84 * 84 < sum(np.prod(v.shape) * v.dtype.size for v in variables) < 0.9e9


@pytest.mark.slow
@without_updates
def test_the_fused_program_copies_neither_the_steps_nor_the_priorities():
    buffer = {"capacity": 160_000, "prioritized_replay": True}
    policy = make({"replay_buffer_config": buffer}, algorithm="dqn", env=Counter())
    hookrl.train(policy, Counter, 1)
    program = session_of(policy).program._whole()
    compiled = tf.function(lambda *limits: program(*limits), autograph=False, jit_compile=True)
    text = compiled.experimental_get_compiler_ir(*tf.zeros([2], tf.int64))("optimized_hlo")
    large = re.findall(r"= \w+\[(?:160002,\d+|10000,16)\]\S* ([\w-]+)\(", text)
    assert "scatter" in large and "copy" not in large
