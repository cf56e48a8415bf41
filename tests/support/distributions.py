"""Puts small distributions where `importlib.metadata` finds them."""

import os
import shutil
import subprocess
import sys

from support import ROOT

ALGORITHM = """
import hookrl

class Mine(hookrl.get_policy("simple_q").algorithm):
    pass
"""


def offer(folder, distribution, entry, source=ALGORITHM, group="algorithms", target="Mine"):
    module = distribution.replace("-", "_")
    (folder / f"{module}.py").write_text(source)
    info = folder / f"{module}-1.2.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.2\n")
    (info / "entry_points.txt").write_text(f"[hookrl.{group}]\n{entry} = {module}:{target}\n")


def copy_of_the_project(folder):
    for name in ("api", "core", "plugins", "registry"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "Makefile", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def install(target, *requirements):
    flags = ["-q", "--no-deps", "--no-index", "--no-build-isolation", "--target", target]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, *requirements], check=True)


def run_with(site, *command):
    env = {**os.environ, "PYTHONPATH": str(site)}
    env.pop("TF_CPP_MIN_LOG_LEVEL")
    done = subprocess.run(command, cwd=site, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout
