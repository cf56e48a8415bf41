"""A MkDocs hook that replaces each `<!-- generated: NAME -->` with text made from the source."""

import html
import inspect
import json
import re
from collections.abc import Iterable
from typing import Any

import hookrl
from hookrl._cli.main import build_parser
from hookrl.core.config import foreign_keys
from hookrl.core.config.options import leaf_keys
from hookrl.core.hooks.checks import read_specs
from hookrl.registry.discovery import installed
from hookrl.registry.hook_specs import EngineHooks

_RESULTS = {
    "first": "The first result other than `None` counts.",
    "one": "Only the first implementation runs.",
    "all": "All implementations run.",
    "summed": "The results are summed.",
    "merged": "The results are merged.",
    "chained": "Each gets the batch from the one before.",
    "lcm": "The least common multiple counts.",
}


def table(headings: list[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cell.replace('|', '&#124;') for cell in x)} |" for x in lines)


def code(text: str) -> str:
    return f"<code>{html.escape(text).replace('*', '&#42;')}</code>"


def built_in(kind: Any) -> dict[str, Any]:
    return {each.name: each.load() for each in installed(kind) if each.distribution == "hookrl"}


def typed_signature(function: Any, arguments: Iterable[str]) -> str:
    types = {"policy": "Policy", "seed": "Seed"}
    for name, annotation in function.__annotations__.items():
        types[name] = annotation if isinstance(annotation, str) else annotation.__name__
    lines = "".join(f"    {name}: {types[name]},\n" for name in arguments)
    return f"def {function.__name__}(\n    self,\n{lines}) -> {types['return']}"


def hooks() -> str:
    specs, owners = read_specs(EngineHooks), {}
    functions = {name: getattr(EngineHooks, name) for name in specs}
    for name, algorithm in built_in("algorithm").items():
        for hook, spec in read_specs(algorithm.hookspecs or object).items():
            specs[hook], functions[hook] = spec, getattr(algorithm.hookspecs, hook)
            owners.setdefault(hook, []).append(f"`{name}`")
    sections = []
    for name, spec in specs.items():
        facts = ["Traced." if spec.rules.traced else "Plain Python."]
        facts += [_RESULTS["one" if spec.rules.none_answers else spec.rules.results]]
        facts += [f"Only in {', '.join(owners[name])}."] if name in owners else []
        signature = f"```python\n{typed_signature(functions[name], spec.arguments)}\n```"
        sections.append(f"## {name}\n\n{signature}\n\n{spec.doc}\n\n*{' '.join(facts)}*")
    return "\n\n".join(sections)


def config() -> str:
    shared = {
        "Every algorithm": hookrl.AlgorithmConfig,
        "With replay": hookrl.ReplayConfig,
        "With rollouts": hookrl.RolloutConfig,
        "With target networks": hookrl.TargetConfig,
    }
    groups = shared | {name: each.Config for name, each in built_in("algorithm").items()}
    groups |= {f"extensions.{name}": each.Config for name, each in built_in("extension").items()}
    sections = []
    for title, own in groups.items():
        inherited = {
            key: value
            for base in shared.values()
            if issubclass(own, base) and own is not base
            for key, value, _ in leaf_keys(base())
        }
        rows = [
            (code(key), code(json.dumps(value)), html.escape(option.doc))
            for key, value, option in leaf_keys(own())
            if key not in inherited or inherited[key] != value
        ]
        sections.append(f"## {title}\n\n{table(['key', 'default', ''], rows)}")
    return "\n\n".join(sections)


def python() -> str:
    names = []
    for name in hookrl.__all__:
        if inspect.ismodule(module := getattr(hookrl, name)):
            names += [f"{name}.{each}" for each in module.__all__]
        else:
            names.append(name)
    names.sort(key=lambda name: (name.count("."), name.rpartition(".")[0], name[0].isupper()))
    return "\n\n".join(f"::: hookrl.{name}" for name in names)


def commands() -> str:
    parsers = build_parser()[1].items()
    return "\n\n".join(f"## {name}\n\n```text\n{each.format_help()}```" for name, each in parsers)


def foreign(library: str, keys: dict[str, str]) -> str:
    rows = [(", ".join(map(code, names.split())), advice) for names, advice in keys.items()]
    return table([library, "hookrl"], rows)


def on_page_markdown(markdown: str, **_: Any) -> str:
    makers = {each.__name__: each for each in (hooks, config, python, commands)}
    makers["rllib_keys"] = lambda: foreign("RLlib", foreign_keys.RLLIB)
    makers["sb3_keys"] = lambda: foreign("Stable-Baselines3", foreign_keys.STABLE_BASELINES3)
    return re.sub(r"<!-- generated: (\w+) -->", lambda found: makers[found[1]](), markdown)
