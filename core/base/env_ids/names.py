"""Names an environment in words, so that runs in different ones can be told apart.

A name is only ever compared and shown. It is the same in every process.
"""

import contextlib
import functools
import inspect
import zlib
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import gymnasium as gym
import numpy as np

from hookrl.core.base.env_ids.ids import TENSOR_PREFIX, record_env
from hookrl.core.base.env_ids.pettingzoo_ids import has_agents
from hookrl.core.base.user_code import Call, names_file

_DEEPEST, _LONGEST = 4, 160
# Runs that differ only in these are in the same environment.
_NO_SETTINGS = ("seed", "render_mode")


def name_env(env: Any, made: Any = None) -> str:
    """The name of an id, an object or a factory. `made` is a copy from the factory, if any."""
    if record := record_env(env):
        return name_record(record)
    for each in (env, made):
        if isinstance(each, gym.Env) and (record := record_spec(each.spec)):
            return name_record(record)
        if has_agents(each):
            return _shortened(f"{each.unwrapped} with {len(each.possible_agents)} agents")
    return _shortened(_name(env, _DEEPEST) or type(env).__name__)


def name_record(record: Mapping[str, Any]) -> str:
    """The id, with the keywords that differ from its own, and any wrappers."""
    env_id = record["id"].rpartition(":")[2]
    if names_file(record["id"]):
        env_id = PurePath(record["id"]).name
    spec = gym.registry.get(env_id.removeprefix(TENSOR_PREFIX))
    usual = {**spec.kwargs, "max_episode_steps": spec.max_episode_steps} if spec else {}
    parts = [_call(env_id, (), _differing(record["keywords"], usual), _DEEPEST)]
    for wrapper in map(Call.parse, record.get("wrappers", ())):
        name = wrapper.target.rpartition(":")[2]
        parts.append(_call(name, wrapper.arguments, wrapper.keywords, _DEEPEST))
    return _shortened(" in ".join(parts))


def _shortened(name: str) -> str:
    if len(name) <= _LONGEST:
        return name
    return f"{name[:_LONGEST]}… #{zlib.crc32(name.encode(errors='replace')):08x}"


def record_spec(spec: Any) -> dict[str, Any] | None:
    """The id and keywords from which `gym.make` gives what a spec describes, if there are any."""
    if spec is None or spec.id not in gym.registry or spec.additional_wrappers:
        return None
    usual = gym.registry[spec.id]
    keywords = _differing(spec.kwargs, usual.kwargs)
    if spec.max_episode_steps != usual.max_episode_steps:
        keywords["max_episode_steps"] = spec.max_episode_steps or -1  # -1 turns the limit off.
    return {"id": spec.id, "keywords": keywords}


def _differing(given: Mapping[str, Any], usual: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in given.items() if k not in usual or repr(usual[k]) != repr(v)}


def _name(thing: Any, depth: int) -> str | None:
    """`None` for a value that may change as the program runs, or that has no name."""
    if thing is None or isinstance(thing, str | int | float):
        return repr(thing)
    if inspect.isclass(thing):
        return thing.__name__
    if depth <= 0:
        return None
    if isinstance(thing, tuple):
        return f"({', '.join(str(_name(item, depth - 1)) for item in thing)})"
    if isinstance(thing, functools.partial):
        return _call(str(_name(thing.func, depth)), thing.args, thing.keywords, depth - 1)
    if inspect.ismethod(thing):
        return f"{_object(thing.__self__, depth - 1)}.{thing.__name__}"
    if inspect.isfunction(thing):
        return _function(thing, depth - 1)
    is_env = isinstance(thing, gym.Env | gym.vector.VectorEnv)
    return _object(thing, depth) if is_env or depth == _DEEPEST else None


def _call(name: str, arguments: Any, keywords: Mapping[str, Any], depth: int) -> str:
    """Arguments are settings, so here a list or a dict counts too."""

    def setting(value: Any) -> str:
        if isinstance(value, Mapping):
            return _call("dict", (), value, depth - 1) if depth > 0 else "dict"
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return f"array #{zlib.crc32(value.tobytes()):08x}"
        value = value.item() if isinstance(value, np.generic) else value
        value = tuple(value) if isinstance(value, list) else value
        return _name(value, depth) or type(value).__name__

    parts = [setting(argument) for argument in arguments]
    keys = [key for key in sorted(keywords, key=str) if key not in _NO_SETTINGS]
    parts += [f"{key}={setting(keywords[key])}" for key in keys]
    return f"{name}({', '.join(parts)})" if parts else name


def _function(function: Any, depth: int) -> str:
    """Its name, or for a lambda its words, with the plain values that it takes from outside."""
    code, outside = function.__code__, {}
    with contextlib.suppress(ValueError):  # A variable that is not set yet.
        found = inspect.getclosurevars(function)
        outside = {**found.globals, **found.nonlocals}
    outside |= _defaults(function)
    values = {key: _name(outside[key], depth) for key in sorted(outside) if key not in _NO_SETTINGS}
    parts = [f"{name}={value}" for name, value in values.items() if value not in (None, name)]
    if function.__name__ == "<lambda>":
        constants = [_name(each, depth) for each in code.co_consts if each is not None]
        parts = [*code.co_names, *filter(None, constants), *parts]
    name = function.__name__.strip("<>")
    return f"{name}({', '.join(parts)})" if parts else name


def _object(thing: Any, depth: int) -> str:
    """Its class, with those arguments of its constructor that it keeps under their own names."""
    if isinstance(thing, gym.vector.SyncVectorEnv):
        return name_env(thing.envs[0])
    kept, defaults = getattr(thing, "__dict__", {}), _defaults(type(thing))
    keywords = {name: kept[name] for name in _parameters(type(thing)) if name in kept}
    keywords = {k: v for k, v in _differing(keywords, defaults).items() if _name(v, depth - 1)}
    return _call(type(thing).__name__, (), keywords, depth - 1)


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # Built-in classes have no signature.
        return {}


def _defaults(function: Any) -> dict[str, Any]:
    return {n: p.default for n, p in _parameters(function).items() if p.default is not p.empty}
