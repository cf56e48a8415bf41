"""The states of an environment's random generators, for which PettingZoo has no one place."""

from typing import Any

import numpy as np

_KINDS = np.random.Generator, np.random.RandomState


def _generators(env: Any) -> dict[str, Any]:
    """Those among its attributes, and among the attributes of those, such as an inner game."""
    candidates = dict(vars(env.unwrapped))
    for name, attribute in vars(env.unwrapped).items():
        holder = attribute.unwrapped if hasattr(type(attribute), "unwrapped") else attribute
        for inner, value in getattr(holder, "__dict__", {}).items():
            candidates[f"{name}.{inner}"] = value
    return {name: value for name, value in candidates.items() if isinstance(value, _KINDS)}


def random_states(env: Any) -> dict[str, Any]:
    states = {}
    for name, each in _generators(env).items():
        is_new = isinstance(each, np.random.Generator)
        states[name] = each.bit_generator.state if is_new else each.get_state(legacy=False)
    return states


def set_random_states(env: Any, states: dict[str, Any]) -> None:
    generators = _generators(env)
    for name in generators.keys() & states.keys():
        if isinstance(generators[name], np.random.Generator):
            generators[name].bit_generator.state = states[name]
        else:
            generators[name].set_state(states[name])
