"""Reads the command line, runs a command, and turns a user's mistake into a message."""

import argparse
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import hookrl
from hookrl._cli import (
    collect,
    common,
    compare,
    evaluate,
    explain,
    export,
    listing,
    new,
    plot,
    resume,
    serve,
    sweep,
    train,
    tune,
)
from hookrl.core.base.errors import HookRLError, did_you_mean
from hookrl.core.base.redacting import without_secrets

_COMMANDS = {
    "train": train,
    "resume": resume,
    "sweep": sweep,
    "tune": tune,
    "eval": evaluate,
    "collect": collect,
    "plot": plot,
    "compare": compare,
    "export": export,
    "serve": serve,
    "list": listing,
    "explain": explain,
    "new": new,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise HookRLError(f"{message}\nSee: {self.prog} --help")


def build_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The parser, and that of each command."""
    parser = _Parser(prog="hookrl", description=(hookrl.__doc__ or "").splitlines()[0])
    parser.add_argument("--version", action="version", version=f"hookrl {hookrl.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        # Abbreviations would stop working whenever a flag is added.
        own = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(own)
    return parser, dict(commands.choices)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser, commands = build_parser()
    if not argv or argv[0].startswith("-"):
        return parser.parse_args(argv)
    if argv[0] not in commands:
        raise HookRLError(f"There is no command {argv[0]!r}.{did_you_mean(argv[0], commands)}")
    # Intermixed, or an optional ENV would have to come before every flag.
    named = argparse.Namespace(command=argv[0])
    arguments, unknown = commands[argv[0]].parse_known_intermixed_args(
        _with_metric_joined(argv[1:]), named
    )
    if unknown:
        flags = ["--help", *re.findall(r"--[\w-]+", commands[arguments.command].format_usage())]
        hint = did_you_mean(unknown[0].partition("=")[0], flags) if unknown[0][0] == "-" else ""
        raise HookRLError(f"hookrl {arguments.command} does not take {unknown[0]}.{hint}")
    return arguments


def _with_metric_joined(argv: Sequence[str]) -> list[str]:
    """A metric's name may begin with a hyphen, which argparse would take for a flag."""
    joined: list[str] = []
    for word in argv:
        if joined[-1:] == ["--metric"] and not word.startswith("--"):
            joined[-1] = f"--metric={word}"
        else:
            joined.append(word)
    return joined


def _names_a_module(arguments: argparse.Namespace) -> bool:
    envs = [getattr(arguments, name, None) or "" for name in ("env", "envs", "eval_env")]
    return any(":" in each for each in [*envs, *getattr(arguments, "wrapper", ())])


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    try:
        with warnings.catch_warnings():
            common.set_up_output()
            arguments = _parse(sys.argv[1:] if argv is None else argv)
            if _names_a_module(arguments):
                sys.path.append(os.getcwd())  # module:Env-v0 may name a file here.
            return int(_COMMANDS[arguments.command].run(arguments) or 0)
    except HookRLError as error:
        print(f"error: {without_secrets(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
