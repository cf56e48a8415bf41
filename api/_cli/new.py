"""Write an installable package with a new algorithm or extension."""

import argparse
import os
import re
import string
from pathlib import Path

import hookrl
from hookrl.core.base.errors import PluginError, shell_word
from hookrl.core.hooks.plugins import HOOK_API_VERSION
from hookrl.core.storage.archive import writing
from hookrl.registry.discovery import canonical, installed

_TEMPLATES = Path(__file__).with_name("templates")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", choices=["algorithm", "extension"], help="what to start")
    parser.add_argument("name", metavar="NAME", help="its name, and that of the new folder")


def run(arguments: argparse.Namespace) -> None:
    kind, folder = arguments.kind, Path(arguments.name)
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", arguments.name):
        raise PluginError(
            f"{arguments.name!r} cannot be a plugin's name. Start with a letter, and use letters "
            "and digits, with - or _ between words."
        )
    name = arguments.name.lower().replace("-", "_")
    for entry in installed(kind):
        if canonical(entry.name) == canonical(name):
            raise PluginError(f"{name} is taken by {entry.full_name}. Choose another name.")
    if folder.exists() or folder.is_symlink():
        raise PluginError(f"{folder} exists, and is left as it is. Choose another name or folder.")
    module, is_algorithm = f"hookrl_{name}", kind == "algorithm"
    fields = {
        "kind": kind,
        "name": name,
        "module": module,
        "distribution": module.replace("_", "-"),
        # With the suffix, a name such as `none` still gives a class's name.
        "title": name.title().replace("_", "") + kind.title(),
        "version": hookrl.__version__,
        "api": HOOK_API_VERSION,
        "usage": f"{name} CartPole-v1" if is_algorithm else f"dqn CartPole-v1 --hook {name}",
        "subject": f'algorithm = "{name}"'
        if is_algorithm
        else f'algorithm = "dqn"\n    hooks = ("{name}",)',
    }
    files = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        f"src/{module}.py": f"{kind}.py",
        f"tests/test_{name}.py": "test.py",
    }
    with writing(folder):
        folder.mkdir()
        for path, template in files.items():
            text = string.Template((_TEMPLATES / f"{template}.in").read_text("utf-8"))
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(text.substitute(fields), "utf-8")
    package = shell_word(os.path.join(os.curdir, f"{folder}[test]"))
    print(f"Wrote {folder}/. Next:\n  pip install -e {package}\n  pytest {shell_word(folder)}")
    print(f"  hookrl train {fields['usage']}")
