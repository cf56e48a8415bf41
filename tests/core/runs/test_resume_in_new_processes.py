import multiprocessing
import random
import signal
import subprocess
import sys
import time

import gymnasium as gym
import pytest

import hookrl
from hookrl.core.storage.archive import read_manifest
from hookrl.core.storage.metrics_file import read_metrics
from hookrl.core.storage.run_layout import checkpoints, open_checkpoint
from support import assert_same_weights, make
from support.agent_envs import team_weights

pytestmark = pytest.mark.slow

CONFIGS = {
    "dqn": {
        "num_steps_sampled_before_learning_starts": 50,
        "replay_buffer_config": {"capacity": 200, "prioritized_replay": True},
        "exploration_config.epsilon_timesteps": 400,
        "target_network_update_freq": 70,
        "n_step": 3,
        "noisy": True,
    },
    "ppo": {
        "num_envs": 3,
        "rollout_fragment_length": 32,
        "minibatch_size": 32,
        "observation_filter": "MeanStdFilter",
        "normalize_rewards": True,
    },
}


@pytest.mark.parametrize("algorithm", CONFIGS)
def test_a_resumed_run_ends_with_the_same_bits(algorithm, tmp_path):
    config = {**CONFIGS[algorithm], "lr_schedule": [[0, 1e-2], [900, 1e-3]]}
    policy = make(config, algorithm=algorithm, env=gym.make("CartPole-v1"))
    hookrl.train(policy, "CartPole-v1", 333, out=tmp_path, eval_every=0)
    open_episodes = open_checkpoint(tmp_path, read_manifest)["session"]["open_episodes"]
    assert any(episode["steps"] and episode["seed"] is None for episode in open_episodes)
    command = [sys.executable, "-m", "hookrl", "resume", tmp_path, "--steps", "900"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    hookrl.train(policy, "CartPole-v1", 900 - 333)
    assert_same_weights(hookrl.load(tmp_path), policy)


def saved_step(folder):
    return int(open_checkpoint(folder, read_manifest)["session"]["timestep"])


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGINT, 130)],
)
def test_a_signal_saves_before_the_process_exits(number, status, tmp_path):
    command = [sys.executable, "-m", "hookrl", "train", "dqn", "CartPole-v1", "--steps", "1e9"]

    def default_handlers():  # A shell's background job starts with SIGINT ignored.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command += ["--out", tmp_path / "run"]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, preexec_fn=default_handlers
    ) as process:
        try:
            wait_for(lambda: read_metrics(tmp_path / "run"))
            process.send_signal(number)
            assert process.wait(60) == status
        finally:
            process.kill()
    assert saved_step(tmp_path / "run") == int(read_metrics(tmp_path / "run")[-1]["timestep"]) > 0


def test_sigkill_at_twenty_random_moments(tmp_path):
    from support.runs import train_or_resume

    # Forking from a server that has imported TensorFlow saves that wait twenty times.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tensorflow"])
    folder, rng, during_saves, reached = tmp_path / "run", random.Random(0), 0, 0
    draft = folder / "checkpoints" / ".draft"
    for attempt in range(20):
        started = context.Value("q", -1, lock=False)
        process = context.Process(target=train_or_resume, args=(folder, started))
        process.start()
        try:
            wait_for(lambda: started.value >= 0 or not process.is_alive())  # noqa: B023
            assert started.value == reached
            time.sleep(rng.uniform(0, 0.6) * (attempt > 0))
            if attempt % 2:
                wait_for(draft.exists)
        finally:
            process.kill()
            process.join()
        assert process.exitcode == -signal.SIGKILL
        during_saves += draft.exists()
        reached = saved_step(folder)
        assert read_manifest(checkpoints(folder)[-1])
    assert during_saves >= 3 and reached > 0
    started = context.Value("q", -1, lock=False)
    resumed = train_or_resume(folder, started, reached + 50).policy
    timesteps = [int(row["timestep"]) for row in read_metrics(folder)]
    assert timesteps == sorted(set(timesteps)) and timesteps[-1] == reached + 50
    assert_same_weights(resumed, train_or_resume(tmp_path / "whole", started, reached + 50).policy)


def test_a_killed_team_resumes_bit_for_bit(tmp_path):
    from support.runs import train_team

    process = multiprocessing.get_context("spawn").Process(target=train_team, args=(tmp_path,))
    process.start()
    try:
        wait_for(lambda: not process.is_alive() or len(read_metrics(tmp_path)) >= 3)
    finally:
        process.kill()
        process.join()
    assert process.exitcode == -signal.SIGKILL and saved_step(tmp_path) > 0
    steps = saved_step(tmp_path) + 200
    resumed = hookrl.resume(tmp_path, steps).policy
    assert_same_weights(team_weights(resumed), team_weights(train_team(None, steps)))
