"""A search space: for each config key, a list of choices or a range."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from hookrl.core.base.errors import ConfigError, did_you_mean
from hookrl.core.base.text import parse_number, typed
from hookrl.core.config.options import Config, dotted
from hookrl.core.config.values import coerce


class Range(NamedTuple):
    low: float
    high: float
    is_log: bool
    is_whole: bool


Space = dict[str, Range | list[Any]]


def resolve(declared: Mapping[str, Any], given: Mapping[str, Any], config: Config) -> Space:
    """A subclass may inherit declared keys that its config lacks, and those are left out."""
    current = dotted(config.to_dict())
    specs = {key: spec for key, spec in declared.items() if key in current} | dict(given)
    if not specs:
        raise ConfigError("There is nothing to tune. Add a key, as in --search lr=log:1e-5..1e-2.")
    space = {key: _parse(key, spec, current.get(key)) for key, spec in specs.items()}
    for key, values in space.items():
        if key == "seed":
            raise ConfigError("The seed cannot be tuned. Each trial has its own.")
        if key.startswith("extensions.") and key not in current:
            raise ConfigError(f"There is no config key {key}.{did_you_mean(key, current)}")
        for value in values[:2] if isinstance(values, Range) else values:
            config.replace({key: value})  # It names a wrong key or value.
        if isinstance(values, list) and not isinstance(current.get(key), str):
            space[key] = typed(values)  # A study stores a choice as JSON, which has no bare text.
    return space


def _parse(key: str, spec: Any, current: Any) -> Range | list[Any]:
    if isinstance(spec, list | tuple) and spec:
        return list(spec)
    found = re.fullmatch(r"(log:)?(.+?)\.\.(.+)", spec) if isinstance(spec, str) else None
    low, high = (parse_number(found[2]), parse_number(found[3])) if found else (None, None)
    if not found or low is None or high is None:
        raise ConfigError(
            f"The search space of {key} is {spec!r}. Write a list of choices, as [32,64]; a range, "
            "as 0.9..0.99; or a range on a log scale, as log:1e-5..1e-2."
        )
    if low >= high or (found[1] and low <= 0):
        raise ConfigError(
            f"The range of {key} must rise, and on a log scale start above 0: {spec}."
        )
    if type(current) is int:
        coerce(found.group(2, 3), tuple[int, int], key)
    return Range(low, high, bool(found[1]), type(current) is int)


def suggest(space: Space, trial: Any) -> dict[str, Any]:
    for key, values in space.items():
        if not isinstance(values, Range):
            # Optuna stores only scalars, and a choice may be a list of widths.
            trial.suggest_categorical(key, [json.dumps(value) for value in values])
        elif values.is_whole:
            trial.suggest_int(key, int(values.low), int(values.high), log=values.is_log)
        else:
            trial.suggest_float(key, values.low, values.high, log=values.is_log)
    return keys_of(trial)


def keys_of(trial: Any) -> dict[str, Any]:
    """The config keys that a trial has been given."""
    return {key: json.loads(x) if isinstance(x, str) else x for key, x in trial.params.items()}
