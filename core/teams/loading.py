"""Builds the policy or the team of a checkpoint again."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hookrl.core.base.archive import read_arrays, read_manifest
from hookrl.core.base.errors import CheckpointError, ConfigError, did_you_mean
from hookrl.core.ops.values import under
from hookrl.core.policy.assembly import resolve_hooks
from hookrl.core.policy.policy import Policy
from hookrl.core.policy.restoring.loading import restore_policy
from hookrl.core.teams.mapping import keys_by_policy, mapping_from_json
from hookrl.core.teams.team import Team


def load_checkpoint(
    folder: Path, hooks: Any, resolver: Any, existing_model: Any, changes: Any = None
) -> Policy | Team:
    """For a team, `hooks` and `changes` may be dicts by policy, and `existing_model` must be."""
    if not isinstance(changes, Mapping | None):
        raise ConfigError(f"config must be a dict of the keys to change, not {changes!r}.")
    manifest = read_manifest(folder)
    values = read_arrays(folder, manifest["arrays"]["policy"])
    if "team" not in manifest:
        return restore_policy(folder, manifest, values, hooks, resolver, existing_model, changes)
    saved = manifest["policies"]
    if not isinstance(hooks, Mapping):
        hooks = _shared_out(hooks, saved, resolver)
    models = {} if existing_model is None else existing_model
    if not isinstance(models, Mapping):
        raise CheckpointError("For a team, existing_model is a dict of models by policy.")
    for name in {*hooks, *models} - saved.keys():
        raise CheckpointError(f"The team has no policy {name!r}.{did_you_mean(str(name), saved)}")
    keys = keys_by_policy(changes or {}, saved)
    policies: dict[str, Policy] = {}
    for place, (name, own) in enumerate(saved.items()):
        model = policies[own["model_of"]].model if "model_of" in own else models.get(name)
        own = {**own, "format_version": manifest["format_version"]}
        weights = under(f"{place}/", values)
        policies[name] = restore_policy(
            folder, own, weights, hooks.get(name, ()), resolver, model, keys[name]
        )
    team = manifest["team"]
    return Team(policies, mapping_from_json(team["mapping"]), team["policies_to_train"])


def _shared_out(hooks: Sequence[Any], saved: Mapping[str, Any], resolver: Any) -> dict[str, Any]:
    """Each policy gets the hooks that it had, and all get those that none had."""
    had = {name: {hook["name"] for hook in own["hooks"]} for name, own in saved.items()}
    labels = [record.name for record in resolve_hooks(hooks, resolver)[1]]
    new = set(labels).difference(*had.values())
    return {
        name: [hook for hook, label in zip(hooks, labels, strict=True) if label in own | new]
        for name, own in had.items()
    }
