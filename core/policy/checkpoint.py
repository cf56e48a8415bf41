"""Saves a policy and builds it again. Nothing that a checkpoint names is ever imported."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hookrl.core.agent.state import assign_values, read_values
from hookrl.core.base.archive import read_arrays, read_manifest, write_archive
from hookrl.core.base.errors import CheckpointError, DataError, HookRLWarning, warn
from hookrl.core.policy import model_origins
from hookrl.core.policy.assembly import resolve_hooks
from hookrl.core.policy.description import describe, rebuild

if TYPE_CHECKING:
    from hookrl.core.policy.policy import Policy

_PASS_AGAIN = "Pass it again: hookrl.load(path, existing_model=model), or the same to resume."


def save(
    policy: "Policy",
    folder: Path,
    more: Mapping[str, Any] | None = None,
    more_arrays: Mapping[str, Mapping[str, Any]] | None = None,
) -> None:
    manifest = {**describe(policy), **_describe_model(policy), **(more or {})}
    arrays = {"policy": read_values(policy._engine.state.variables()), **(more_arrays or {})}
    write_archive(folder, manifest, arrays)
    if policy._shares_model and manifest["existing_model"] is None:
        policy._engine.warn_once(
            "A checkpoint holds the weights of existing_model, but not the code that makes it. "
            + _PASS_AGAIN
        )
    for name in policy._engine.findings.unsaved:
        policy._engine.warn_once(
            f"{name} changes in training, and is not saved. Hand it to policy.track in setup."
        )


def _describe_model(policy: "Policy") -> dict[str, Any]:
    """What the description leaves open about a model that is the user's own."""
    engine = policy._engine
    described: dict[str, Any] = {}
    if policy._shares_model:
        described["existing_model"] = model_origins.origin_of_shared_model(policy)
    makers = {id(each.plugin) for each in engine.hooks.implementations("make_model")}
    if policy._shares_model or makers & set(map(id, engine.extensions)):
        outputs = model_origins.fingerprint(policy)
        if outputs == model_origins.fingerprint(policy):  # Else the model is random.
            described["model_outputs"] = outputs
    return described


def load(folder: Path, hooks: Sequence[Any], resolver: Any, existing_model: Any = None) -> "Policy":
    manifest = read_manifest(folder)
    values = read_arrays(folder, manifest, "policy")
    if existing_model is None and manifest.get("existing_model"):
        existing_model = remake_model(manifest["existing_model"], hooks, resolver)
    lacks_model = "existing_model" in manifest and existing_model is None
    advice = f" It was saved with an existing_model. {_PASS_AGAIN}" if lacks_model else ""
    policy = rebuild(manifest, hooks, resolver, existing_model)
    variables = policy._engine.state.variables()
    if len(policy._hook_records) > len(manifest["hooks"]):
        # What a hook that is new here tracks starts afresh.
        values = {**read_values(variables), **values}
    try:
        assign_values(variables, values)
    except DataError as error:
        message = f"{folder} does not fit the policy's hooks. {error}{advice}"
        raise CheckpointError(message) from error
    if "model_outputs" in manifest and not _gives(policy, manifest["model_outputs"]):
        warn(
            f"The model gives other outputs than the one that was saved in {folder}, so this is "
            "another policy." + (advice or " Make the model as it was made then.")
        )
    return policy


def _gives(policy: "Policy", saved: list[float]) -> bool:
    outputs = model_origins.fingerprint(policy)
    return len(outputs) == len(saved) and np.allclose(outputs, saved, rtol=1e-2, atol=1e-5)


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
