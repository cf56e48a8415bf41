"""How a run goes, and reading that back from a `run.json` that may have been edited."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hookrl.core.base.errors import CheckpointError, ConfigError
from hookrl.core.base.redacting import without_secrets
from hookrl.core.config.values import coerce, whole_number
from hookrl.core.envs.ids import is_env_record, record_env, storable
from hookrl.core.envs.names import Traits, identify, traits_of_record

# What a checkpoint decides, whatever `run.json` says.
_OF_A_POLICY = (
    *("algorithm", "hooks", "config", "edition"),
    *("observation_space", "action_space", "agents"),
)
_DESCRIBED = (*_OF_A_POLICY, "team", "policies")


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a run goes, as `run.json` keeps it. `until` is the timestep at which it is complete.

    `since` is the one at which the latest call of `train` began.

    `env` and `eval_env` are ids with keywords, where the environments came from such; the names
    and traits are there for any environment. A run on a dataset has its `path` under `dataset`, and
    as `env` where it is evaluated. `demonstrations` is the fingerprint of any logs that it replays.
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
    eval_max_episode_steps: int | None = None
    info_keys: tuple[str, ...] = ()
    env_traits: Traits | None = None
    eval_env_traits: Traits | None = None
    since: int = 0
    demonstrations: str | None = None
    is_live: bool = False

    def in_environments(self, env: Any, eval_env: Any, made: Any) -> "Plan":
        """With those that the run has now. `made` is a copy of `env`, if any."""
        record, (name, traits) = self.eval_env, (self.eval_env_name, self.eval_env_traits)
        if eval_env is not None:
            record, (name, traits) = record_env(eval_env), identify(eval_env)
        plan = dataclasses.replace(
            self, eval_env=storable(record), eval_env_name=name, eval_env_traits=traits
        )
        if plan.dataset is None:
            record, (name, traits) = record_env(env) or plan.env, identify(env, made)
        elif eval_env is None:
            record = record or plan.env
        return dataclasses.replace(plan, env=storable(record), env_name=name, env_traits=traits)

    def reports_at(self, timestep: int, num_envs: int) -> bool:
        """Whether a report is due after the step of all copies that leads to a timestep."""
        periods = [period for period in (self.report_every, self.eval_every) if period]
        return timestep >= self.until or any(timestep % period < num_envs for period in periods)

    @property
    def trained_in(self) -> Traits:
        return _traits(self.env_traits, self.env)

    @property
    def evaluated_in(self) -> Traits:
        if self.eval_env_name is None:
            return self.trained_in
        return _traits(self.eval_env_traits, self.eval_env)


def _traits(traits: Traits | None, record: Mapping[str, Any] | None) -> Traits:
    """A stored run may have only the record, or neither."""
    record = storable(record)
    return traits or (traits_of_record(record) if record else {})


def read_plan(run: Mapping[str, Any], path: Path) -> Plan:
    fields = [field.name for field in dataclasses.fields(Plan)]
    optional = ("env_traits", "eval_env_traits", "eval_max_episode_steps", "demonstrations")
    run = {"info_keys": [], "since": 0, "is_live": False, **dict.fromkeys(optional), **run}
    if missing := [name for name in fields if name not in run]:
        raise CheckpointError(f"{path} is damaged: it lacks {missing[0]!r}.")
    try:
        return Plan(**{name: _parse(name, run[name]) for name in fields})
    except ConfigError as error:
        raise CheckpointError(f"In {path}: {error} Correct it there.") from None


def _parse(name: str, value: Any) -> Any:
    if name in ("since", "until", "eval_every", "report_every", "eval_episodes"):
        return whole_number(value, name, minimum=int(name in ("report_every", "eval_episodes")))
    if name == "eval_max_episode_steps":
        return value if value is None else whole_number(value, name, minimum=1)
    if name == "checkpoint_seconds":
        return coerce(value, float | None, name)
    if name == "info_keys":
        return coerce(value, tuple[str, ...], name)
    if name == "is_live":
        return coerce(value, bool, name)
    if name.endswith("_name") or name == "demonstrations":
        return coerce(value, str | None, name)
    if name.endswith("_traits"):
        return value and dict(coerce(value, Mapping[str, str], name))
    if name == "dataset":
        record = value and coerce(value, Mapping[str, object], name)
        return record and {**record, "path": coerce(record.get("path"), str | None, "dataset.path")}
    if value is not None and not is_env_record(value):
        raise ConfigError(f"{name} must have an id and keywords, got {without_secrets(value)!r}.")
    return value


def edits_of(run: Mapping[str, Any], descriptions: Sequence[Mapping[str, Any]]) -> list[str]:
    """A phrase for each entry of a `run.json` that is no setting, or that no description has."""
    known = {"format_version", "versions", *_DESCRIBED, *(f.name for f in dataclasses.fields(Plan))}
    first, *others = (
        dict(
            pair
            for name in _DESCRIBED
            for pair in _differences(name, *without_secrets([run.get(name), each.get(name)]))
        )
        for each in descriptions
    )
    edits = [f"{name} is no setting of a run" for name in run if name not in known]
    return edits + [f"{name} {first[name]}" for name in first if all(name in x for x in others)]


def _differences(name: str, given: Any, saved: Any) -> Iterator[tuple[str, str]]:
    if isinstance(given, dict) and isinstance(saved, dict):
        for key in given.keys() - {"versions"} if name.startswith("policies.") else given:
            if key in saved:
                yield from _differences(f"{name}.{key}", given[key], saved[key])
            else:
                yield f"{name}.{key}", "is not among the run's keys"
    elif given != saved:
        yield name, f"is {given!r}, and the run has {saved!r}"
