import errno
import json
import shutil

import gymnasium as gym
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hookrl
from hookrl import HookRLError
from hookrl.core.base import npz_files
from hookrl.core.runs.run_folder import locked
from hookrl.core.storage.metrics_file import read_metrics
from hookrl.core.storage.run_layout import checkpoints
from support import assert_same_weights, close, make, plugin, without_updates
from support.envs import Counter
from support.inside import store_of

CONFIG = {"num_steps_sampled_before_learning_starts": 20, "replay_buffer_config.capacity": 50}
EAGER = {"execution": "eager"}


def cartpole(config=CONFIG, hooks=()):
    return make(config, hooks, env=gym.make("CartPole-v1"))


def column(folder, name):
    return [float(row[name]) for row in read_metrics(folder) if row[name]]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder, policy = tmp_path_factory.mktemp("runs") / "run", cartpole()
    settings = {"report_every": 20, "eval_every": 40, "checkpoint_seconds": 0}
    hookrl.train(policy, "CartPole-v1", 60, out=folder, **settings)
    hookrl.train(policy, "CartPole-v1", 60, out=folder, **settings)
    return folder, policy


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "copy")


def test_what_a_run_folder_holds(finished):
    folder, policy = finished
    described = json.loads((folder / "run.json").read_text())
    assert described["config"] == policy.config and described["env"]["id"] == "CartPole-v1"
    assert described["versions"]["hookrl"] == hookrl.__version__ and described["hooks"] == []
    assert column(folder, "timestep") == [20, 40, 60, 80, 100, 120]
    assert len(checkpoints(folder)) == 2
    assert_same_weights(hookrl.load(folder), policy)
    scores = column(folder, "eval_return_mean")
    best = hookrl.evaluate(hookrl.load(folder, best=True), "CartPole-v1", 5, seed=10**9)
    assert len(scores) == 4 and best.mean_return == max(scores)
    events = EventAccumulator(str(folder)).Reload().Scalars("loss")
    assert [event.step for event in events] == [40, 60, 80, 100, 120]
    close([event.value for event in events], column(folder, "loss"))


def test_reports_evaluations_and_saves_change_no_bit(finished):
    plain = cartpole()
    hookrl.train(plain, "CartPole-v1", 120, report_every=120)
    assert_same_weights(plain, finished[1])


def test_never_overwrites_a_run_nor_shares_it(run, finished):
    with pytest.raises(HookRLError, match=r"is not empty.*hookrl resume"):
        hookrl.train(cartpole(), "CartPole-v1", 1, out=run)
    with pytest.raises(HookRLError, match="is a run folder"):
        finished[1].save(run)
    with locked(run), pytest.raises(HookRLError, match="in use by another process"):
        hookrl.resume(run, 200)
    assert column(run, "timestep")[-1] == 120


@without_updates
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(tmp_path):
    policy = make(EAGER, env=gym.make("CartPole-v1"))
    hookrl.train(policy, "CartPole-v1", 6, out=tmp_path, report_every=2, eval_every=0)
    newest = checkpoints(tmp_path)[-1]
    next(newest.glob("session-*")).write_bytes(b"")
    with pytest.warns(RuntimeWarning, match=f"{newest.name} is damaged"):
        assert hookrl.resume(tmp_path, 8).steps == 8
    assert column(tmp_path, "timestep") == [2, 4, 6, 8]
    assert len(list(newest.parent.glob("damaged-*"))) == 1
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("episodes")
    assert [event.step for event in events] == [2, 4, 6, 8]


def test_refusals_of_resume(run):
    with pytest.raises(HookRLError, match="already at step 120"):
        hookrl.resume(run, 100)
    with pytest.raises(HookRLError, match="observation space is"):
        hookrl.resume(run, 200, env="Acrobot-v1")
    described = json.loads((run / "run.json").read_text())
    named = {**described, "env": {"id": "antigravity:CartPole-v1", "keywords": {}}}
    for content, message in [
        (named, "no module is imported"),
        ({"format_version": 4}, "version 4"),
    ]:
        (run / "run.json").write_text(json.dumps(content))
        with pytest.raises(HookRLError, match=message):
            hookrl.resume(run, 200)


@without_updates
def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    def fill(file, *arrays, **options):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    policy = make(EAGER, env=Counter())
    hookrl.train(policy, Counter, 2, out=tmp_path, eval_every=0)
    before = sorted((tmp_path / "checkpoints").rglob("*"))
    monkeypatch.setattr(np.lib.format, "write_array", fill)
    with pytest.raises(HookRLError, match=r"Cannot write .*No space left on device"):
        hookrl.train(policy, Counter, 2, out=tmp_path, eval_every=0)
    assert sorted((tmp_path / "checkpoints").rglob("*")) == before
    assert hookrl.load(tmp_path).global_timestep == 2


@without_updates
def test_an_episode_that_replays_differently_is_started_anew(tmp_path):
    hookrl.train(make(EAGER, env=Counter()), Counter(), 6, out=tmp_path)
    with pytest.raises(HookRLError, match="names no environment"):
        hookrl.resume(tmp_path, 9)
    env = Counter()  # It counts its episodes, which a new one cannot know.
    with pytest.warns(RuntimeWarning, match="New episodes start here.*other observations"):
        assert hookrl.resume(tmp_path, 9, env=env).policy.global_timestep == 9
    # Episode 0 was the replay. Episode 1 took one step, and episode 2 the other two.
    assert (env.episode, env.t) == (2, 2)


def test_a_failing_environment_loses_no_steps(tmp_path):
    env = gym.wrappers.TransformReward(Counter((9,)), lambda reward: 1 / (4 - reward))
    with pytest.raises(ZeroDivisionError):
        hookrl.train(make(EAGER, env=env), env, 9, out=tmp_path, report_every=9)
    assert hookrl.load(tmp_path).global_timestep == 3


@without_updates
def test_a_stats_name_stays_text(tmp_path):
    hooks = [plugin(stats_fn=lambda: {'=SUM(1,"2")': 1.0})]
    hookrl.train(make(EAGER, hooks, env=Counter()), Counter(), 1, out=tmp_path)
    assert '\'=SUM(1,"2")' in read_metrics(tmp_path)[0]


def test_evaluation_needs_its_own_environment_and_cuts_endless_episodes():
    env = Counter((10**9,))
    policy = make(EAGER, env=env)
    with pytest.raises(HookRLError, match="environment of its own"):
        hookrl.train(policy, env, 1, eval_env=env)
    with pytest.warns(RuntimeWarning, match="had not ended after 3 steps"):
        assert hookrl.evaluate(policy, env, 2, max_episode_steps=3).returns == [6, 6]


def test_replay_is_saved_and_restored_a_few_rows_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(npz_files, "_CHUNK_BYTES", 200)
    policy = cartpole({**CONFIG, **EAGER})
    hookrl.train(policy, "CartPole-v1", 30, out=tmp_path, eval_every=0)
    (saved,) = store_of(policy).rings["steps"].variables
    (restored,) = store_of(hookrl.resume(tmp_path).policy).rings["steps"].variables
    assert saved[29].numpy().any()
    np.testing.assert_array_equal(saved[:-1], restored[:-1])
