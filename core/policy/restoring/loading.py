"""Builds a policy again from a checkpoint. Nothing that a checkpoint names is ever imported."""

import collections
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hookrl.core.agent.parts import Agent
from hookrl.core.agent.state import State
from hookrl.core.base import upgrade
from hookrl.core.base.errors import CheckpointError, DataError, HookRLWarning, warn
from hookrl.core.config.options import laid_over
from hookrl.core.ops.values import assign_values, read_values
from hookrl.core.policy.assembly import resolve_hooks
from hookrl.core.policy.model_origins import sample_outputs
from hookrl.core.policy.policy import Policy, internals_of
from hookrl.core.policy.provenance import HookRecord
from hookrl.core.policy.restoring.changed_keys import ChangedKeys
from hookrl.core.policy.saving import PASS_MODEL_AGAIN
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
    lacks_model = "existing_model" in manifest and existing_model is None
    advice = f" It was saved with an existing_model. {PASS_MODEL_AGAIN}" if lacks_model else ""

    def build(keys: Mapping[str, Any]) -> Policy:
        config = laid_over(manifest["config"], keys) if keys else manifest["config"]
        return rebuild({**manifest, "config": config}, hooks, resolver, existing_model)

    changed = ChangedKeys(changes, build) if changes else None
    policy = build(changes or {})
    overrides = changed.overrides(policy) if changed else {}
    internals = internals_of(policy)
    state = internals.agent.state
    values = upgrade.policy_arrays(manifest, values, state.others())
    replaced = _start_replaced_optimizers_afresh(state, values)
    if _hook_names(internals.provenance.hooks) - _saved_hook_names(manifest):
        # What a hook that is new here tracks starts afresh.
        values = {**read_values(state.variables()), **values}
    try:
        assign_values(state.variables(), values | overrides)
    except DataError as error:
        message = f"{folder} does not fit the policy's hooks. {error}{advice}"
        raise CheckpointError(message) from error
    for group in replaced:
        warn(f"{folder} was saved with other optimizer variables, so {group} starts afresh.")
    if "model_outputs" in manifest and not _gives(internals.agent, manifest["model_outputs"]):
        warn(
            f"The model gives other outputs than the one that was saved in {folder}, so this is "
            "another policy." + (advice or " Make the model as it was made then.")
        )
    return policy


def _saved_hook_names(description: Mapping[str, Any]) -> collections.Counter[str]:
    return collections.Counter(hook["name"] for hook in description["hooks"])


def _hook_names(records: Sequence[HookRecord]) -> collections.Counter[str]:
    return collections.Counter(record.name for record in records)


def check_same_hooks(policy: Policy, description: Mapping[str, Any]) -> None:
    """For a run that goes on, which needs its callbacks too."""
    had, has = _saved_hook_names(description), _hook_names(internals_of(policy).provenance.hooks)
    for name in had - has:
        raise _missing_hook(name)
    if has - had:
        raise CheckpointError(
            "A run is resumed with the hooks that it had. To add one, use hookrl.load and train "
            "into a new folder."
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
    return len(outputs) == len(saved) and np.allclose(outputs, saved, rtol=1e-2, atol=1e-5)


def rebuild(
    description: Mapping[str, Any], hooks: Sequence[Any], resolver: Any, existing_model: Any = None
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
    return policy_class(
        space_from_json(description["observation_space"]),
        space_from_json(description["action_space"]),
        description["config"],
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
    with warnings.catch_warnings(action="ignore", category=HookRLWarning):
        config = {**origin["config"], "observation_filter": "NoFilter"}
        model = rebuild({**origin, "config": config}, hooks, resolver).model
    for weight, trainable in zip(model.weights, origin["trainable"], strict=False):
        weight.trainable = trainable
    return model
