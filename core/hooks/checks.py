"""Refuses every way of writing a hook that pluggy would accept and then ignore."""

import dataclasses
import inspect
from collections.abc import Container, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from hookrl.core.base.errors import HookError, PluginError, did_you_mean
from hookrl.core.hooks.plugins import HOOK_API_VERSION, PROJECT, Algorithm, Extension, Rules


@dataclasses.dataclass(frozen=True)
class Spec:
    """A hook's rules and every argument that it offers. A call may leave out the `defaults`."""

    rules: Rules
    arguments: tuple[str, ...]
    doc: str
    defaults: Mapping[str, Any]


def read_specs(namespace: type) -> dict[str, Spec]:
    """The hooks that a class of specs declares, in order."""
    specs = {}
    for base in reversed(namespace.__mro__):
        for name, function in vars(base).items():
            if isinstance(getattr(function, "rules", None), Rules):
                rules = function.rules
                if name in vars(base).get("plain_hooks", ()):
                    rules = dataclasses.replace(rules, traced=False)
                parameters = inspect.signature(function).parameters
                own = list(parameters)[1:]
                common = ["policy", "seed"] if rules.traced else ["policy"]
                arguments = tuple(dict.fromkeys(own + common))
                specs[name] = Spec(
                    rules,
                    arguments,
                    inspect.getdoc(function) or "",
                    {n: p.default for n, p in parameters.items() if p.default is not p.empty},
                )
    return specs


def specs_for(engine_hooks: type, algorithm: type[Algorithm]) -> dict[str, Spec]:
    """The hooks that an algorithm adds, and the engine's."""
    own, engines = read_specs(algorithm.hookspecs or object), read_specs(engine_hooks)
    for name in own.keys() & engines.keys():
        raise HookError(
            f"{algorithm.__name__}.hookspecs declares {name}, which is one of hookrl's own hooks. "
            "Give it another name."
        )
    return own | engines


def plugin_label(plugin: object) -> str:
    """What errors and checkpoints call a plugin."""
    return plugin.__name__ if isinstance(plugin, ModuleType | type) else type(plugin).__name__


def check_api_version(plugin: object) -> None:
    """Refuse a plugin that was written for later hooks than these."""
    needed = getattr(plugin, "hook_api_version", HOOK_API_VERSION)
    if needed > HOOK_API_VERSION:
        raise PluginError(
            f"{plugin_label(plugin)} needs a newer hookrl: it was written for hook API version "
            f"{needed}, and this is version {HOOK_API_VERSION}. Run: pip install --upgrade hookrl"
        )


def check_plugin(plugin: object, specs: Mapping[str, Spec], algorithm: str) -> None:
    """Raise an error that names the class and the method unless every hook would be called."""
    label = plugin_label(plugin)
    if inspect.isclass(plugin):
        raise HookError(f"{label} is a class, and hooks takes instances: write {label}().")
    if inspect.isroutine(plugin):
        raise HookError(
            f"{plugin.__name__} is a function, and hooks takes objects or modules: "
            "make it a @hookimpl method of a class, and pass an instance."
        )
    check_api_version(plugin)
    found = False
    for name in dir(plugin):
        member = inspect.getattr_static(plugin, name, None)
        member = getattr(member, "__func__", member) if not _is_tf_function(member) else member
        where = f"{label}.{name}"
        options = _options(member)
        if _is_tf_function(member) and (options or name in specs):
            raise HookError(
                f"{where} is a tf.function. Remove that decorator and keep @hookimpl: "
                "the engine traces and compiles hooks itself."
            )
        if options is not None:
            hook = options.get("specname") or name
            if hook not in specs:
                raise HookError(
                    f"{where} is marked @hookimpl, but the algorithm {algorithm} has no such hook."
                    + did_you_mean(hook, specs)
                )
            _check_options(where, member, options)
            _check_signature(where, getattr(plugin, name), hook, specs[hook])
            found = True
        elif name in specs and inspect.isfunction(member) and _is_own(plugin, member):
            raise HookError(
                f"{where} has the name of a hook but would never be called. "
                "Put @hookimpl above it (an override needs it again), or rename it."
            )
    if not found:
        raise HookError(f"{label} has no hooks. Put @hookimpl above each method that is one.")


def is_callback(plugin: object, specs: Mapping[str, Spec]) -> bool:
    """Whether all its hooks are those that `train` calls at its reports, and it has no keys."""
    hooks = set()
    for name in dir(plugin):
        member = inspect.getattr_static(plugin, name, None)
        if (options := _options(getattr(member, "__func__", member))) is not None:
            hooks.add(options.get("specname") or name)
    callbacks = {name for name, spec in specs.items() if spec.rules.is_callback}
    return hooks <= callbacks and not isinstance(plugin, Extension)


def ignored_attributes(plugin: object, used: Container[str]) -> list[str]:
    """A sentence for each setting of an algorithm on another plugin, unless that has `used` it."""
    kinds: dict[str, Any] = {
        "source": type,
        "needs_dataset": bool,
        "target_network": bool,
        "action_spaces": tuple,
        "continuous_distribution": type,
        "hookspecs": type,
        "presets": Path,
    }
    return [
        f"{plugin_label(plugin)}.{name} has no effect, as only an algorithm's is read. Set it on "
        "a subclass of hookrl.get_policy(name).algorithm."
        for name, kind in kinds.items()
        if isinstance(value := inspect.getattr_static(plugin, name, None), kind)
        and value is not getattr(Algorithm, name)
        and name not in used
    ]


def _is_tf_function(member: object) -> bool:
    return not inspect.isclass(member) and hasattr(type(member), "get_concrete_function")


def _is_own(plugin: object, function: Any) -> bool:
    return not isinstance(plugin, ModuleType) or function.__module__ == plugin.__name__


def _options(member: object) -> dict[str, Any] | None:
    if not (inspect.isfunction(member) or _is_tf_function(member)):
        return None
    options = getattr(member, f"{PROJECT}_impl", None)
    return options if isinstance(options, dict) else None


def _check_options(where: str, function: Any, options: Mapping[str, Any]) -> None:
    for flag in ("tryfirst", "trylast"):
        if options.get(flag):
            raise HookError(
                f"{where} sets {flag}, which would break the precedence of hooks. Write plain "
                "@hookimpl, and order the hooks list instead: the last one goes first."
            )
    if options.get("hookwrapper"):
        raise HookError(f"{where} is an old-style wrapper. Write @hookimpl(wrapper=True).")
    if options.get("optionalhook"):
        raise HookError(f"{where} sets optionalhook, so it might never run. Write plain @hookimpl.")
    yields = inspect.isgeneratorfunction(function)
    if yields and not options.get("wrapper"):
        raise HookError(f"{where} yields, so it must be marked @hookimpl(wrapper=True).")
    if options.get("wrapper") and not yields:
        raise HookError(
            f"{where} is marked as a wrapper but never yields. Write `result = yield`, "
            "then return the result."
        )
    if inspect.iscoroutinefunction(function):
        raise HookError(f"{where} is async and would never be awaited. Write a plain def.")


def _check_signature(where: str, function: Any, hook: str, spec: Spec) -> None:
    offered = f"Name only the arguments that you want, as plain ones: {', '.join(spec.arguments)}."
    if inspect.ismethod(function):
        first = next(iter(inspect.signature(function.__func__).parameters), None)
        if first is None or first in spec.arguments:
            raise HookError(f"{where} lacks self. Write def {hook}(self, ...).")
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            raise HookError(f"{where} takes {parameter}, which would stay empty. {offered}")
        if name not in spec.arguments:
            raise HookError(
                f"{where} asks for {name}, which {hook} doesn't offer."
                + did_you_mean(name, spec.arguments)
            )
        if parameter.kind is parameter.KEYWORD_ONLY:
            raise HookError(f"{where} takes {name} by keyword only: remove the *. {offered}")
        if parameter.default is not parameter.empty:
            raise HookError(f"{where} gives {name} a default, which would always be used: drop it.")
