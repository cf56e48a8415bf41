"""Real builds and installs, into folders that come before the checkout on the path."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

from support.distributions import copy_of_the_project, install, run_with

PROJECT = """
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"
[project]
name = "outside-algo"
version = "0.3"
[project.entry-points."hookrl.algorithms"]
outside = "outside_algo:Outside"
"""
SOURCE = """
import tensorflow as tf
import hookrl

class Outside(hookrl.Algorithm):
    Config, source = hookrl.RolloutConfig, hookrl.Rollouts

    @hookrl.hookimpl
    def loss(self, policy, train_batch):
        logp = policy.distribution(train_batch).logp(train_batch["actions"])
        return -tf.reduce_mean(logp * train_batch["rewards"])
"""


def check_commands(site, algorithm):
    where = run_with(site, sys.executable, "-c", "import hookrl.core.base as b; print(b.__file__)")
    assert where.startswith(str(site))
    assert not (site / "core").exists() and (site / "hookrl/py.typed").exists()

    def command(text):
        return run_with(site, site / "bin/hookrl", *text.split())

    result = json.loads(command(f"train {algorithm} CartPole-v1 --steps 2048 --out run --json"))
    assert result["execution"] == "fused" and result["num_grad_updates"] > 0
    played = json.loads(command("eval run --episodes 3 --json"))
    assert played["returns"] == played["lengths"] and len(played["returns"]) == 3
    assert "agrees with the policy" in command("export run --format onnx --out policy.onnx")
    obs = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)
    (actions,) = onnxruntime.InferenceSession(site / "policy.onnx").run(["action"], {"obs": obs})
    assert actions.shape == (32,) and set(actions) <= {0, 1}


@pytest.mark.slow
def test_from_a_wheel_with_a_separate_distribution(tmp_path):
    project, outside = copy_of_the_project(tmp_path / "project"), tmp_path / "outside"
    outside.mkdir()
    (outside / "pyproject.toml").write_text(PROJECT)
    (outside / "outside_algo.py").write_text(SOURCE)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", project]
    subprocess.run(build, check=True, capture_output=True)
    install(tmp_path / "site", *project.glob("dist/*.whl"), outside)
    check_commands(tmp_path / "site", "outside")


@pytest.mark.slow
def test_from_a_git_url(tmp_path):
    project = copy_of_the_project(tmp_path / "project")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        subprocess.run(["git", *identity, *command], cwd=project, check=True)
    install(tmp_path / "site", f"git+file://{project}")
    check_commands(tmp_path / "site", "simple_q")
