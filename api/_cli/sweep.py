"""Train every combination of some variants, tasks and seeds. The same command goes on with it."""

import argparse
import sys
from pathlib import Path
from typing import Any

from hookrl._cli import common, training
from hookrl._experiments.sweeps import HOOKS, cells_of, run_sweep
from hookrl._experiments.workers import KILLED, Failure
from hookrl.core.base.errors import ConfigError, HookRLError, shell_word

_NO_HOOK = ("none", "null", "")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help = f"separated by commas; each is {training.ALGORITHM_HELP}"
    parser.add_argument("algorithms", metavar="ALGORITHMS", help=help)
    parser.add_argument("envs", metavar="ENVS", nargs="?", help="separated by commas")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="the sweep's folder, new or its own"
    )
    parser.add_argument(
        "--seeds",
        type=training.parse_seeds,
        default="0-4",
        metavar="0-4",
        help="a run of each combination for each (default: 0-4)",
    )
    common.add_repeatable(
        parser,
        "--vary",
        "KEY=[VALUE,...]",
        "a config key with its values, as in 'lr=[1e-3,3e-4]', or hooks, as in "
        "'hook=[none,rnd,mine.py:Shrink(0.1)]'",
    )
    training.add_flags(parser)
    training.add_period_flags(parser)
    parser.add_argument(
        "--ray-address",
        metavar="HOST:PORT|local",
        help="make the runs on a Ray cluster, whose machines all see DIR and your files",
    )


def run(arguments: argparse.Namespace) -> int:
    from hookrl._experiments.comparison import compare

    arguments.progress = not arguments.json
    envs = _items(arguments.envs) if arguments.envs else [None]
    cells = cells_of(_items(arguments.algorithms), envs, _varied(arguments.vary))
    results = run_sweep(arguments, cells)
    failed = {str(run): x for run, x in results.items() if isinstance(x, Failure)}
    status = exit_status(results)
    try:
        comparison = compare(arguments.out)
    except HookRLError:
        if not failed:
            raise
        comparison = None
    if arguments.json:
        report = comparison.to_dict() if comparison else {"variants": []}
        common.print_json(report | {"failed": {name: x.cause for name, x in failed.items()}})
    elif comparison:
        advice = f"For tables and figures: hookrl compare {shell_word(arguments.out)} --out report"
        print("", comparison, advice, sep="\n")
    return status


def exit_status(results: dict[Any, Any]) -> int:
    """That of the worst failure, after naming them once more."""
    failed = {str(run): x for run, x in results.items() if isinstance(x, Failure)}
    if failed:
        advice = "The same command goes on with them." if KILLED in failed.values() else ""
        print(f"error: these runs failed: {'; '.join(failed)}. {advice}".strip(), file=sys.stderr)
    return max((1 if x.trace or x == KILLED else 2 for x in failed.values()), default=0)


def _varied(texts: list[str]) -> dict[str, Any]:
    vary: dict[str, Any] = {}
    for text in texts:
        ((key, values),) = common.parse_settings([text], "--vary", parse=str).items()
        key = HOOKS if key == "hook" else key
        if key in vary:
            raise ConfigError(f"--vary has {key} twice. Give all its values in one list.")
        vary[key] = _hooks(values) if key == HOOKS else common.parse_setting(values)
        vary[key] = _items(values) if isinstance(vary[key], str) and "," in values else vary[key]
    return vary


def _hooks(text: str) -> list[Any]:
    """An inner list has hooks that are used together."""
    items = _items(text[1:-1] if text[:1] + text[-1:] == "[]" else text)
    return [
        _hooks(item) if item.startswith("[") else None if item.lower() in _NO_HOOK else item
        for item in items
    ]


def _items(text: str) -> list[str]:
    """The parts between commas that are outside brackets and quotes."""
    items, depth, quote = [""], 0, ""
    for char in text:
        if quote or char in "'\"":
            quote = "" if char == quote else quote or char
        else:
            depth += (char in "([{") - (char in ")]}")
        if char == "," and not (depth or quote):
            items.append("")
        else:
            items[-1] += char
    items = [item.strip() for item in items]
    return [x[1:-1] if x[:1] + x[-1:] in ("''", '""') else x for x in items]
