"""Finds the config keys that a user has set, and that have no effect."""

import tomllib
from collections.abc import Iterator, Mapping
from typing import Any

from hookrl.core.base.errors import ConfigError
from hookrl.core.config.engine_keys import ReplayConfig, RolloutConfig, TargetConfig
from hookrl.core.config.options import Config, Option, dotted, options_of
from hookrl.core.config.values import Schedule
from hookrl.core.hooks.code import names_in
from hookrl.core.models.catalog import CatalogModel
from hookrl.core.parts.networks import ENCODER_KEYS
from hookrl.core.parts.parts import Parts
from hookrl.core.xla.variables import variables_of

# `needless_keys` speaks for these.
_OF_ANY_MODEL = (
    *("model.max_seq_len", "model.share_encoder"),
    *("model.max_items", "model.max_edges", "model.points_at", "model.bypass_memory"),
)
_OF_ELEMENTS = ("max_items", "max_edges", "element_size", "element_layers")


def needless_keys(parts: Parts) -> Iterator[str]:
    """A sentence for each key that has nothing to work on in this model or these observations."""
    config = parts.config
    defaults = type(config)()
    is_recurrent = bool(parts.networks.initial_state())
    if not is_recurrent and config.model.max_seq_len != defaults.model.max_seq_len:
        yield "model.max_seq_len has no effect without a recurrent model."
    for key in () if parts.codecs.observations.varies else _OF_ELEMENTS:
        if config.model[key] != defaults.model[key]:
            yield f"model.{key} has no effect without a Sequence, a Graph or a Text to observe."
    if config.model.share_encoder and not variables_of(parts.networks.shared_encoder):
        yield (
            "model.share_encoder has no effect without critics, and an encoder that has weights, "
            "as that of an image has. A value function shares its layers by vf_share_layers."
        )
    statistics = parts.networks.units.columns.get("obs")
    is_own = not isinstance(parts.networks.model, CatalogModel)
    is_served = statistics and (statistics.for_own_models if is_own else statistics.leaves)
    if config.observation_filter == "MeanStdFilter" and not (is_served or parts.findings.doubts):
        spared = ", but for your own model neither bytes nor one from 0 to 1" if is_own else ""
        yield (
            f"observation_filter has no effect on {parts.codecs.observation_space}: it "
            f"standardises a Box{spared}."
        )


def replaced_keys(parts: Parts, inherited: Mapping[str, Any]) -> Iterator[tuple[str, bool]]:
    """A sentence for each hook that leaves keys of the user's unread, and whether it is traced."""
    config, by_hook = parts.config, dict[str, list[str]]()
    for key, hook in _replacing_hooks(parts).items():
        is_unread = key not in parts.networks.key_reads.keys and _asks_for_something(config, key)
        if is_unread and not any(_is_from(each, config, key) for each in _bases(parts, inherited)):
            by_hook.setdefault(hook, []).append(key)
    for hook, keys in by_hook.items():
        has, it = ("has", "it") if len(keys) == 1 else ("have", "them")
        builds = ", or make the model with policy.build_model" if hook == "make_model" else ""
        sentence = (
            f"{' and '.join(keys)} {has} no effect, as {parts.hooks.blame(hook)} takes the place "
            f"of what reads {it}. Leave {it} out, or read {it} from policy.config in the hook"
            f"{builds}."
        )
        yield sentence, parts.hooks.specs[hook].rules.traced


def _asks_for_something(config: Config, key: str) -> bool:
    """One that turns a thing off is obeyed by a hook that lacks that thing."""
    if not _is_changed(config, key) or _value(config, key) in (False, None, ()):
        return False
    switch = _option(config, key).needs
    return switch is None or _is_changed(config, key.removesuffix(key.split(".")[-1]) + switch)


def _replacing_hooks(parts: Parts) -> dict[str, str]:
    """By key, the hook that has taken the place of the code which is there to read it."""
    config, hooks, found = parts.config, parts.hooks, dict[str, str]()
    engines = {*ReplayConfig(), *RolloutConfig(), *TargetConfig()}
    # `hookrl tune` sets its keys whatever the hooks are.
    own = set(config) - engines - set(parts.algorithm.search_space)
    # One that is checked against others, as a number of quantiles is, may describe the new part.
    own -= set(type(config).validate.__code__.co_names)
    for hook in hooks.specs:
        for each in hooks.shadowed(hook):
            if each.plugin is parts.algorithm:
                found |= dict.fromkeys(sorted(own & names_in(each)), hook)
    if "make_model" in hooks.called:  # An existing_model may well have come from these keys.
        keys = [f"model.{name}" for name in config.model]
        found |= {key: "make_model" for key in keys if key not in _OF_ANY_MODEL}
        if "make_encoder" in hooks.called:
            found |= dict.fromkeys(ENCODER_KEYS, "make_encoder")
        if parts.networks.initial_state():
            del found["model.use_lstm"]
    if not parts.exploration.is_used:
        keys = [f"exploration_config.{name}" for name in config.exploration_config]
        found |= dict.fromkeys(keys, "action_sampler_fn")
    return found


def _bases(parts: Parts, inherited: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """What the config was laid over. A preset comes as a plain dict, so it is known by its keys."""
    yield dotted(inherited)
    config, file = parts.config, parts.algorithm.presets
    for table in tomllib.loads(file.read_text("utf-8")).values() if file else ():
        preset = dotted(table.get("config", {}))
        shared = sum(_is_changed(config, key) or _is_from(preset, config, key) for key in preset)
        if 2 * shared > len(preset):
            yield preset


def _is_from(base: Mapping[str, Any], config: Config, key: str) -> bool:
    value = _value(config, key)
    if isinstance(value, Schedule):  # It may have been stretched, or written as a table.
        return any(f"{name}.".startswith(f"{key}.") for name in base)
    if key not in base or value is None:
        return False
    try:
        return bool(_option(config, key).parse(base[key], key) == value)
    except ConfigError:
        return False


def _option(config: Config, key: str) -> Option:
    section, _, name = key.rpartition(".")
    return options_of(_value(config, section) if section else config)[name]


def _is_changed(config: Config, key: str) -> bool:
    return bool(_value(config, key) != _value(type(config)(), key))


def _value(config: Any, key: str) -> Any:
    for name in key.split("."):
        config = config.get(name) if isinstance(config, Config) else None
    return config
