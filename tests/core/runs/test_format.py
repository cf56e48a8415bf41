"""What a run's checkpoints hold, and what they make possible."""

import gymnasium as gym
import keras
import numpy as np
import pytest

import hookrl
from hookrl.core.storage.run_layout import checkpoints
from support import AT_ONCE, EAGER, assert_same_weights, close, make, plugin, random_batch, told
from support.envs import Counter
from support.inside import parts_of

QUICK = {**AT_ONCE, **EAGER}


def session_file(run):
    return np.load(next(checkpoints(run)[-1].glob("session-*.npz")))


def test_numpy_alone_reads_each_column_and_each_optimizer_slot_by_name(tmp_path):
    policy = make({**QUICK, "rollout_fragment_length": 4}, env=Counter())
    hookrl.train(policy, Counter(), 4, out=tmp_path)
    steps = session_file(tmp_path)["groups/main/tables/steps"]
    assert steps["obs"].tolist() == [[0, 0], [0, 1], [0, 2], [1, 0]]
    assert steps["rewards"].tolist() == [1, 2, 3, 1]
    assert steps["terminateds"].tolist() == [False, False, True, False]
    saved = np.load(next(checkpoints(tmp_path)[-1].glob("policy-*.npz")))
    # After Adam's first step, these are 0.1 · gradient and 0.001 · gradient².
    moments = [saved[f"optimizers/main/{name}/model/3/bias"] for name in ("momentum", "velocity")]
    assert moments[0].any() and saved["optimizers/main/iteration"] == 1
    np.testing.assert_allclose(0.1 * moments[0] ** 2, moments[1], rtol=1e-3)


def test_stats_and_columns_may_move_between_a_save_and_a_resume(tmp_path):
    def reading(*names):
        return [
            plugin(
                stats_fn=lambda train_batch: {n: train_batch.mean(train_batch[n]) for n in names}
            )
        ]

    policy = make(QUICK, reading("action_logp", "t"), env=gym.make("CartPole-v1"))
    hookrl.train(policy, "CartPole-v1", 3, out=tmp_path, eval_every=0)
    with pytest.raises(hookrl.HookRLError, match="no column 'action_prob'"):
        hookrl.resume(tmp_path, 6, hooks=reading("t", "action_prob"))
    resumed = hookrl.resume(tmp_path, 6, hooks=reading("t")).policy
    hookrl.train(policy, "CartPole-v1", 3)
    assert_same_weights(resumed, policy)


def test_another_kind_of_optimizer_starts_afresh_and_is_told(tmp_path):
    policy = make(EAGER, [plugin(optimizer=lambda: keras.optimizers.Adam())])
    policy.learn_on_batch(random_batch(policy))
    policy.save(tmp_path)
    with told("other optimizer variables, so optimizers/main starts afresh"):
        loaded = hookrl.load(tmp_path, [plugin(optimizer=lambda: keras.optimizers.Adamax())])
    assert_same_weights(loaded, policy)
    assert parts_of(loaded).learner.objectives.primary.optimizer.iterations == 0


@pytest.fixture
def on_dataset(tmp_path):
    """A policy, its dataset, and the run that it has made four updates in."""
    policy = make({**EAGER, "replay_buffer_config.prioritized_replay": True})
    dataset = random_batch(policy, 50)
    hookrl.train(policy, dataset, 4, out=tmp_path, report_every=1, checkpoint_seconds=0)
    return policy, dataset, tmp_path


def test_a_run_keeps_its_dataset_once_and_resumes_without_the_original(on_dataset):
    policy, dataset, run = on_dataset
    (kept,) = run.glob("dataset-*.npz")
    close(np.load(kept)["groups/main/tables/steps"]["rewards"], dataset["rewards"])
    assert not [name for name in session_file(run) if "tables" in name]
    resumed = hookrl.resume(run, 7).policy
    hookrl.train(policy, dataset, 3)
    assert_same_weights(resumed, policy)
    assert list(run.glob("dataset-*.npz")) == [kept]


def test_a_damaged_copy_is_named_and_the_dataset_takes_its_place(on_dataset):
    policy, dataset, run = on_dataset
    next(run.glob("dataset-*.npz")).write_bytes(b"")
    with pytest.raises(hookrl.HookRLError, match=r"dataset-.* checksum.*Give the dataset again"):
        hookrl.resume(run, 7)
    with told("takes its place"):
        hookrl.resume(run, 5, env=dataset)
    hookrl.train(policy, dataset, 3)
    assert_same_weights(hookrl.resume(run, 7).policy, policy)


def test_a_dataset_stays_for_as_long_as_a_checkpoint_needs_it(on_dataset):
    policy, _, run = on_dataset
    (first,) = run.glob("dataset-*.npz")
    other = random_batch(policy, 20, seed=1)
    hookrl.train(policy, other, 1, out=run)
    assert len(list(run.glob("dataset-*.npz"))) == 2
    hookrl.train(policy, other, 1, out=run)
    assert len(list(run.glob("dataset-*.npz"))) == 1 and not first.exists()
