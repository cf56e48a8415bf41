"""Reads runs, and groups those that differ only in their seed."""

import collections
import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hookrl._experiments.runs import read_result
from hookrl._experiments.sweeps import read_sweep
from hookrl.core.base.errors import CheckpointError, HookRLError, did_you_mean
from hookrl.core.base.redacting import without_secrets
from hookrl.core.config.options import dotted, leaf_keys
from hookrl.core.storage.metrics_file import heading, read_metrics
from hookrl.core.storage.run_layout import is_run, policies_in, read_run
from hookrl.registry.policies import Resolver

_MOST_FACTS, _LONGEST_FACT, _DEEPEST = 3, 60, 4
_RATE = "steps_per_second"


class Run(NamedTuple):
    """`rows` has its metrics as `metrics.csv` holds them, and `described` its `run.json`.

    `result` is there if a sweep has finished it, and it has not been trained on since. It
    `is_unscored` if its sweep has yet to do that.
    """

    name: str
    rows: list[dict[str, str]]
    described: dict[str, Any] = {}  # noqa: RUF012
    result: dict[str, Any] | None = None
    is_unscored: bool = False

    @property
    def seed(self) -> Any:
        return self.described and policies_in(self.described)[0]["config"].get("seed")

    @property
    def timestep(self) -> int:
        return int(self.rows[-1]["timestep"]) if self.rows else 0

    @property
    def is_finished(self) -> bool:
        until = self.described.get("until")
        is_trained = not isinstance(until, int) or self.timestep >= until
        return bool(self.result) or (is_trained and not self.is_unscored)

    @property
    def metrics(self) -> list[str]:
        """The names of those that have a value."""
        filled = [name for name in (self.rows or [{}])[0] if any(row[name] for row in self.rows)]
        return [name[1:] if heading(name[1:]) == name else name for name in filled]

    def has(self, metric: str) -> bool:
        """It may also be named by its heading, as `series` takes it."""
        return any(metric in (name, heading(name)) for name in self.metrics)

    def series(self, metric: str, by_seconds: bool = False) -> Any:
        """Its timesteps, or its seconds of training, and its values."""
        rows = self.rows
        column = heading(metric) if rows and heading(metric) in rows[0] else metric
        if rows and column not in rows[0]:
            raise HookRLError(f"{self.name} has no metric {metric}.{did_you_mean(metric, rows[0])}")
        try:
            points = [(int(row["timestep"]), float(row[column])) for row in rows if row[column]]
        except ValueError as error:
            message = f"In the metrics.csv of {self.name}, under {metric}: {error}."
            raise HookRLError(message) from None
        if not points:
            raise HookRLError(f"{self.name} has no value of {metric} yet.")
        steps, values = np.transpose(points)
        if by_seconds:
            reports, rates = self.series(_RATE)
            steps = np.interp(steps, reports, np.cumsum(np.diff(reports, prepend=0) / rates))
        return np.array([steps, values])


class Setting(NamedTuple):
    """`facts` is all else that must be the same among seeds, as names with their texts.

    In a sweep, the `flags` say it better, as presets give each task another config.
    """

    env: str
    label: str
    facts: tuple[tuple[str, str], ...]
    flags: tuple[tuple[str, str], ...] = ()

    def is_same(self, other: "Setting") -> bool:
        """Their flags may differ."""
        return self[:2] == other[:2] and set(self.facts) == set(other.facts)


def curves(runs: Sequence[Run], metric: str, by_seconds: bool = False) -> tuple[Any, Any]:
    """The points that all the runs have reached, and each run's values at them."""
    series = [run.series(metric, by_seconds) for run in runs]
    first, last = max(x[0] for x, _ in series), min(x[-1] for x, _ in series)
    steps = np.unique(np.concatenate([x[(first <= x) & (x <= last)] for x, _ in series]))
    return steps, np.array([np.interp(steps, x, y) for x, y in series])


def sources_of(folders: Any, labels: Any) -> tuple[list[Any], Sequence[str] | None]:
    """One source or one label stands for a list of it."""
    is_one = isinstance(folders, str | os.PathLike) or hasattr(folders, "metrics")
    sources, labels = (
        [folders] if is_one else list(folders),
        [labels] if type(labels) is str else labels,
    )
    if labels is not None and len(labels) != len(sources):
        raise HookRLError(f"There are {len(labels)} labels for {len(sources)} folders.")
    return sources, labels


def group_runs(
    sources: Sequence[Any], labels: Sequence[str] | None = None, by_length: bool = False
) -> dict[str, dict[str, list[Run]]]:
    """Runs by environment and then by label. A source is a folder or a `TrainResult`."""
    groups: dict[Setting, list[Run]] = collections.defaultdict(list)
    found = [(i, *each) for i, source in enumerate(sources) for each in _runs_in(source, i)]
    keys = collections.defaultdict(set)
    for _, setting, _ in found:
        keys[setting.label].add(frozenset(dict(setting.facts)))
    for place, setting, run in found:
        # Only where it can matter, as it imports TensorFlow.
        setting = _with_later_keys(setting, run) if len(keys[setting.label]) > 1 else setting
        setting = setting._replace(label=str(labels[place])) if labels else setting
        if by_length:
            setting = setting._replace(facts=(*setting.facts, ("steps", _length(run))))
        setting = next(filter(setting.is_same, groups), setting)
        if not any(_is_same_folder(run, other) for other in groups[setting]):
            groups[setting].append(run)
    named = [
        (setting.env, label, members)
        for setting, label in zip(groups, _told_apart(list(groups)), strict=True)
        for members in _without_repeats(groups[setting])
    ]
    panels: dict[str, dict[str, list[Run]]] = collections.defaultdict(dict)
    for env, label, members in named:
        if sum(other[:2] == (env, label) for other in named) > 1:
            label += f" ({members[0].name}, …)" if len(members) > 1 else f" ({members[0].name})"
        while label in panels[env]:
            label += "′"
        panels[env][label] = sorted(members, key=lambda run: run.seed or 0)
    return dict(panels)


def _with_later_keys(setting: Setting, run: Run) -> Setting:
    """A key that its config did not have yet gets the value with which the run would be loaded."""
    facts, resolver, classes = dict(setting.facts), Resolver(), dict[str, Any]()
    for name, policy in run.described.get("policies", {"": run.described}).items():
        with contextlib.suppress(HookRLError):  # A plugin that is not installed.
            classes[name] = resolver.policy_class(**policy["algorithm"]).algorithm
            for hook in (each for each in policy["hooks"] if each.get("distribution")):
                entry = resolver.extension_name(hook["name"], hook["distribution"])
                classes[f"{name}.extensions.{hook['name']}"] = resolver.extension(entry)[0]
    for prefix, plugin in classes.items():
        for key, default, option in leaf_keys(plugin.Config(), f"{prefix}.".lstrip(".")):
            if not any(f"{known}.".startswith(f"{key}.") for known in facts):
                facts |= _as_facts({key: default if option.formerly is ... else option.formerly})
    return setting._replace(facts=tuple(facts.items()))


def _length(run: Run) -> str:
    return str(run.described.get("until", run.timestep))


def _is_same_folder(one: Run, other: Run) -> bool:
    return os.path.realpath(one.name) == os.path.realpath(other.name)


def _told_apart(settings: list[Setting]) -> Iterator[str]:
    """Each label, with the facts in which settings of that label differ in some environment."""
    for setting in settings:
        alike, keys = [each for each in settings if each.label == setting.label], set[str]()
        if all(each.flags for each in alike):
            setting, *alike = (each._replace(facts=each.flags) for each in (setting, *alike))
        for env in {each.env for each in alike}:
            facts = [set(each.facts) for each in alike if each.env == env]
            keys |= {key for key, _ in set.union(*facts) - set.intersection(*facts)}
        texts = [f"{key}={text}".removeprefix("=") for key, text in setting.facts if key in keys]
        texts = [text for text in texts if len(text) <= _LONGEST_FACT]
        yield ", ".join([setting.label, *texts[:_MOST_FACTS]])


def _without_repeats(runs: list[Run]) -> list[list[Run]]:
    """A seed that comes twice shows runs that differ in something which is not recorded."""
    if len({run.seed for run in runs if run.described}) in (0, len(runs)):
        return [runs]
    groups: dict[Any, list[Run]] = collections.defaultdict(list)
    times = collections.Counter[Any]()
    for run in runs:
        times[place := (Path(run.name).parent, run.seed)] += 1
        groups[place[0], times[place]].append(run)
    return list(groups.values())


def _runs_in(source: Any, place: int) -> Iterator[tuple[Setting, Run]]:
    if hasattr(source, "metrics"):
        name = f"result {place + 1}"
        yield Setting("", name, (("", name),)), Run(name, _as_text(source.metrics))
        return
    for folder in _run_folders(Path(source), _DEEPEST) or [Path(source)]:
        run = Run(str(folder), [], read_run(folder))._replace(rows=read_metrics(folder))
        if (result := read_result(folder)) and result["timestep"] >= run.timestep:
            run = run._replace(result=result)
        cell = _place_in_sweep(folder)
        yield _setting(run, cell), run._replace(is_unscored=bool(cell) and result is None)


def _run_folders(folder: Path, depth: int) -> list[Path]:
    """Those of a sweep are in the order of its variants."""
    if is_run(folder):
        return [folder]
    if sweep := read_sweep(folder):
        inner = [sorted((folder / cell["folder"]).glob("seed-*")) for cell in sweep["cells"]]
        return [run for runs in inner for run in runs if is_run(run)]
    inner_folders = sorted(folder.glob("[!.]*/")) if depth else []
    return [run for each in inner_folders for run in _run_folders(each, depth - 1)]


def _as_text(metrics: Sequence[dict[Any, Any]]) -> list[dict[str, str]]:
    def text(value: Any) -> str:
        return str(value + 0) if isinstance(value, int | float) and not np.isnan(value) else ""

    names = dict.fromkeys(name for row in metrics for name in row)
    return [{heading(str(name)): text(row.get(name)) for name in names} for row in metrics]


def _setting(run: Run, cell: dict[str, Any] | None) -> Setting:
    described = run.described
    try:
        env, policies = described["env_name"], policies_in(described)
        names = [[x["algorithm"]["name"], *(y["name"] for y in x["hooks"])] for x in policies]
        label = ", ".join(dict.fromkeys(map(" + ".join, names)))
        if "team" in described:
            label += f", a team of {len(policies)}"
        facts = [("", label)]
        for name, each in described.get("policies", {"": described}).items():
            own = {k: x for hook in each["hooks"] for k, x in _arguments(hook, each).items()}
            own |= dict(_as_facts(without_secrets({**each["config"], "seed": None})))
            own["from"] = each["algorithm"].get("distribution", "")
            facts += [(f"{name}.{key}".lstrip("."), text) for key, text in own.items()]
        if described.get("dataset"):
            env = env or (described.get("env") or {}).get("id") or described["eval_env_name"]
        env = "a live system" if described.get("is_live") else env
    except (KeyError, TypeError, AttributeError) as error:
        raise HookRLError(
            f"The run.json of {run.name} is damaged: its env, algorithm, hooks or config is "
            "missing or of the wrong type."
        ) from error
    for key in ("eval_env_name", "dataset", "observation_space", "team", "demonstrations"):
        facts.append((key, json.dumps(described.get(key), sort_keys=True)))
    if described.get("demonstrations"):
        label += ", with logs"
    if not (cell and cell["folder"]):
        return Setting(str(env or "unnamed environment"), label, tuple(facts))
    if not described.get("env") and str(env).endswith(
        " agents"
    ):  # That hides its function's keywords.
        env = cell["env"]
    flags = dict(cell["settings"])
    flags = {**(flags.pop("config") or {}), **flags.pop("set"), **flags}
    return Setting(str(env), cell["label"], tuple(facts), tuple(_as_facts(flags)))


def _arguments(hook: dict[str, Any], policy: dict[str, Any]) -> dict[str, str]:
    """A name that several hooks have gets the hook's place before it."""
    names = [name for each in policy["hooks"] for name in each.get("arguments", ())]
    names += list(policy["config"])
    place = policy["hooks"].index(hook) + 1
    return {
        name if names.count(name) == 1 else f"hook {place}.{name}": text
        for name, text in hook.get("arguments", {}).items()
    }


def _place_in_sweep(run: Path) -> dict[str, Any] | None:
    """Its cell, with the sweep's `settings`. A file of that name further up may be a user's own."""
    folder = run.absolute().parent
    for root in (folder, folder.parent.parent):
        with contextlib.suppress(CheckpointError):
            sweep = read_sweep(root) or {"cells": []}
            for cell in (each for each in sweep["cells"] if root / each["folder"] == folder):
                return {**cell, "settings": sweep["settings"]}
    return None


def _as_facts(values: dict[str, Any]) -> list[tuple[str, str]]:
    return [(key, x if isinstance(x, str) else json.dumps(x)) for key, x in dotted(values).items()]
