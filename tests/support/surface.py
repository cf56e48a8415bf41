"""The public surface, as one line for each thing that a program may rely on."""

import dataclasses
import inspect
import json
import re
import tomllib
import typing

import hookrl
from hookrl._cli.main import build_parser
from hookrl.core.config.options import leaf_keys
from hookrl.core.envs.training_envs import TrainingEnvs
from hookrl.core.hooks.checks import read_specs
from hookrl.core.spaces.agents import Agents
from hookrl.registry.discovery import find, installed
from hookrl.registry.hook_specs import EngineHooks
from support import BUILT_IN, ROOT

# Other names for the types of Python and TensorFlow.
ALIASES = {"hookrl.Outputs", "hookrl.Seed", "hookrl.Tensor"}
_BASES = {"Exception", "Mapping", "MutableMapping", "Distribution", *hookrl.__all__}


def public_objects(module=hookrl):
    """Each public name with its object, and then those of a class's members."""
    for name in module.__all__:
        thing = getattr(module, name)
        yield (path := f"{module.__name__}.{name}"), thing
        if inspect.ismodule(thing):
            yield from public_objects(thing)
        elif inspect.isclass(thing):
            yield from ((f"{path}.{member}", value) for member, value in _members(thing).items())


def _members(cls):
    members = {}
    for base in reversed([base for base in cls.__mro__ if base.__module__.startswith("hookrl")]):
        members |= dict.fromkeys(inspect.get_annotations(base), ...)
        members |= {name: getattr(cls, name, ...) for name in vars(base)}
    if issubclass(cls, hookrl.Config):  # Its keys have lines of their own.
        members = {name: value for name, value in members.items() if name not in cls._options}
    return {name: value for name, value in sorted(members.items()) if not name.startswith("_")}


def _arguments(path, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, each in enumerate(parameters):
        default = "" if each.default is each.empty else f"={each.default!r}"
        position = "" if each.kind is each.KEYWORD_ONLY else f" {place}"
        yield f"{path}({each.name}{default}) {each.kind.description}{position}"


def _python():
    for path, thing in public_objects():
        yield path
        if path in ALIASES:
            continue
        if inspect.isclass(thing) and not re.search(r"\.[A-Z]\w*\.", path):  # Not a member.
            public = [base.__name__ for base in thing.__mro__[1:] if base.__name__[0] != "_"]
            yield from (f"{path} inherits {name}" for name in public if name in _BASES)
            is_result = dataclasses.is_dataclass(thing) and thing is not hookrl.ViewRequirement
            if not (is_result or issubclass(thing, Exception)):
                yield from _arguments(path, thing)
        elif inspect.isfunction(thing):
            yield from _arguments(path, thing)


def _given():
    """Programs never import these classes, and yet use their members."""
    for path, cls in {"hookrl.Policy.agents": Agents, "hook argument envs": TrainingEnvs}.items():
        for name, member in _members(cls).items():
            yield f"{path}.{name}"
            if inspect.isfunction(member):
                yield from _arguments(f"{path}.{name}", member)


def _keys(owner, config):
    """What it inherits unchanged from a public config has its lines there."""
    bases = [base for base in config.__mro__[1:] if getattr(hookrl, base.__name__, None) is base]
    yield from (f"config {owner} has the keys of {base.__name__}" for base in bases)
    inherited = {key: value for base in bases[::-1] for key, value, _ in leaf_keys(base())}
    for key, value, option in leaf_keys(config()):
        if key not in inherited or inherited[key] != value:
            yield f"config {owner} {key} = {json.dumps(value)}"
        if typing.get_origin(option.annotation) is typing.Literal:
            yield from (f"choice {key} = {each}" for each in typing.get_args(option.annotation))


def _hooks(owner, specs):
    for name, spec in read_specs(specs).items():
        kind = "traced" if spec.rules.traced else "plain"
        yield f"hook {owner} {name}: {spec.rules.results}, {kind}"
        yield from (f"hook {owner} {name}({argument})" for argument in spec.arguments)


def _plugins():
    yield from _hooks("engine", EngineHooks)
    for name in hookrl.__all__:
        if name.endswith("Config"):
            yield from _keys(name, getattr(hookrl, name))
    for group, names in BUILT_IN.items():
        kind = group.removeprefix("hookrl.")[:-1]
        for name in names:
            plugin = find(kind, f"hookrl:{name}", installed(kind)).load()
            yield f"{group} {name}"
            yield from _keys(name, plugin.Config)
            yield from _hooks(name, getattr(plugin, "hookspecs", None) or object)


def _commands():
    for name, parser in build_parser()[1].items():
        for action in parser._actions:
            flag = action.option_strings[-1] if action.option_strings else action.dest.upper()
            need = "required" if action.required else f"default {action.default}"
            if flag != "--help":
                yield f"command {name} {flag}: {need}"
                yield from (f"command {name} {flag} {choice}" for choice in action.choices or ())


def surface():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = set(project["optional-dependencies"]) - {"dev"}
    lines = {*_python(), *_given(), *_plugins(), *_commands()}
    return lines | {f"extra {name}" for name in extras}
