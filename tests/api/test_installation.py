"""Real builds and installs, into folders that come before the checkout on the path."""

import json
import shutil
import subprocess
import sys

import pytest

from support import ROOT
from support.distributions import install, run_with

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


def copy_of_the_project(folder):
    for name in ("api", "core", "plugins", "registry"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def check_train_command(site, algorithm):
    where = run_with(site, sys.executable, "-c", "import hookrl.core.base as b; print(b.__file__)")
    assert where.startswith(str(site))
    assert not (site / "core").exists() and (site / "hookrl/py.typed").exists()
    command = [site / "bin/hookrl", "train", algorithm, "CartPole-v1", "--steps", "2048", "--json"]
    result = json.loads(run_with(site, *command))
    assert result["execution"] == "fused" and result["num_grad_updates"] > 0


@pytest.mark.slow
def test_from_a_wheel_with_a_separate_distribution(tmp_path):
    project, outside = copy_of_the_project(tmp_path / "project"), tmp_path / "outside"
    outside.mkdir()
    (outside / "pyproject.toml").write_text(PROJECT)
    (outside / "outside_algo.py").write_text(SOURCE)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", project]
    subprocess.run(build, check=True, capture_output=True)
    install(tmp_path / "site", *project.glob("dist/*.whl"), outside)
    check_train_command(tmp_path / "site", "outside")


@pytest.mark.slow
def test_from_a_git_url(tmp_path):
    project = copy_of_the_project(tmp_path / "project")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        subprocess.run(["git", *identity, *command], cwd=project, check=True)
    install(tmp_path / "site", f"git+file://{project}")
    check_train_command(tmp_path / "site", "simple_q")
