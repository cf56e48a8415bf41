"""Builds a policy again from a checkpoint. Nothing that a checkpoint names is ever imported."""

import collections
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hookrl.core.agent.build import building_as, excusing
from hookrl.core.agent.parts import Agent
from hookrl.core.agent.state import State
from hookrl.core.base import upgrade
from hookrl.core.base.errors import CheckpointError, DataError, HookRLWarning, warn
from hookrl.core.base.redacting import hidden_keys, without_secrets
from hookrl.core.config.options import dotted, former_values, laid_over, merge, nest_dotted
from hookrl.core.hooks.plugins import Extension
from hookrl.core.ops.values import assign_values, read_values
from hookrl.core.policy.assembly import extension_key, resolve_hooks
from hookrl.core.policy.model_origins import sample_outputs
from hookrl.core.policy.policy import Policy, internals_of
from hookrl.core.policy.provenance import HookRecord
from hookrl.core.policy.restoring.changed_keys import ChangedKeys
from hookrl.core.spaces.agents import agents_from_json
from hookrl.core.spaces.as_json import space_from_json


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
            return rebuild(changed, edition, hooks, resolver, existing_model)

    changed = ChangedKeys(changes, build) if changes else None
    policy = build(changes or {})
    internals = internals_of(policy)
    internals.agent.codecs.restore_statistics(manifest.get("wrapper_statistics", {}))
    state = internals.agent.state
    values = upgrade.policy_arrays(manifest, values, state.others())
    values = state.completed(values, state.variables())
    overrides = changed.overrides(policy, values) if changed else {}
    replaced = _start_replaced_optimizers_afresh(state, values)
    if _hook_names(internals.provenance.hooks) - _saved_hook_names(manifest):
        # What a hook that is new here tracks starts afresh.
        values = {**read_values(state.variables()), **values}
    if description["hooks"] != manifest["hooks"]:
        left_out = {name for name in values if name.startswith("tracked/")} - {*state.variables()}
        values = {name: value for name, value in values.items() if name not in left_out}
    try:
        assign_values(state.variables(), values | overrides)
    except DataError as error:
        raise CheckpointError(f"{folder} does not fit the policy's hooks. {error}") from error
    if "model_outputs" in manifest and not _gives(internals.agent, manifest["model_outputs"]):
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


def check_same_hooks(policy: Policy, description: Mapping[str, Any]) -> None:
    """For a run that goes on, which needs its callbacks too. Only trackers may come and go."""
    internals = internals_of(policy)
    records = zip(internals.provenance.hooks, internals.agent.extensions, strict=True)
    had, has = _saved_hook_names(description), _hook_names(internals.provenance.hooks)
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


def _gives(agent: Agent, saved: list[float]) -> bool:
    outputs = sample_outputs(agent.networks)
    # Another machine rounds otherwise, and by the size of the largest numbers.
    tolerance = 1e-5 + 0.02 * np.abs(saved).max(initial=0.0)
    return len(outputs) == len(saved) and np.allclose(outputs, saved, rtol=0, atol=tolerance)


def rebuild(
    description: Mapping[str, Any],
    edition: upgrade.Edition,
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
