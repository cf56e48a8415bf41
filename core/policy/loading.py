"""Decides which saved values a policy keeps when it is loaded under changed keys.

A plugin's keys are unknown here, so what a key does is found by building the policy with it.
"""

import collections
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hookrl.core.base.errors import (
    CheckpointError,
    ConfigError,
    DataError,
    HookRLError,
    HookRLWarning,
    warn,
)
from hookrl.core.base.redacting import hidden_keys, without_secrets
from hookrl.core.base.text import parse_number
from hookrl.core.config.engine_keys import Edition
from hookrl.core.config.options import dotted, former_values, laid_over, merge, nest_dotted
from hookrl.core.hooks.plugins import Extension
from hookrl.core.ops.variables import assign_values, read_values
from hookrl.core.parts.build import building_as, excusing
from hookrl.core.parts.parts import HookRecord, Parts
from hookrl.core.parts.state import State
from hookrl.core.policy.assembly import extension_key, resolve_hooks
from hookrl.core.policy.policy import Policy, parts_of
from hookrl.core.policy.saving import sample_outputs
from hookrl.core.spaces.agents import agents_from_json
from hookrl.core.spaces.as_json import space_from_json
from hookrl.core.storage import upgrade

Values = dict[str, Any]


def restore_policy(
    folder: Path,
    manifest: Mapping[str, Any],
    values: dict[str, Any],
    hooks: Sequence[Any],
    resolver: Any,
    existing_model: Any = None,
    changes: Mapping[str, Any] | None = None,
) -> Policy:
    """The policy that a manifest describes, with its variables' `values` and changed keys."""
    if existing_model is None and manifest.get("existing_model"):
        existing_model = remake_model(manifest["existing_model"], hooks, resolver)
    if existing_model is None and "existing_model" in manifest:
        raise CheckpointError(
            f"{folder} holds the weights of an existing_model, but not the code that makes it. "
            "Pass it again: hookrl.load(path, existing_model=model), or the same to resume."
        )
    description = _without_unnamed_trackers(manifest, hooks, changes or {}, resolver)
    saved_config = _with_secrets(description["config"], hooks, changes or {})
    edition = upgrade.edition_of(manifest, values)

    given = [each for each in resolve_hooks(hooks, resolver)[1] if not each.is_callback]
    has_own_hooks = not _hook_names(given) - _saved_hook_names(manifest)

    def build(keys: Mapping[str, Any]) -> Policy:
        config = laid_over(saved_config, keys) if keys else saved_config
        with excusing(saved_config, faults=has_own_hooks):
            changed = {**description, "config": config}
            if config["model"].get("points_at") and "model.max_items" in dotted(keys):
                # There is an action for each element.
                space, most = description["action_space"], config["model"]["max_items"]
                changed["action_space"] = {**space, "n": max(space["n"], parse_number(most) or 0)}
            return rebuild(changed, edition, hooks, resolver, existing_model)

    changed = ChangedKeys(changes, build) if changes else None
    policy = build(changes or {})
    parts = parts_of(policy)
    parts.codecs.restore_statistics(manifest.get("wrapper_statistics", {}))
    state = parts.state
    values = upgrade.policy_arrays(manifest, values, state.others())
    values = state.completed(values, state.variables())
    overrides = changed.overrides(policy, values) if changed else {}
    replaced = _start_replaced_optimizers_afresh(state, values)
    if _hook_names(parts.provenance.hooks) - _saved_hook_names(manifest):
        # What a hook that is new here tracks starts afresh.
        values = {**read_values(state.variables()), **values}
    if description["hooks"] != manifest["hooks"]:
        left_out = {name for name in values if name.startswith("tracked/")} - {*state.variables()}
        values = {name: value for name, value in values.items() if name not in left_out}
    try:
        assign_values(state.variables(), values | overrides)
    except DataError as error:
        raise CheckpointError(f"{folder} does not fit the policy's hooks. {error}") from error
    if "model_outputs" in manifest and not _gives(parts, manifest["model_outputs"]):
        if not changes:
            raise CheckpointError(
                f"The model gives other outputs than the one that was saved in {folder}, so this "
                "would be another policy. Make it as it was made then, in its hook or as "
                "existing_model."
            )
        # This fails as above, unless the changed keys are the cause.
        restore_policy(folder, manifest, values, hooks, resolver, existing_model)
    for group in replaced:
        warn(f"{folder} was saved with other optimizer variables, so {group} starts afresh.")
    return policy


def _without_unnamed_trackers(
    manifest: Mapping[str, Any], hooks: Sequence[Any], changes: Mapping[str, Any], resolver: Any
) -> Mapping[str, Any]:
    """Nothing is sent anywhere on a folder's word."""
    named = {record.name for record in resolve_hooks(hooks, resolver)[1]}
    named.update(nest_dotted(changes).get("extensions") or ())
    kept, configs = [], dict(manifest["config"]["extensions"])
    for hook in manifest["hooks"]:
        if hook["distribution"] is not None and hook["name"] not in named:
            name = resolver.extension_name(hook["name"], hook["distribution"])
            if (extension := resolver.extension(name)[0]).sends_data:
                configs.pop(extension.name, None)
                continue
        kept.append(hook)
    return {**manifest, "hooks": kept, "config": {**manifest["config"], "extensions": configs}}


def _with_secrets(
    config: Mapping[str, Any], hooks: Sequence[Any], changes: Mapping[str, Any]
) -> Mapping[str, Any]:
    """Those that were not stored come from the changed keys, or from an extension's own."""
    given: dict[str, Any] = {}
    for hook in hooks:
        if isinstance(hook, Extension) and hasattr(hook, "config"):
            given |= dotted(hook.config.to_dict(), f"extensions.{extension_key(hook)}.")
    given |= dotted(changes)
    found = {key: given[key] for key in hidden_keys(dotted(config)) if given.get(key)}
    return merge(config, nest_dotted(found))


def _saved_hook_names(description: Mapping[str, Any]) -> collections.Counter[str]:
    return collections.Counter(hook["name"] for hook in description["hooks"])


def _hook_names(records: Sequence[HookRecord]) -> collections.Counter[str]:
    return collections.Counter(record.name for record in records)


def changed_arguments(policy: Policy, description: Mapping[str, Any]) -> list[str]:
    """A phrase for each argument of a hook that is another than was saved."""
    records, phrases = list(parts_of(policy).provenance.hooks), []
    for saved in (HookRecord(**hook) for hook in description["hooks"]):
        if record := next((each for each in records if each.name == saved.name), None):
            records.remove(record)
            for key, had in saved.arguments.items():
                if (has := record.arguments.get(key, had)) != had:
                    phrases.append(f"{saved.name} had {key}={had}, and now has {key}={has}")
    return phrases


def check_same_hooks(policy: Policy, description: Mapping[str, Any]) -> None:
    """For a run that goes on, which needs its callbacks too. Only trackers may come and go."""
    parts = parts_of(policy)
    records = zip(parts.provenance.hooks, parts.extensions, strict=True)
    had, has = _saved_hook_names(description), _hook_names(parts.provenance.hooks)
    if (has - had).keys() - {x.name for x, plugin in records if getattr(plugin, "sends_data", 0)}:
        raise CheckpointError(
            "A run is resumed with the hooks that it had. To add one, use hookrl.load and train "
            "into a new folder."
        )
    for hook in description["hooks"]:
        if (name := hook["name"]) not in had - has:
            continue
        if hook["distribution"] is None:
            raise _missing_hook(name)
        keys = without_secrets(description["config"]["extensions"].get(name, {}))
        keys = {key: value for key, value in keys.items() if value is not None}
        warn(
            f"The run logged to {name}{f' with {keys}' if keys else ''}. Nothing is sent on a "
            f"folder's word, so it goes on with its own logs only. To log there, name it again: "
            f"hooks=[{name!r}], or --hook {name}."
        )


def _start_replaced_optimizers_afresh(state: State, values: dict[str, Any]) -> list[str]:
    """Change `values` where an optimizer has other slots than were saved. Returns those groups."""
    replaced, known = [], state.variables()
    for group, variables in state.others().items():
        strays = [name for name in values if name.startswith(f"{group}/") and name not in known]
        found = variables.keys() & values.keys()
        if strays or 0 < len(found) < len(variables):
            for name in strays:
                del values[name]
            values.update(read_values(variables))
            replaced.append(group)
    return replaced


def _gives(parts: Parts, saved: list[float]) -> bool:
    outputs = sample_outputs(parts.networks)
    # Another machine rounds otherwise, and by the size of the largest numbers.
    tolerance = 1e-5 + 0.02 * np.abs(saved).max(initial=0.0)
    return len(outputs) == len(saved) and np.allclose(outputs, saved, rtol=0, atol=tolerance)


def rebuild(
    description: Mapping[str, Any],
    edition: Edition,
    hooks: Sequence[Any],
    resolver: Any,
    existing_model: Any = None,
) -> Policy:
    """A new policy as `describe_policy` gave it. `hooks` supplies those that are not installed."""
    plugins, records = resolve_hooks(hooks, resolver)
    given = list(zip(records, plugins, strict=True))
    ordered: list[Any] = []
    for saved in (HookRecord(**record) for record in description["hooks"]):
        match = next((pair for pair in given if pair[0].name == saved.name), None)
        if match is not None:
            given = [pair for pair in given if pair is not match]
            ordered.append(match[1])
        elif saved.distribution is not None:
            ordered.append(resolver.extension_name(saved.name, saved.distribution))
        elif not saved.is_callback:
            raise _missing_hook(saved.name)
    policy_class: type[Policy] = resolver.policy_class(**description["algorithm"])
    agents = description.get("agents")
    with building_as(edition):
        return policy_class(
            space_from_json(description["observation_space"]),
            space_from_json(description["action_space"]),
            {**former_values(policy_class.algorithm.Config), **description["config"]},
            hooks=ordered + [plugin for _, plugin in given],
            existing_model=existing_model,
            agents=agents and agents_from_json(agents),
        )


def _missing_hook(name: str) -> CheckpointError:
    return CheckpointError(
        f"The policy was saved with the hook {name}, which is not an installed extension. Pass it "
        f"again: hooks=[{name}()], or --hook file.py:{name}."
    )


def remake_model(origin: Mapping[str, Any], hooks: Sequence[Any], resolver: Any) -> Any:
    """A new model from the policy that `origin` describes. It takes its own among `hooks`."""
    wanted = {hook["name"] for hook in origin["hooks"]}
    given = zip(*resolve_hooks(hooks, resolver), strict=True)
    hooks = [plugin for plugin, record in given if record.name in wanted]
    # That policy only lends its model, so what it would leave untrained doesn't matter.
    quietly = warnings.catch_warnings(action="ignore", category=HookRLWarning)
    with quietly, excusing(origin["config"], faults=True):
        model = rebuild(origin, upgrade.edition_of(origin), hooks, resolver).model
    for weight, trainable in zip(model.weights, origin["trainable"], strict=False):
        weight.trainable = trainable
    return model


class ChangedKeys:
    """Decides which saved values a policy keeps when it is loaded under changed keys.

    A plugin's keys are unknown here, so `build(changes)` shows what they do, by making a policy.
    """

    def __init__(self, changes: Mapping[str, Any], build: Callable[[Mapping[str, Any]], Policy]):
        self._changes, self._build = dotted(changes), build
        # Another seed changes every first value, which would hide what the other keys do.
        self._seed = {"seed": self._changes.pop("seed")} if "seed" in self._changes else {}
        if self._seed.get("seed", 0) is None:
            raise ConfigError("To change the seed, give a number.", "seed")
        self._before = self._first_values({})

    def _first_values(self, changes: Mapping[str, Any]) -> Values:
        with warnings.catch_warnings(action="ignore"):
            return _values_of(self._build({**changes, **self._seed}))

    def overrides(self, policy: Policy, saved: Values) -> Values:
        """The new policy's values that win over the saved ones.

        Those are its optimizers' settings, and single numbers that training has left as they were.
        """
        after = _values_of(policy)
        if misfit := _misfit(self._before, after):
            keys = self._keys_that(lambda values: bool(_misfit(self._before, values)))
            raise ConfigError(
                f"{keys} cannot be changed in a saved policy: {misfit}. Make a new policy, and "
                "copy what fits with policy.warm_start, or train --init-from.",
                keys,
            )
        changed = _differing(self._before, after)
        settings = {name for name in changed if name.startswith("optimizers/")}
        if firsts := changed - settings:
            # A hook may draw a variable's first value without the policy's seed.
            firsts -= _differing(self._before, self._first_values({}))
        learnt = _differing(self._before, saved) | {name for name in after if after[name].ndim}
        if learnt := firsts & learnt:
            keys = self._keys_that(lambda values: bool(learnt & _differing(self._before, values)))
            warn(f"{keys} sets the first value of {min(learnt)}, which keeps its saved value here.")
        return {name: after[name] for name in settings | (firsts - learnt)}

    def _keys_that(self, is_to_blame: Callable[[Values], bool]) -> str:
        """Those that do something alone, or else all of them."""
        found = []
        for key, value in self._changes.items() if len(self._changes) > 1 else ():
            try:
                if is_to_blame(self._first_values({key: value})):
                    found.append(key)
            except HookRLError:
                continue  # It is valid only together with another.
        return " and ".join(found or self._changes)


def _values_of(policy: Policy) -> Values:
    return read_values(parts_of(policy).state.variables())


def _misfit(before: Values, after: Values) -> str | None:
    for name in {**before, **after}:
        if name not in after or name not in before:
            return f"the variable {name} would be {'new' if name in after else 'gone'}"
    for name in before:
        if before[name].shape != after[name].shape:
            return f"{name} would go from the shape {before[name].shape} to {after[name].shape}"
    return None


def _differing(before: Values, after: Values) -> set[str]:
    return {n for n in before.keys() & after.keys() if not np.array_equal(before[n], after[n])}
