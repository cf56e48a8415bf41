"""Follows a page of the manual as a reader would, in a clone and a venv of its own."""

import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import venv

from support import ROOT
from support.distributions import copy_of_the_project

DOCS = ROOT / "docs"
GUIDES = sorted(DOCS.glob("guides/*.md"))
# The code of these two pages runs the benchmarks, and the reference has only signatures.
_NOT_RUN = {DOCS / "speed.md", DOCS / "learning.md", *DOCS.glob("reference/*.md")}
PAGES = [ROOT / "README.md", *sorted(set(DOCS.rglob("*.md")) - _NOT_RUN)]


def _venv_over_this_one(folder):
    """It has the packages of this one, and keeps whatever a page installs to itself."""
    venv.create(folder, symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": folder})
    lines = [f"import site; site.addsitedir({each!r})\n" for each in site.getsitepackages()]
    with open(os.path.join(packages, "outer.pth"), "w") as file:
        file.writelines(lines)
    for command in ("hookrl", "pip", "pytest"):
        script = folder / "bin" / command
        script.write_text(
            f'#!/bin/sh\nexec {shlex.quote(str(folder))}/bin/python -P -m {command} "$@"\n'
        )
        script.chmod(0o755)
    return folder


def follow(page, folder):
    """The page's code must run, print something and get no warning. Returns what it printed."""
    own = _venv_over_this_one(folder / "venv")
    env = {
        **os.environ,
        "PATH": f"{own / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "VENV": str(own),
        "PYTHON": sys.executable,
        "PIP_NO_INDEX": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # For pip, 0 is what turns the isolation off.
    }
    command = [own / "bin/python", "-P", ROOT / "tests/support/code_blocks.py", page]
    clone = copy_of_the_project(folder / "clone")
    shutil.copytree(ROOT / "examples/inventory", clone / "examples/inventory")
    done = subprocess.run(command, cwd=clone, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    print(done.stdout)
    warnings = re.findall(r"(?m)(?:^warning|HookRLWarning): (.*)", done.stderr)
    warnings = [each for each in warnings if "have an empty cell" not in each]  # It is asked for.
    assert done.stdout and not warnings, warnings
    return done.stdout
