"""`relabel` and its `Timeline`, against episodes whose steps are known."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import hookrl
from hookrl import HookRLError
from hookrl.core.replay.store import Span
from hookrl.core.replay.timeline import timeline_at
from support import EAGER, Seen, close, make, plugin
from support.envs import Counter


@given(
    st.lists(st.lists(st.integers(1, 9), min_size=3, max_size=6), min_size=1, max_size=3), st.data()
)
@settings(max_examples=30)
def test_episode_ends_equal_those_of_a_plain_search(lengths, data):
    counts = [[t for length in each for t in range(length)] for each in lengths]
    end = [data.draw(st.integers(1, len(each))) for each in counts]
    first = [data.draw(st.integers(0, each - 1)) for each in end]
    envs, times = np.transpose([(e, x) for e in range(len(end)) for x in range(first[e], end[e])])

    def read(name, times, envs):
        assert all(first[e] <= x < end[e] for x, e in zip(times, envs, strict=True))
        return tf.constant([counts[e][x] for x, e in zip(times, envs, strict=True)])

    span = Span(*(tf.constant(x, tf.int64) for x in (first, first, end)))
    most = int(np.max(np.subtract(end, first)))
    timeline = timeline_at(
        tf.constant(times), tf.constant(times), tf.constant(envs), span, read, most
    )
    for env, time, start, last in zip(
        envs, times, timeline.episode_start(times), timeline.episode_end(times), strict=True
    ):
        t = counts[env]
        same = [x for x in range(first[env], end[env]) if x - t[x] == time - t[time]]
        assert (start, last) == (same[0], same[-1])


def last_batch(hooks, names, **config):
    """Of a run of two copies, whose episodes last 3, 1 and 5 steps."""
    seen = Seen("t", "eps_id", *names)
    once = {"rollout_fragment_length": 9, "num_steps_sampled_before_learning_starts": 0}
    config = {**EAGER, **once, "num_envs": 2, "train_batch_size": 200, "gamma": 0.5, **config}
    hookrl.train(make(config, [*hooks, seen], algorithm="dqn", env=Counter()), Counter, 18)
    return seen.batches[-1]


def test_a_hook_reads_other_steps_and_adds_a_column():
    def relabel(train_batch, timeline):
        train_batch["last"] = timeline.read("new_obs", timeline.episode_end(timeline.times))

    batch = last_batch([plugin(relabel=relabel)], ["last", "obs"])
    episodes = batch["obs"][:, 0].astype(int)
    assert set(episodes) == {0, 1, 2}
    close(batch["last"], np.transpose([episodes, np.array([3, 1, 5])[episodes]]))


def test_hooks_chain_on_raw_rewards_before_clipping_and_the_n_step_sum():
    def doubled(train_batch):
        train_batch["rewards"] *= 2

    hooks = [
        plugin(relabel=doubled),
        plugin(relabel=lambda train_batch: {**train_batch, "rewards": train_batch["rewards"] - 2}),
    ]
    batch = last_batch(hooks, ["rewards", "obs"], n_step=2, clip_rewards=True)
    longest = batch["obs"][:, 0] == 2
    # The rewards 1 to 5 become 2·(r − 2), whose signs are −1, 0, 1, 1, 1.
    close(batch["rewards"][longest], np.array([-1, 0.5, 1.5, 1.5, 1])[batch["t"][longest]])


def test_a_view_says_which_of_its_steps_lie_in_the_episode():
    def setup(policy):
        policy.add_view("around", "rewards", [-1, 0, 2])

    batch = last_batch([plugin(setup=setup)], ["around_valid", "prev_actions_valid", "obs"])
    t, lengths = batch["t"], np.array([3, 1, 5])[batch["obs"][:, 0].astype(int)]
    close(batch["around_valid"], np.transpose([t > 0, t >= 0, t + 2 < lengths]))
    close(batch["prev_actions_valid"], t > 0)


@pytest.mark.parametrize(
    ("relabel", "message"),
    [
        (lambda timeline: timeline.read("reward", timeline.times), "no column 'reward'.*rewards"),
        (lambda train_batch: {**train_batch, "discounts": train_batch["rewards"]}, "comes later"),
        (lambda train_batch: {**train_batch, "rewards": tf.zeros([1])}, "one entry for each row"),
    ],
)
def test_mistakes_are_named(relabel, message):
    with pytest.raises(HookRLError, match=message):
        make(EAGER, [plugin(relabel=relabel)])


def test_a_column_that_nothing_reads_is_refused():
    hooks = [plugin(relabel=lambda train_batch: {**train_batch, "bonus": train_batch["rewards"]})]
    with pytest.raises(HookRLError, match="relabel sets 'bonus', which nothing reads"):
        make(EAGER, hooks)
