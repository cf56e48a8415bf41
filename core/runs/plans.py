"""How a run goes, and reading that back from a `run.json` that may have been edited."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hookrl.core.base.env_ids.ids import TENSOR_PREFIX, is_env_record, record_env
from hookrl.core.base.env_ids.names import name_env
from hookrl.core.base.errors import CheckpointError, ConfigError, warn
from hookrl.core.config.coerce import coerce, whole_number

# What a checkpoint decides, whatever `run.json` says.
_OF_A_POLICY = ("algorithm", "hooks", "config", "observation_space", "action_space", "agents")
_DESCRIBED = (*_OF_A_POLICY, "team", "policies")


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a run goes, as `run.json` keeps it. `until` is the timestep at which it is complete.

    `env` and `eval_env` are ids with keywords, where the environments came from such; the names
    are there for any environment. A run on a dataset has its `path` under `dataset`, and as `env`
    where it is evaluated.
    """

    until: int
    report_every: int
    eval_every: int
    eval_episodes: int
    checkpoint_seconds: float | None
    env: dict[str, Any] | None
    dataset: dict[str, Any] | None = None
    env_name: str | None = None
    eval_env: dict[str, Any] | None = None
    eval_env_name: str | None = None
    info_keys: tuple[str, ...] = ()

    def in_environments(self, env: Any, eval_env: Any, made: Any) -> "Plan":
        """With the names of those that the run has now. `made` is a copy of `env`, if any."""
        plan = self
        if eval_env is not None:
            record, name = record_env(eval_env), name_env(eval_env)
            plan = dataclasses.replace(plan, eval_env=record, eval_env_name=name)
        env_name = plan.eval_env_name if plan.dataset else name_env(env, made)
        return dataclasses.replace(plan, env_name=env_name)

    def reports_at(self, timestep: int, num_envs: int) -> bool:
        """Whether a report is due after the step of all copies that leads to a timestep."""
        periods = [period for period in (self.report_every, self.eval_every) if period]
        return timestep >= self.until or any(timestep % period < num_envs for period in periods)

    @property
    def evaluated_in(self) -> str | None:
        name = self.eval_env_name or self.env_name
        return name and name.removeprefix(TENSOR_PREFIX)


def read_plan(run: Mapping[str, Any], path: Path) -> Plan:
    """A value of the wrong type is named. The run goes on without it where it can."""
    fields = [field.name for field in dataclasses.fields(Plan)]
    run = {"info_keys": [], **run}
    if missing := [name for name in fields if name not in run]:
        raise CheckpointError(f"{path} is damaged: it lacks {missing[0]!r}.")
    stand_ins: dict[str, Any] = {
        "until": 0,
        "report_every": 10_000,
        "eval_every": 0,
        "eval_episodes": 5,
        "info_keys": (),
    }
    values = {}
    for name in fields:
        try:
            values[name] = _parse(name, run.get(name))
        except ConfigError as error:
            values[name] = stand_ins.get(name)
            warn(f"In {path}: {error} It is taken to be {values[name]}.")
    return Plan(**values)


def _parse(name: str, value: Any) -> Any:
    if name in ("until", "eval_every", "report_every", "eval_episodes"):
        return whole_number(value, name, minimum=0 if name in ("until", "eval_every") else 1)
    if name == "checkpoint_seconds":
        return coerce(value, float | None, name)
    if name == "info_keys":
        return coerce(value, tuple[str, ...], name)
    if name.endswith("_name"):
        return coerce(value, str | None, name)
    if name == "dataset":
        return value and {"path": coerce(value, Mapping[str, str | None], name).get("path")}
    if value is not None and not is_env_record(value):
        raise ConfigError(f"{name} must have an id and keywords, got {value!r}.")
    return value


def warn_of_edits(run: Mapping[str, Any], manifest: Mapping[str, Any], path: Path) -> None:
    """The policy comes from the checkpoint, and `run.json` is then written anew."""
    known = {"format_version", "versions", *_DESCRIBED, *(f.name for f in dataclasses.fields(Plan))}
    edits = [f"{name} is no setting of a run" for name in run if name not in known]
    for name in _DESCRIBED:
        edits += _differences(name, run.get(name), manifest.get(name))
    if edits:
        warn(
            f"Changes to {path} have no effect on the policy, which comes from the checkpoint, "
            f"and are undone: {'; '.join(edits)}. To change a key, use resume --set, or config=."
        )


def _differences(name: str, given: Any, saved: Any) -> Iterator[str]:
    if isinstance(given, dict) and isinstance(saved, dict):
        for key in given.keys() - {"versions"} if name.startswith("policies.") else given:
            if key in saved:
                yield from _differences(f"{name}.{key}", given[key], saved[key])
            else:
                yield f"{name}.{key} is not among the run's keys"
    elif given != saved:
        yield f"{name} is {given!r}, and the run has {saved!r}"
