"""A sweep: every combination of some algorithms, tasks, values and seeds, in one folder."""

import argparse
import collections
import contextlib
import dataclasses
import functools
import inspect
import itertools
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from hookrl._cli import common, environments, hook_files, training
from hookrl._experiments.runs import Run, run_all
from hookrl._experiments.workers import Failure, Workers
from hookrl.core.base.errors import CheckpointError, ConfigError
from hookrl.core.base.redacting import HIDDEN, is_secret, without_secrets
from hookrl.core.base.text import typed
from hookrl.core.base.user_code import Call, import_named, names_file
from hookrl.core.config.limits import RUNS
from hookrl.core.config.options import dotted
from hookrl.core.storage.archive import refuse_newer, write_json, writing
from hookrl.core.storage.run_layout import LOCK, is_run, locked, refuse_used
from hookrl.registry.discovery import canonical

SWEEP_FILE, FORMAT_VERSION = "sweep.json", 1
HOOKS = "hooks"
_PLAIN_FLAGS = (
    *("steps", "policies", "no_preset", "info_key", "column"),
    *("eval_every", "eval_episodes", "eval_max_episode_steps", "final_episodes"),
)


@dataclasses.dataclass(frozen=True)
class Cell:
    """One variant on one task. `varied` has config keys, and under `HOOKS` a list of those."""

    algorithm: str
    env: Any
    varied: Mapping[str, Any]

    def described(self) -> dict[str, Any]:
        """As a sweep's folder knows it."""
        varied = {key: typed(x) for key, x in self.varied.items() if key != HOOKS}
        varied |= (
            {HOOKS: [hook_text(x) for x in self.varied[HOOKS]]} if HOOKS in self.varied else {}
        )
        return _as_json(
            {"algorithm": _code_text(self.algorithm), "env": _env_text(self.env), "varied": varied}
        )


def cells_of(algorithms: Sequence[str], envs: Sequence[Any], vary: Mapping[str, Any]) -> list[Cell]:
    choices = {}
    for key, values in vary.items():
        if isinstance(values, str | Mapping) or not (hasattr(values, "__len__") and len(values)):
            raise ConfigError(f"To vary {key}, give a list of values, as in 'lr=[1e-3,3e-4]'.")
        if key in ("hook", HOOKS):
            key, values = HOOKS, [x if isinstance(x, list | tuple) else [x] for x in values]
            values = [[hook for hook in hooks if hook is not None] for hooks in values]
        choices[key] = values
    RUNS.check(len(algorithms) * len(envs) * math.prod(map(len, choices.values())), "The sweep")
    return [
        Cell(algorithm, env, dict(zip(choices, values, strict=True)))
        for algorithm in algorithms
        for values in itertools.product(*choices.values())
        for env in envs
    ]


def run_sweep(
    flags: argparse.Namespace, cells: Sequence[Cell], is_flat: bool = False
) -> dict[Run, dict[str, Any] | Failure]:
    """`flags` are the command's. One cell that `is_flat` has its seeds right in the folder."""
    RUNS.check(len(cells) * len(flags.seeds), "The sweep")
    described, settings = [cell.described() for cell in cells], _settings(flags)
    counts = collections.Counter(map(json.dumps, described))
    for cell, own in zip(cells, described, strict=True):
        hook_files.check_names(cell.algorithm, [*flags.hook, *cell.varied.get(HOOKS, ())])
        if "seed" in {*cell.varied, *settings["set"]}:
            raise ConfigError("Each run has a seed of its own. Give those with --seeds.")
        for key in cell.varied.keys() & settings["set"]:
            raise ConfigError(f"{key} is in both --set and --vary. Keep one.")
        if counts[json.dumps(own)] > 1:
            raise ConfigError(
                f"The sweep has {_label(own, settings)} twice, or two that look alike."
            )
    with _opened(flags.out, settings, described, is_flat) as places:
        runs = []
        for cell, place in zip(cells, places, strict=True):
            own = {"algorithm": cell.algorithm, "env": cell.env, "ray_address": None}
            own |= {"ray_address": flags.ray_address} if is_flat else {}
            own["hook"] = [*flags.hook, *cell.varied.get(HOOKS, ())]
            keys = {key: value for key, value in cell.varied.items() if key != HOOKS}
            speaker = flags.seeds[0] if is_flat and flags.progress else None
            recipe = training.Recipe.of(argparse.Namespace(**vars(flags) | own), keys, speaker)
            kind = "" if is_flat else " on ".join(filter(None, [place["label"], place["env"]]))
            for seed in flags.seeds:
                folder = flags.out and flags.out.absolute() / place["folder"] / f"seed-{seed}"
                runs.append(Run(kind, seed, folder, functools.partial(_set_up, recipe, flags.out)))
        with Workers(flags.jobs, None if is_flat else flags.ray_address) as workers:
            results = dict(run_all(runs, workers, flags.progress))
    return {run: results[run] for run in runs if run in results}


def _set_up(recipe: training.Recipe, folder: Path | None, seed: int) -> Any:
    if folder is not None and not (folder / SWEEP_FILE).exists():
        raise CheckpointError(f"A worker cannot see {folder}. Put it on a shared file system.")
    setup = recipe.set_up(seed)
    if setup.env is None:
        raise ConfigError("Seeds are compared by their returns, so give an ENV to evaluate in.")
    return setup


def read_sweep(folder: Path) -> dict[str, Any] | None:
    if not (path := folder / SWEEP_FILE).is_file():
        return None
    try:
        sweep: dict[str, Any] = json.loads(path.read_bytes())
        refuse_newer(folder, sweep["format_version"], FORMAT_VERSION)
        for cell in sweep["cells"]:
            if not (folder / cell["folder"]).resolve().is_relative_to(folder.resolve()):
                raise ValueError(f"{cell['label']} lies outside")
        return {"settings": dict(sweep["settings"]), "cells": sweep["cells"]}
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{path} is damaged, or is not hookrl's: {error!r}.") from error


@contextlib.contextmanager
def _opened(
    folder: Path | None, settings: dict[str, Any], cells: list[dict[str, Any]], is_flat: bool
) -> Iterator[list[dict[str, Any]]]:
    """Holds the folder, and gives each of `cells` its label and its place there."""
    if folder is None:
        yield [{**cell, "label": "", "folder": ""} for cell in cells]
        return
    # A kill may have come before the file was whole.
    own = (LOCK, f".{SWEEP_FILE}.")
    is_begun = folder.is_dir() and all(path.name.startswith(own) for path in folder.iterdir())
    if not (read_sweep(folder) or is_begun):
        refuse_used(folder)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        saved = read_sweep(folder) or {"cells": []}
        # Settings that have given no run, as after a typo, bind nobody.
        known = [
            x for x in saved["cells"] if any(map(is_run, (folder / x["folder"]).glob("seed-*")))
        ]
        optional = dict.fromkeys(common.OPTIONAL_DATA_FLAGS)
        for name, value in (optional | settings).items() if known else ():
            if (had := (optional | saved["settings"]).get(name, value)) != value:
                raise CheckpointError(
                    f"The sweep in {folder} has {name} {had}, and this command has {value}. Their "
                    "runs cannot be compared, so choose another folder."
                )
        if is_flat and known and not any(_is_same(each, cells[0]) for each in known):
            raise CheckpointError(f"{folder} has other runs. Choose another folder.")
        kept = [x for x in saved["cells"] if x in known or any(_is_same(x, y) for y in cells)]
        for cell in (x for x in cells if not any(_is_same(x, each) for each in kept)):
            kept.append(_placed(cell, kept, settings, is_flat))
        content = {"format_version": FORMAT_VERSION, "settings": settings, "cells": kept}
        write_json(folder / SWEEP_FILE, content)
        yield [next(each for each in kept if _is_same(each, cell)) for cell in cells]


def _is_same(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return _variant(one) == _variant(other) and one["env"] == other["env"]


def _variant(cell: Mapping[str, Any]) -> tuple[Any, ...]:
    name = cell["algorithm"]
    varied = {key: value for key, value in cell["varied"].items() if (key, value) != (HOOKS, [])}
    return name if names_file(name) else canonical(name), varied


def _placed(
    cell: dict[str, Any], others: list[dict[str, Any]], settings: Any, is_flat: bool
) -> dict[str, Any]:
    full = _label(cell, settings)
    short = re.sub(r"[^\s:]+\.py:", "", full)
    is_taken = any(x["label"] == short and _variant(x) != _variant(cell) for x in others)
    label = full if is_taken else short
    variant, task = _as_name(label), _as_name(cell["env"] or "dataset")
    names = (f"{variant}/{task}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    taken = {each["folder"].lower() for each in others}
    folder = "" if is_flat else next(name for name in names if name.lower() not in taken)
    return {**cell, "label": label, "folder": folder}


def _label(cell: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    varied = dict(cell["varied"])
    plugins = " + ".join([cell["algorithm"], *settings["hook"], *varied.pop(HOOKS, ())])
    texts = {key: x if isinstance(x, str) else json.dumps(x) for key, x in varied.items()}
    return ", ".join([plugins, *(f"{key}={text}" for key, text in texts.items())])


def _as_name(label: str) -> str:
    """A user's text as the name of one folder, on any system."""
    return (
        re.sub(r"[^\w.=+-]+", "_", label.replace(" + ", "+"), flags=re.ASCII)[:80].strip("._-")
        or "_"
    )


def _settings(flags: argparse.Namespace) -> dict[str, Any]:
    """All that the runs of a sweep share, and that changes their results."""
    from hookrl.core.config.files import read_config_file

    paths = {name: getattr(flags, name) for name in ("dataset", "init_from")}
    keywords = {name: getattr(flags, name) for name in ("env_kwargs", "eval_env_kwargs")}
    keys = common.parse_settings(flags.set, parse=common.parse_setting)
    return _as_json(
        {
            **{name: getattr(flags, name) for name in _PLAIN_FLAGS},
            **{name: _path_text(name, path) for name, path in paths.items()},
            **{name: environments.parse_keywords(given) for name, given in keywords.items()},
            **common.data_settings(flags),
            "set": typed(dotted(keys)),
            "config": flags.config and typed(read_config_file(flags.config).values),
            "hook": list(map(hook_text, flags.hook)),
            "wrapper": list(map(hook_text, flags.wrapper)),
            "eval_env": _env_text(flags.eval_env),
        }
    )


def _path_text(flag: str, path: Any) -> str | None:
    """A dataset's id has no file here, and is the same from any folder."""
    if not isinstance(path, str | os.PathLike | None):
        raise ConfigError(f"In a sweep, {flag} must be a path. Save it as a file first.")
    return str(Path(path).resolve() if Path(path).exists() else path) if path else None


def _as_json(value: Any) -> Any:
    def plain(thing: Any) -> Any:
        return thing.tolist() if hasattr(thing, "tolist") else type(thing).__name__

    return json.loads(json.dumps(without_secrets(value), default=plain))


def _code_text(text: str) -> str:
    """A file may move."""
    file, ending, rest = text.partition(".py")
    return PurePath(file).name + ending + rest if ending else text


def _env_text(env: Any) -> str | None:
    from hookrl.core.envs.names import identify

    return _code_text(env) if isinstance(env, str) else env and identify(env).name


def hook_text(hook: Any) -> str:
    """With its arguments, as far as those may be stored."""
    from hookrl.core.envs.names import argument_text, arguments_of
    from hookrl.core.hooks.checks import plugin_label

    if isinstance(hook, str):
        call = Call.parse(hook)
        name, keywords = _code_text(call.target), without_secrets(call.keywords)
        given: Any = list(call.arguments)
        # Only its parameter's name shows a secret. Importing the file is slow, and seldom needed.
        if any(is_secret("password", each) for each in given):
            names = inspect.signature(import_named(call.target)).parameters
            given[: len(names)] = without_secrets(dict(zip(names, given, strict=False))).values()
        parts = [HIDDEN if each == HIDDEN else str(argument_text(each)) for each in given]
        parts += [f"{key}={argument_text(value)}" for key, value in keywords.items()]
    else:
        name, given = plugin_label(hook), arguments_of(hook, is_callback=False)
        for key, value in getattr(hook, "__dict__", {}).items():
            if hasattr(value, "assign") and hasattr(value, "numpy"):  # No run has changed it yet.
                given[key] = argument_text(value.numpy())
        if config := getattr(hook, "Config", None) and getattr(hook, "config", None):
            own, usual = config.to_dict(), type(config)().to_dict()
            given = {k: x for k, x in without_secrets(own).items() if own[k] != usual[k]}
        parts = [f"{key}={text}" for key, text in given.items()]
    return f"{name}({', '.join(parts)})" if parts else name
