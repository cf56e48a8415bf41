"""n-step returns, views and sequences against a plain NumPy version."""

import math

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import hookrl
from hookrl import ViewRequirement
from hookrl.core.batch.sample_batch import SampleBatch
from hookrl.core.batch.schema import FLOAT, INT, Schema
from hookrl.core.replay import store as store_module
from hookrl.core.replay.batch_reader import BatchReader
from hookrl.core.replay.sources import Selection
from hookrl.core.replay.store import Store
from support import close

GAMMA = 0.5
VIEWS = {"frames": ViewRequirement("obs", "-2:0"), "next_actions": ViewRequirement("actions", 1)}
COLUMNS = ["obs", "new_obs", "actions", "terminateds", "truncateds", "t", "prev_rewards"]
COLUMNS += ["frames", "new_frames", "next_actions", "new_prev_actions"]


def episodes(lengths, env):
    """One environment's steps. Every number in them is different."""
    steps = []
    for number, length in enumerate(lengths):
        for t in range(length):
            value, last = 1000 * env + 20 * number + t + 1, t == length - 1
            step = {"obs": value, "new_obs": value + 1, "actions": value, "rewards": value / 8}
            step.update(terminateds=last and number % 2 == 0, truncateds=last and number % 2 == 1)
            steps.append({**step, "t": t, "eps_id": number, "num_grad_updates": 0})
    return steps


def expected_row(steps, time, n_step):
    def seen(at, name, shift):
        there = at + shift
        inside = 0 <= there < len(steps) and steps[there]["eps_id"] == steps[at]["eps_id"]
        return steps[there][name] if inside else 0

    last = time
    while last - time + 1 < n_step and seen(last, "obs", 1):
        last += 1
    return {
        **{name: steps[time][name] for name in ("obs", "actions", "t")},
        **{name: steps[last][name] for name in ("new_obs", "terminateds", "truncateds")},
        "rewards": sum(GAMMA ** (i - time) * steps[i]["rewards"] for i in range(time, last + 1)),
        "discounts": GAMMA ** (last - time + 1) * (not steps[last]["terminateds"]),
        "prev_rewards": seen(time, "rewards", -1),
        "frames": [seen(time, "obs", shift) for shift in (-2, -1, 0)],
        "new_frames": [seen(last, "obs", -1), steps[last]["obs"], steps[last]["new_obs"]],
        "next_actions": seen(time, "actions", 1),
        "new_prev_actions": steps[last]["actions"],
    }


def filled_store(timelines, capacity, replayed):
    schema = Schema(FLOAT, INT)
    schema.views.update(VIEWS)
    schema.train_reads = set(COLUMNS)
    store = Store(schema, len(timelines), capacity, 0, "capacity", replayed)
    specs = schema.stored_specs()
    add = tf.function(store.add, autograph=False)
    for time in range(max(map(len, timelines))):
        rows = [steps[min(time, len(steps) - 1)] for steps in timelines]
        step = {n: tf.constant([row[n] for row in rows], spec.dtype) for n, spec in specs.items()}
        add(step, tf.constant([time < len(steps) for steps in timelines]))
    return schema, store


lengths = st.lists(st.integers(1, 7), min_size=2, max_size=8)


@pytest.mark.parametrize("shared_frames", [False, True])
@settings(max_examples=15)
@given(st.lists(lengths, min_size=1, max_size=3), st.integers(3, 20), st.integers(1, 4))
def test_rows_match_numpy(shared_frames, env_lengths, capacity, n_step):
    timelines = [episodes(each, env) for env, each in enumerate(env_lengths)]
    with pytest.MonkeyPatch.context() as patch:
        if shared_frames:
            patch.setattr(store_module, "_SHARE_FRAMES_ABOVE", 0)
            patch.setattr(store_module, "_LARGE_OBSERVATION", 0)
        schema, store = filled_store(timelines, capacity, replayed=True)
    span = store.span()
    picks = [(t, e) for e in range(len(timelines)) for t in range(span.first[e], span.end[e])]
    if not shared_frames:
        assert len(picks) == sum(min(capacity, len(steps)) - 1 for steps in timelines)
    times, envs = (tf.constant(each, tf.int64) for each in zip(*picks, strict=True))
    selection = Selection(times, envs, tf.ones(len(picks)), tf.ones([len(picks), 1], tf.bool))
    batch = BatchReader(store, schema, GAMMA).minibatch(selection, n_step, 0, tf.identity)
    rows = [expected_row(timelines[env], time, n_step) for time, env in picks]
    for name in rows[0]:
        np.testing.assert_allclose(batch[name], [row[name] for row in rows], 1e-6, err_msg=name)


@settings(max_examples=15)
@given(st.integers(1, 3), st.integers(1, 9), st.integers(1, 5), st.integers(1, 12))
def test_each_epoch_cuts_a_rollout_into_sequences_that_hold_each_step_once(
    num_envs, fragment, max_seq_len, minibatch
):
    config = hookrl.RolloutConfig(
        rollout_fragment_length=fragment, minibatch_size=minibatch, num_epochs=2
    )
    timelines = [episodes([4, 1, 6, 3], env)[: 2 + fragment] for env in range(num_envs)]
    schema, store = filled_store(timelines, fragment, replayed=False)
    span = store.span()._replace(fresh=tf.constant([2] * num_envs, tf.int64))
    source = hookrl.Rollouts(config, num_envs, max_seq_len)
    source.begin(tf.constant([1, 2]))
    length, per_epoch = min(max_seq_len, fragment), source.updates // 2
    expected = sorted(
        [step["obs"] for step in steps[start : start + length]]
        for steps in timelines
        for start in range(2, len(steps), length)
    )
    assert per_epoch == math.ceil(len(expected) / math.ceil(minibatch / length))
    for epoch in range(2):
        sequences = []
        for update in range(epoch * per_epoch, (epoch + 1) * per_epoch):
            selection = source.select(span, tf.constant(update, tf.int64), 0, None)
            reader = BatchReader(store, schema, GAMMA)
            batch = SampleBatch(reader.minibatch(selection, 1, 0, tf.identity))
            obs, sizes = batch["obs"].numpy().reshape(-1, length), batch["seq_lens"].numpy()
            real = [row[:size].tolist() for row, size in zip(obs, sizes, strict=True) if size]
            close(batch.mean(batch["obs"]), np.mean(np.concatenate(real)))
            sequences += real
        assert sorted(sequences) == expected
