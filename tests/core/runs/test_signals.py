"""Signals from outside, to whole programs."""

import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from hookrl.core.storage.archive import read_manifest
from hookrl.core.storage.run_layout import open_checkpoint

pytestmark = pytest.mark.slow

SCRIPT = """
import pathlib, sys, time
import gymnasium as gym
import hookrl

def hang(how):
    pathlib.Path("ready").touch()
    if how == "briefly":
        return time.sleep(2)
    while True:
        try:
            time.sleep(0.01 if how == "loops" else 1000)
        except BaseException:
            if how != "stubborn":
                raise

class Hanging(gym.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 30 and how != "hook":
            hang(how)
        return super().step(action)

class Hook:
    @hookrl.hookimpl
    def on_train_result(self):
        if how == "hook":
            hang(how)

execution, copies, how = sys.argv[1:]
if __name__ == "__main__":
    env = gym.make("CartPole-v1")
    config = {"execution": execution, "gym_env_vectorize_mode": copies}
    SimpleQ = hookrl.get_policy("simple_q")
    policy = SimpleQ(env.observation_space, env.action_space, config, hooks=[Hook()])
    try:
        factory = lambda: Hanging(gym.make("CartPole-v1"))
        hookrl.train(policy, factory, 10**9, out="run", report_every=40, eval_every=0)
    except KeyboardInterrupt:
        sys.exit(130)
"""


def wait_for(condition):
    deadline = time.monotonic() + 240
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, *arguments]
        started.append(psutil.Popen(command, cwd=tmp_path, start_new_session=True, **pipes))
        return started[-1]

    (tmp_path / "script.py").write_text(SCRIPT)
    yield start
    for process in started:
        if process.poll() is None:
            for each in [*process.children(recursive=True), process]:
                each.kill()


def saved_step(folder):
    return open_checkpoint(folder, read_manifest)["session"]["timestep"]


def test_ctrl_c_at_a_terminal_saves_and_the_workers_say_nothing(start, tmp_path):
    process = start("script.py", "fused", "async", "briefly")
    wait_for((tmp_path / "ready").exists)
    children = process.children()
    os.killpg(process.pid, signal.SIGINT)
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 130 and "Traceback" not in errors
    assert saved_step(tmp_path / "run") >= 29
    assert not [each for each in psutil.wait_procs(children, 10)[1] if each.status() != "zombie"]


@pytest.mark.parametrize(
    ("execution", "copies", "how", "number", "step"),
    [
        ("fused", "sync", "loops", signal.SIGTERM, 29),
        ("stepwise", "sync", "sleeps", signal.SIGINT, 29),
        ("fused", "async", "sleeps", signal.SIGINT, 29),
        ("fused", "sync", "hook", signal.SIGINT, 40),
        ("fused", "sync", "stubborn", signal.SIGTERM, 0),
    ],
)
def test_a_hang_ends_and_the_last_checkpoint_is_named(
    start, tmp_path, execution, copies, how, number, step
):
    process = start("script.py", execution, copies, how)
    wait_for((tmp_path / "ready").exists)
    for _ in range(2 if number == signal.SIGINT else 1):
        process.send_signal(number)
        time.sleep(0.2)
    errors = process.communicate(timeout=60)[1]
    named = re.search(rf"did not return.*The last checkpoint is (\S+), at step {step}\.", errors)
    assert named and process.returncode in (-number, 128 + number), errors
    assert saved_step(tmp_path / named[1]) == step


def test_a_seed_that_is_killed_is_named_and_the_others_finish(start, tmp_path):
    (tmp_path / "doom.py").write_text(
        "import os, hookrl\n"
        "@hookrl.hookimpl\n"
        "def on_train_result(policy):\n"
        "    if policy.config.seed == 0:\n"
        "        os.kill(os.getpid(), 9)\n"
    )
    command = "train simple_q CartPole-v1 --seeds 0-2 --steps 1100 --hook doom.py --out runs"
    process = start("-m", "hookrl", *command.split(), "--eval-every", "0")
    output, errors = process.communicate(timeout=400)
    assert re.search(r"(?s)seed 0 failed: its process was killed.*same command goes on", errors)
    assert process.returncode == 1 and "Traceback" not in errors and "over 2 seeds" in output
    assert [saved_step(tmp_path / f"runs/seed-{seed}") for seed in (1, 2)] == [1100, 1100]
