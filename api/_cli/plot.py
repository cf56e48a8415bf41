"""Draw learning curves: seeds of one setting as a band, and settings side by side."""

import argparse
from pathlib import Path
from typing import Any

import hookrl
from hookrl._cli import common, environments, reopening
from hookrl.core.base.errors import HookRLError
from hookrl.core.base.startup import start_tensorflow
from hookrl.core.base.text import parse_number


class _Repeatable(argparse.Action):
    """Like `append`, but the first value takes the default's place."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: Any = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, [*(earlier if isinstance(earlier, list) else ()), value])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", type=Path, nargs="+", metavar="DIR", help="runs, folders of them, or traces"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("curves.png"), metavar="FILE", help=".png or .svg"
    )
    parser.add_argument(
        "--metric",
        action=_Repeatable,
        default="episode_return_mean",
        help="a column of metrics.csv; repeatable",
    )
    parser.add_argument(
        "--label", action="append", metavar="TEXT", help="a name for each DIR in turn; repeatable"
    )
    parser.add_argument(
        "--baseline",
        metavar="RETURN|file.py:function|DIR",
        help="a line at this return, or at that of a rule or a saved policy",
    )
    environments.add_saved_flags(parser)
    common.add_hook_flag(parser)
    parser.add_argument(
        "--health",
        action="store_true",
        help="one page of returns, losses, entropy or epsilon, values and the learning rate",
    )


def _baseline(arguments: argparse.Namespace) -> float | None:
    """The flags of an environment are for a rule or a policy to play in."""
    from hookrl._plots.drawing import evaluated_as_in
    from hookrl._plots.runs import group_runs

    if arguments.baseline is None or parse_number(arguments.baseline) is not None:
        return parse_number(arguments.baseline)
    groups = next(iter(group_runs(arguments.folders).values()))
    first = next(iter(groups.values()))[0]
    arguments.folder, run = first.name, first.described
    env = environments.saved_env(arguments, {**run, "env": run.get("eval_env") or run.get("env")})
    start_tensorflow()
    return evaluated_as_in(run, reopening.load_other(arguments.baseline, arguments.hook), env)


def run(arguments: argparse.Namespace) -> None:
    from hookrl.core.storage.archive import atomic_file, writing

    out = arguments.out
    if out.suffix.lower() not in (".png", ".svg"):
        raise HookRLError(f"--out must end in .png or .svg, and is {out}.")
    more = {"health": arguments.health, "baseline": _baseline(arguments)}
    figure = hookrl.plot(arguments.folders, arguments.metric, arguments.label, **more)
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(out) as file:
        figure.savefig(file, format=out.suffix[1:].lower())
    print(f"Wrote {out}.")
