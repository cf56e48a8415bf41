"""Resolves what a user gave to `Policy` into plugins, one complete config and a device."""

import dataclasses
import itertools
import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import tree
from gymnasium import spaces

from hookrl.core.base.errors import ConfigError, HookError, SpaceError, did_you_mean, warn
from hookrl.core.base.pickling import Pickled
from hookrl.core.config import limits
from hookrl.core.config.engine_keys import AlgorithmConfig
from hookrl.core.config.options import idle_keys, laid_over, merge, nest_dotted
from hookrl.core.envs.names import arguments_of
from hookrl.core.hooks.checks import is_callback, plugin_label, read_specs
from hookrl.core.hooks.plugins import Algorithm, Extension, lay_keys_over
from hookrl.core.ops import devices
from hookrl.core.parts.parts import HookRecord
from hookrl.core.replay.sources import Source
from hookrl.core.spaces.agents import Agents, has_spaces
from hookrl.core.spaces.padding import padded_space
from hookrl.core.spaces.reader import check_space
from hookrl.core.xla.variables import variables_of

# A guess at where a GPU's arithmetic outweighs its cost for each call, and the loss of fusing.
_LARGE_OBSERVATION, _MANY_WEIGHTS = 4096, 500_000


def check_algorithm(algorithm: type[Algorithm]) -> None:
    source, label = algorithm.source, algorithm.__name__
    if not (isinstance(source, type) and issubclass(source, Source)):
        raise HookError(
            f"{label} must say where its data comes from: source = hookrl.Replay, "
            "hookrl.Rollouts or another Source class."
        )
    if not issubclass(algorithm.Config, source.Config):
        raise HookError(
            f"{label} has the source {source.__name__}, so its Config must inherit from "
            f"hookrl.{source.Config.__name__}."
        )


def check_spaces(
    algorithm: type[Algorithm], name: str, observation_space: Any, action_space: Any, resolver: Any
) -> None:
    check_space(padded_space(observation_space), "observation_space")
    check_space(action_space, "action_space")
    accepted: tuple[type[spaces.Space[Any]], ...] = algorithm.action_spaces
    is_composite = not isinstance(action_space, spaces.Box | spaces.Discrete)
    if accepted and not (
        isinstance(action_space, accepted) or (is_composite and algorithm.composite_actions)
    ):
        fitting = ", ".join(resolver.algorithms_for(action_space)) or "none"
        raise SpaceError(
            f"{name} needs {' or '.join(kind.__name__ for kind in accepted)} actions, and the "
            f"action space is {action_space}. Installed algorithms that fit: {fitting}."
        )


def check_agents(agents: Any, observation_space: Any, action_space: Any) -> None:
    if not isinstance(agents, Agents):
        raise SpaceError(f"agents must come from hookrl.describe_agents(env), and is {agents!r}.")
    if not any(has_spaces(agents, each, observation_space, action_space) for each in agents):
        raise SpaceError(
            f"None of the agents {list(agents)} has the policy's spaces, {observation_space} and "
            f"{action_space}."
        )


def resolve_hooks(hooks: Any, resolver: Any) -> tuple[list[object], list[HookRecord]]:
    """Each hook as an object, with what a checkpoint records of it."""
    if isinstance(hooks, str) or not isinstance(hooks, Sequence):
        raise HookError(f"hooks must be a list: write hooks=[{plugin_label(hooks)}...].")
    plugins, records, specs = [], [], read_specs(resolver.engine_hooks)
    for hook in hooks:
        record = HookRecord(plugin_label(hook))
        if isinstance(hook, str):
            extension, name, distribution = resolver.extension(hook)
            hook, record = extension(), HookRecord(name, distribution)
        elif isinstance(hook, Extension):
            record = HookRecord(*resolver.origin_of(type(hook)) or (record.name,))
        plugins.append(hook)
        record = dataclasses.replace(record, is_callback=is_callback(hook, specs))
        records.append(
            dataclasses.replace(record, arguments=arguments_of(hook, record.is_callback))
        )
    return plugins, records


def pack_hooks(
    plugins: list[object], records: list[HookRecord], config: AlgorithmConfig
) -> list[HookRecord | Pickled]:
    """The hooks for runners: by name if installed, and else as they are before their `setup`."""
    pack: Any = Pickled.of if config.num_env_runners else lambda label, _: Pickled(label, None)
    return [
        record if record.distribution else pack(f"The hook {record.name}", plugin)
        for plugin, record in zip(plugins, records, strict=True)
    ]


def extension_key(plugin: object) -> str:
    """An extension's key under `extensions`."""
    return str(getattr(plugin, "name", plugin_label(plugin)))


def _over_defaults(algorithm: type[Algorithm], given: Any, plugins: list[object], both: Any) -> Any:
    """With those defaults that depend on the spaces, the extensions, or which keys are given."""
    if not isinstance(given, Mapping | None):
        return given
    usual = algorithm.Config()
    defaults = {key: usual[key] for key in usual.keys() & {"dataset_n_step"}}
    defaults = merge(defaults, nest_dotted(algorithm.defaults_for(*both)))
    for extension in (each for each in plugins if isinstance(each, Extension)):
        own = nest_dotted(extension.algorithm_defaults)
        defaults = merge(defaults, {key: own[key] for key in own if key in usual})
    return laid_over(defaults, given or {})


def resolve_config(
    algorithm: type[Algorithm], given: Any, plugins: list[object], both_spaces: tuple[Any, Any]
) -> AlgorithmConfig:
    """The config with a seed, and with every key of every extension, which also gets its own."""
    config = algorithm.Config(_over_defaults(algorithm, given, plugins, both_spaces))
    limits.check_config(config)
    extensions: dict[str, Extension] = {}
    for plugin in plugins:
        if isinstance(plugin, Extension):
            name = extension_key(plugin)
            if extensions.setdefault(name, plugin) is not plugin:
                raise HookError(f"The extension {name} is in hooks twice.")
    for name in config.extensions:
        if name not in extensions:
            raise ConfigError(
                f"extensions.{name} is set, but no extension of that name is in use. Add it with "
                f"hooks=[{name!r}] or --hook {name}.{did_you_mean(name, extensions)}",
                f"extensions.{name}",
            )
    resolved: dict[str, Mapping[str, Any]] = {}
    for name, extension in extensions.items():
        lay_keys_over(extension, config.extensions.get(name, {}), f"extensions.{name}")
        resolved[name] = extension.config.to_dict()
    idle = list(idle_keys(config))
    for name, extension in extensions.items():
        idle += idle_keys(extension.config, f"extensions.{name}.")
    for sentence in idle:
        warn(sentence)
    seed = secrets.randbits(31) if config.seed is None else config.seed
    return config.replace(seed=seed, extensions=resolved)


def device_for(config: AlgorithmConfig, observation_specs: Any, existing_model: Any) -> str | None:
    """`None` if there is nothing to choose from."""
    if not devices.has_gpu():
        if config.device == "gpu":
            warn("device is gpu, and TensorFlow finds none, so the policy runs on the CPU.")
        return None
    devices.let_gpu_memory_grow()
    if config.num_devices > 1:
        if config.device == "cpu":
            warn("device cpu has no effect with num_devices above 1, which takes the GPUs.")
        return devices.GPU
    if config.device in ("cpu", "gpu"):
        return devices.GPU if config.device == "gpu" else devices.CPU
    if weights := variables_of(existing_model):
        return devices.GPU if "GPU" in weights[0].handle.device else devices.CPU
    return devices.GPU if _is_large(config, observation_specs) else devices.CPU


def _is_large(config: AlgorithmConfig, observation_specs: Any) -> bool:
    model = config.model
    inputs = sum(math.prod(spec.shape) for spec in tree.flatten(observation_specs))
    widths = [inputs * model.framestack, *model.fcnet_hiddens]
    weights = sum(before * after for before, after in itertools.pairwise(widths))
    if model.use_lstm:
        weights += 4 * model.lstm_cell_size * (widths[-1] + model.lstm_cell_size)
    return inputs >= _LARGE_OBSERVATION or weights >= _MANY_WEIGHTS
