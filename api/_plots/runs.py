"""Reads runs, and groups those that differ only in their seed."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hookrl.core.base.errors import HookRLError, did_you_mean
from hookrl.core.base.redacting import without_secrets
from hookrl.core.storage.metrics_file import heading, read_metrics
from hookrl.core.storage.run_layout import is_run, policies_in, read_run


class Run(NamedTuple):
    """`rows` has its metrics as `metrics.csv` holds them."""

    name: str
    rows: list[dict[str, str]]

    @property
    def metrics(self) -> list[str]:
        """The names of those that have a value."""
        filled = [name for name in (self.rows or [{}])[0] if any(row[name] for row in self.rows)]
        return [name[1:] if heading(name[1:]) == name else name for name in filled]

    def has(self, metric: str) -> bool:
        """It may also be named by its heading, as `series` takes it."""
        return any(metric in (name, heading(name)) for name in self.metrics)

    def series(self, metric: str) -> Any:
        """Its timesteps and values."""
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
        return np.transpose(points)


class Setting(NamedTuple):
    """`rest` is all else that must be the same among seeds."""

    env: str
    label: str
    rest: str


def curves(runs: Sequence[Run], metric: str) -> tuple[Any, Any]:
    """The timesteps that all the runs have reached, and each run's values at them."""
    series = [run.series(metric) for run in runs]
    first, last = max(x[0] for x, _ in series), min(x[-1] for x, _ in series)
    steps = np.unique(np.concatenate([x[(first <= x) & (x <= last)] for x, _ in series]))
    return steps, np.array([np.interp(steps, x, y) for x, y in series])


def group_runs(
    sources: Sequence[Any], labels: Sequence[str] | None = None
) -> dict[str, dict[str, list[Run]]]:
    """Runs by environment and then by label. A source is a folder or a `TrainResult`."""
    groups: dict[Setting, list[Run]] = {}
    for place, source in enumerate(sources):
        for setting, run in _runs_in(source, place):
            setting = setting._replace(label=str(labels[place])) if labels else setting
            members = groups.setdefault(setting, [])
            if run not in members:
                members.append(run)
    panels: dict[str, dict[str, list[Run]]] = {}
    for (env, label, _), members in groups.items():
        if sum(key[:2] == (env, label) for key in groups) > 1:
            label += f" ({members[0].name}, …)" if len(members) > 1 else f" ({members[0].name})"
        while label in panels.setdefault(env, {}):
            label += "′"
        panels[env][label] = members
    return panels


def _runs_in(source: Any, place: int) -> list[tuple[Setting, Run]]:
    if hasattr(source, "metrics"):
        name = f"result {place + 1}"
        return [(Setting("", name, name), Run(name, _as_text(source.metrics)))]
    given = Path(source)
    inner = [] if is_run(given) else sorted(filter(is_run, given.glob("[!.]*")))
    return [(_setting(x), Run(str(x), read_metrics(x))) for x in inner or [given]]


def _as_text(metrics: Sequence[dict[Any, Any]]) -> list[dict[str, str]]:
    def text(value: Any) -> str:
        return str(value + 0) if isinstance(value, int | float) and not np.isnan(value) else ""

    names = dict.fromkeys(name for row in metrics for name in row)
    return [{heading(str(name)): text(row.get(name)) for name in names} for row in metrics]


def _setting(folder: Path) -> Setting:
    run = read_run(folder)
    try:
        env, policies = run["env_name"], policies_in(run)
        names = [
            [each["algorithm"]["name"], *(x["name"] for x in each["hooks"])] for each in policies
        ]
        label = ", ".join(dict.fromkeys(map(" + ".join, names)))
        if "team" in run:
            label += f", a team of {len(policies)}"
        config = [{**each["config"], "seed": None} for each in policies]
    except (KeyError, TypeError, AttributeError) as error:
        raise HookRLError(
            f"The run.json of {folder} is damaged: its env, algorithm, hooks or config is missing "
            "or of the wrong type."
        ) from error
    rest = [run.get(key) for key in ("observation_space", "dataset", "eval_env_name", "team")]
    same = json.dumps([without_secrets(config), rest, label], sort_keys=True)
    return Setting(str(env or "unnamed environment"), label, same)
