"""Writes the pages in docs/reference/ from the source. `make reference` runs it."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from python_reference import python_pages

import hookrl
from hookrl._cli.main import build_parser
from hookrl.core.config import foreign_keys
from hookrl.core.config.options import Option, leaf_keys
from hookrl.core.config.values import describe
from hookrl.core.hooks.checks import read_specs
from hookrl.registry.discovery import installed
from hookrl.registry.hook_specs import EngineHooks

FOLDER = Path(__file__).with_name("reference")
_NOTICE = "<!-- Written by `make reference` from the source. Change the source, not this page. -->"
_RESULTS = {
    "first": "The first result other than `None` is used.",
    "one": "Only the first implementation runs.",
    "all": "All implementations run.",
    "summed": "The results are summed.",
    "merged": "The results are merged.",
    "chained": "Each implementation gets the result of the one before.",
    "lcm": "The least common multiple of the results is used.",
}


def table(headings: list[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def built_in(kind: Any) -> dict[str, Any]:
    return {each.name: each.load() for each in installed(kind) if each.distribution == "hookrl"}


def hook_signature(function: Any, arguments: Iterable[str]) -> str:
    types = {"policy": "Policy", "seed": "Seed"}
    for name, annotation in function.__annotations__.items():
        types[name] = annotation if isinstance(annotation, str) else annotation.__name__
    types["outputs"] = "Outputs"
    lines = "".join(f"    {name}: {types[name]},\n" for name in arguments)
    return f"def {function.__name__}(\n    self,\n{lines}) -> {types['return']}"


def hooks_page() -> list[str]:
    specs = read_specs(EngineHooks)
    functions = {name: getattr(EngineHooks, name) for name in specs}
    owners: dict[str, list[str]] = {}
    for name, algorithm in built_in("algorithm").items():
        for hook, spec in read_specs(algorithm.hookspecs or object).items():
            specs[hook], functions[hook] = spec, getattr(algorithm.hookspecs, hook)
            owners.setdefault(hook, []).append(f"`{name}`")
    parts = [
        "# Hook reference",
        "Each signature lists every argument that the hook offers, and your method names only "
        "those that it needs. [How hooks work](../hooks.md) explains precedence, tracing and "
        "batches.",
        ", ".join(f"[`{name}`](#{name})" for name in specs),
    ]
    for name, spec in specs.items():
        facts = ["It is traced." if spec.rules.traced else "It is plain Python."]
        facts.append(_RESULTS["one" if spec.rules.none_answers else spec.rules.results])
        if name in owners:
            facts.append(f"Only these algorithms have it: {', '.join(owners[name])}.")
        signature = hook_signature(functions[name], spec.arguments)
        parts += [f"## {name}", f"```python\n{signature}\n```", spec.doc, " ".join(facts)]
    return parts


def allowed_values(option: Option) -> str:
    limits = {"at least": option.minimum, "above": option.above, "at most": option.maximum}
    words = [f"{word} {limit:,}" for word, limit in limits.items() if limit is not None]
    return ", ".join([describe(option.annotation), *words])


def config_page() -> list[str]:
    shared = {
        "Every algorithm": hookrl.AlgorithmConfig,
        "Algorithms with replay": hookrl.ReplayConfig,
        "Algorithms with rollouts": hookrl.RolloutConfig,
        "Algorithms with target networks": hookrl.TargetConfig,
    }
    groups = shared | {name: each.Config for name, each in built_in("algorithm").items()}
    groups |= {f"extensions.{name}": each.Config for name, each in built_in("extension").items()}
    parts = [
        "# Config keys",
        "The first four sections have the keys that algorithms share. Each algorithm's section "
        "then has the keys that it adds and the shared defaults that it changes. "
        "[Configuration](../config.md) explains how to set them, and `hookrl explain ALGORITHM` "
        "prints the complete config of any installed algorithm. A key that takes a "
        "[`Schedule`](../config.md#schedules) takes a number, or a list of `[timestep, value]`.",
    ]
    for title, own in groups.items():
        inherited = {
            key: value
            for base in shared.values()
            if issubclass(own, base) and own is not base
            for key, value, _ in leaf_keys(base())
        }
        rows = [
            (f"`{key}`", f"`{json.dumps(value)}`", option.doc, allowed_values(option))
            for key, value, option in leaf_keys(own())
            if key not in inherited or inherited[key] != value
        ]
        if rows:
            parts += [f"## {title}", table(["key", "default", "meaning", "values"], rows)]
    return parts


def flag_with_value(action: argparse.Action) -> str:
    value = "|".join(action.choices or [str(action.metavar or action.dest.upper())])
    if isinstance(action, argparse.BooleanOptionalAction):
        return " or ".join(f"`{flag}`" for flag in action.option_strings)
    words = [*action.option_strings[-1:], *([] if action.nargs == 0 else [value])]
    return "`" + " ".join(words).replace("|", "` or `") + "`"


def commands_page() -> list[str]:
    parts = [
        "# Command line",
        "`hookrl` and `python -m hookrl` are the same program. It exits with status 2 and a "
        "message after a mistake in its input, and with status 130 after Ctrl-C.",
    ]
    for name, parser in build_parser()[1].items():
        rows = [
            (flag_with_value(action), "yes" if action.required else "", str(action.help))
            for action in parser._actions  # noqa: SLF001
            if action.dest != "help"
        ]
        parts += [f"## hookrl {name}", str(parser.description)]
        parts.append(table(["argument", "required", "meaning"], rows))
    return parts


def other_libraries_page() -> list[str]:
    parts = [
        "# Keys of other libraries",
        "If a hookrl config has one of these keys, the error message gives the advice beside it. "
        "A whole config file of [the RL Zoo](../stable-baselines3.md#use-a-file-of-the-rl-zoo) or "
        "of [RLlib](../rllib.md#use-a-config-file) is translated for you. A `*` stands for any "
        "text.",
    ]
    libraries = {"Stable-Baselines3": foreign_keys.STABLE_BASELINES3, "RLlib": foreign_keys.RLLIB}
    for library, keys in libraries.items():
        rows = [(f"`{'`, `'.join(names.split())}`", advice) for names, advice in keys.items()]
        parts += [f"## {library}", table(["in place of", "write"], rows)]
    return parts


def pages() -> dict[Path, str]:
    """The text that each page should have."""
    parts = python_pages() | {
        "hooks": hooks_page(),
        "config": config_page(),
        "commands": commands_page(),
        "other-libraries": other_libraries_page(),
    }
    return {FOLDER / f"{name}.md": "\n\n".join([_NOTICE, *parts[name]]) + "\n" for name in parts}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
