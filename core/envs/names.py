"""Names an environment and a hook's arguments, so that runs with others can be told apart.

A name shows only what the user gave as an id's keywords and wrappers, less any secrets. Whatever
else sets an environment apart, such as the variables that its function reads, goes into a short
digest, and secrets stay out of that too. Both are the same in every process.
"""

import contextlib
import dis
import functools
import inspect
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import tree

from hookrl.core.base.redacting import HIDDEN, is_plain, is_secret, without_secrets
from hookrl.core.base.user_code import Call, names_file
from hookrl.core.envs.ids import TENSOR_PREFIX, has_agents, record_env, storable

_DEEPEST, _LONGEST = 4, 160
# Runs that differ only in these are in the same environment.
_NO_SETTINGS = ("seed", "render_mode")
_CLASS = "class"
# The attribute of a hook that has its constructor's arguments, where those are known for sure.
GIVEN_ARGUMENTS = "_hookrl_arguments"
# With any other name in it, such as that of a clock, an attribute may be another one each time.
_CONVERSIONS = (
    *("float", "int", "bool", "list", "tuple", "abs", "math", "log", "exp", "sqrt"),
    *("np", "array", "asarray", "float32", "tf", "constant", "convert_to_tensor", "cast"),
)
# Long, with letters and digits, and no environment's id.
_LIKE_A_KEY = re.compile(r"(?=.*\d)(?=([^A-Za-z]*[A-Za-z]){4})\S{13,}(?<!-v\d)")

# A digest for each thing that is known of an environment, which depends on how it was given.
Traits = dict[str, str]


class Identity(NamedTuple):
    name: str
    traits: Traits


def identify(env: Any, made: Any = None) -> Identity:
    """For an id, an object or a factory. `made` is a copy from the factory, if there is one."""
    made = env.envs[0] if isinstance(env, gym.vector.SyncVectorEnv) else made
    made = env if isinstance(env, gym.Env) or has_agents(env) else made
    is_made = isinstance(made, gym.Env) or has_agents(made)
    traits = {_CLASS: _digest(type(made.unwrapped).__name__)} if is_made else {}
    if record := storable(record_env(env)):
        return Identity(name_record(record), traits | traits_of_record(record))
    if isinstance(made, gym.Env) and (record := storable(record_spec(made.spec))):
        # A secret of the factory's may have become a keyword of any name.
        keys = [x for k, x in _outside(env).items() if isinstance(x, str) and is_secret(k, x)]
        keywords = record["keywords"].items()
        record["keywords"] = {k: x for k, x in keywords if not any(y in str(x) for y in keys)}
        name = name_record(record)
        if made is not env and re.search("['\"]", name):  # A factory may take text from anywhere.
            name = f"{record['id']} #{_digest(name)}"
        return Identity(name, traits | traits_of_record(record))
    if has_agents(made):
        game = getattr(made, "metadata", {}).get("name", type(made.unwrapped).__name__)
        name = _shortened(f"{game} with {len(made.possible_agents)} agents")
        return Identity(name, traits | {"agents": _digest(len(made.possible_agents))})
    words = _name(env, _DEEPEST) or type(env).__name__
    kind = "lambda" if words.partition("(")[0] == "lambda" else type(env).__name__
    return Identity(_label(words), traits | {f"given as {kind}": _digest(words)})


def traits_of_record(record: Mapping[str, Any]) -> Traits:
    """A file may move, and a tensor twin stands for its original."""
    is_file = names_file(record["id"])
    env_id = record["id"].rpartition(":")[2].removeprefix(TENSOR_PREFIX)
    words = name_record({"id": env_id, "keywords": record["keywords"]})
    wrappers = name_record({**record, "id": "", "keywords": {}})
    return {"file" if is_file else "id": _digest(words), "wrappers": _digest(wrappers)}


def certainly_differ(one: Traits, other: Traits) -> bool:
    return any(one[key] != other[key] for key in one.keys() & other.keys())


def certainly_same(one: Traits, other: Traits) -> bool:
    telling = (one.keys() & other.keys()) - {_CLASS, "wrappers"}
    return bool(telling) and not certainly_differ(one, other)


def without_values(name: str) -> str:
    """For a name from a release whose names spelt out all that a factory could reach."""
    is_id = re.fullmatch(r"[\w/.-]+-v\d+\((\w+=[\w.-]+(, )?)*\)", name)
    return name if is_id and without_secrets(name) == name else _label(without_secrets(name))


def _label(words: str) -> str:
    head, bracket, _ = words.partition("(")
    return f"{head} #{_digest(words)}" if bracket else head


def _digest(words: object) -> str:
    """Too short to confirm a guess at what it was made from."""
    return f"{zlib.crc32(str(words).encode(errors='replace')) >> 8:06x}"


def name_record(record: Mapping[str, Any]) -> str:
    """The id, with the keywords that differ from its own, and any wrappers."""
    env_id = record["id"].rpartition(":")[2]
    if names_file(record["id"]):
        env_id = PurePath(record["id"]).name
    spec = gym.registry.get(env_id.removeprefix(TENSOR_PREFIX))
    usual = {**spec.kwargs, "max_episode_steps": spec.max_episode_steps} if spec else {}
    parts = [_call(env_id, (), _differing(record["keywords"], usual), _DEEPEST, shown=True)]
    for wrapper in map(Call.parse, record.get("wrappers", ())):
        name = wrapper.target.rpartition(":")[2]
        parts.append(_call(name, wrapper.arguments, wrapper.keywords, _DEEPEST, shown=True))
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


def _found_text(text: str) -> str:
    """Text in the user's code may be a key under any name, and a file may move."""
    text = without_secrets(text)
    if file := re.search(r"[^/\\]+\.[a-z]\w{1,7}$", text):
        return repr(file[0])
    return repr(HIDDEN if _LIKE_A_KEY.fullmatch(text) else text)


def _name(thing: Any, depth: int, shown: bool = False) -> str | None:
    """`None` for a value that may change as the program runs, or that has no name.

    Unless it is `shown`, the result is fit only for a digest.
    """
    if isinstance(thing, str):
        return repr(thing) if shown else _found_text(thing)
    if thing is None or isinstance(thing, int | float):
        return repr(thing)
    if inspect.isclass(thing):
        return thing.__name__
    if depth <= 0:
        return None
    if isinstance(thing, tuple):
        return f"({', '.join(str(_name(item, depth - 1, shown)) for item in thing)})"
    if shown:
        return (words := _name(thing, depth)) and _label(words)
    if isinstance(thing, functools.partial):
        return _call(str(_name(thing.func, depth)), thing.args, thing.keywords, depth - 1)
    if inspect.ismethod(thing):
        return f"{_object(thing.__self__, depth - 1)}.{thing.__name__}"
    if inspect.isfunction(thing):
        return _function(thing, depth - 1)
    is_env = isinstance(thing, gym.Env | gym.vector.VectorEnv)
    return _object(thing, depth) if is_env or depth == _DEEPEST else None


def _call(
    name: str, arguments: Any, keywords: Mapping[str, Any], depth: int, shown: bool = False
) -> str:
    """Arguments are settings, so here a list or a dict counts too."""

    def setting(value: Any) -> str:
        if isinstance(value, Mapping):
            return _call("dict", (), value, depth - 1, shown) if depth > 0 else "dict"
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return f"array #{zlib.crc32(value.tobytes()):08x}"
        value = value.item() if isinstance(value, np.generic) else value
        value = tuple(value) if isinstance(value, list) else value
        return _name(value, depth, shown) or type(value).__name__

    parts = [setting(argument) for argument in arguments]
    keys = [key for key in sorted(keywords, key=str) if _is_setting(key, keywords[key])]
    parts += [f"{key}={setting(keywords[key])}" for key in keys]
    return f"{name}({', '.join(parts)})" if parts else name


def _is_setting(name: Any, value: Any) -> bool:
    return name not in _NO_SETTINGS and not is_secret(name, value)


def _outside(function: Any) -> dict[str, Any]:
    """The variables that a function only reads, and its defaults."""
    if not inspect.isfunction(function):
        return {}
    outside: dict[str, Any] = {}
    with contextlib.suppress(ValueError):  # A variable that is not set yet.
        found = inspect.getclosurevars(function)
        outside = {**found.globals, **found.nonlocals}
    for step in dis.get_instructions(function):
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF"):  # Such as a count of its calls.
            outside.pop(step.argval, None)
    return outside | _defaults(function)


def _function(function: Any, depth: int) -> str:
    """Its name, or for a lambda its words, with the plain values that it takes from outside."""
    code, outside = function.__code__, _outside(function)
    keys = [key for key in sorted(outside) if _is_setting(key, outside[key])]
    values = {key: _name(outside[key], depth) for key in keys}
    parts = [f"{name}={value}" for name, value in values.items() if value not in (None, name)]
    if function.__name__ == "<lambda>":
        constants = [_name(each, depth) for each in code.co_consts if each is not None]
        parts = [*code.co_names, *filter(None, constants), *parts]
    name = function.__name__.strip("<>")
    return f"{name}({', '.join(parts)})" if parts else name


def _object(thing: Any, depth: int) -> str:
    """Its class, with those arguments of its constructor that it keeps under their own names."""
    if isinstance(thing, gym.vector.SyncVectorEnv):
        return identify(thing.envs[0]).name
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


def arguments_of(plugin: object, is_callback: bool) -> dict[str, str]:
    """What a hook was made with, as far as its attributes tell, as text that may be stored.

    One that its methods change is no argument. A callback's text is mostly a place to write to.
    """
    kept, parameters = getattr(plugin, "__dict__", {}), _parameters(type(plugin))
    if inspect.ismodule(plugin) or not (parameters or GIVEN_ARGUMENTS in kept):
        return {}
    derived, changed = set[str](), set[str]()
    for name, member in (x for base in type(plugin).__mro__ for x in vars(base).items()):
        for attribute, words in _assignments(member) if inspect.isfunction(member) else ():
            if name not in ("__init__", "__post_init__"):
                changed.add(attribute)
            elif words & parameters.keys() and words <= {"self", *parameters, *_CONVERSIONS}:
                derived.add(attribute)
    names = {name for name in kept if name.lstrip("_") in parameters or name in derived} - changed
    values = kept.get(GIVEN_ARGUMENTS, {name.lstrip("_"): kept[name] for name in sorted(names)})
    found = {
        name: argument_text(x, is_callback) for name, x in values.items() if _is_setting(name, x)
    }
    return {name: text for name, text in found.items() if text is not None}


def _assignments(function: Any) -> Iterator[tuple[str, set[str]]]:
    """Each attribute that it sets, with the names in that statement."""
    words = set[str]()
    for step in dis.get_instructions(function):
        if step.opname == "STORE_ATTR":
            yield step.argval, words
            words = set()
        elif step.opname.startswith("LOAD_") and step.opname != "LOAD_CONST":
            words = words | {x for x in tree.flatten(step.argval) if isinstance(x, str)}
        if step.opname.startswith("POP_") or step.opname == "STORE_FAST":
            words = set()


def argument_text(value: Any, only_numbers: bool = False) -> str | None:
    if hasattr(value, "numpy") and not hasattr(value, "assign"):  # A tensor, and no variable.
        value = np.asarray(value)[()]
    value = float(str(value)) if isinstance(value, np.floating) else value
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str | PurePath):
        text = _found_text(str(value))
        return None if only_numbers else text if is_plain(str(value)) else f"#{_digest(text)}"
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return repr(int(value))
    if value is None or isinstance(value, int | float):
        return repr(value)
    if only_numbers:
        return None
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return f"#{_digest(value.tobytes())}"
    if inspect.isfunction(value) or inspect.isclass(value):
        return _label(_name(value, _DEEPEST) or "")
    if isinstance(value, list | tuple | dict) and value:
        items = without_secrets(value).items() if isinstance(value, dict) else value
        parts = [argument_text(item, only_numbers) for item in items]
        return None if None in parts else _shortened(f"[{', '.join(map(str, parts))}]")
    return None
