"""Saves a policy and builds it again. Nothing that a checkpoint names is ever imported."""

import dataclasses
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hookrl.core.base.archive import read_arrays, read_manifest, write_archive
from hookrl.core.base.errors import CheckpointError, DataError
from hookrl.core.base.space_json import space_from_json, space_to_json
from hookrl.core.graph.state import assign_values, read_values
from hookrl.core.policy.assembly import HookRecord, resolve_hooks

if TYPE_CHECKING:
    from hookrl.core.policy.policy import Policy


def describe(policy: "Policy") -> dict[str, Any]:
    """All that it takes to build the policy again, but for its variables."""
    name, distribution = policy._origin
    packages = ("hookrl", "tensorflow", "keras", "gymnasium", "numpy")
    return {
        "algorithm": {"name": name, "distribution": distribution},
        "hooks": [dataclasses.asdict(record) for record in policy._hook_records],
        "config": policy.config.to_dict(),
        "observation_space": space_to_json(policy.observation_space),
        "action_space": space_to_json(policy.action_space),
        "versions": {package: _version(package) for package in packages},
    }


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "unknown"


def save(
    policy: "Policy",
    folder: Path,
    more: Mapping[str, Any] | None = None,
    more_arrays: Mapping[str, Mapping[str, Any]] | None = None,
) -> None:
    arrays = {"policy": read_values(policy._engine.state.variables()), **(more_arrays or {})}
    write_archive(folder, {**describe(policy), **(more or {})}, arrays)


def load(folder: Path, hooks: Sequence[Any], resolver: Any) -> "Policy":
    manifest = read_manifest(folder)
    values = read_arrays(folder, manifest, "policy")
    policy = _rebuild(manifest, hooks, resolver)
    variables = policy._engine.state.variables()
    if len(policy._hook_records) > len(manifest["hooks"]):
        # What a hook that is new here tracks starts afresh.
        values = {**read_values(variables), **values}
    try:
        assign_values(variables, values)
    except DataError as error:
        raise CheckpointError(f"{folder} does not fit the policy's hooks. {error}") from error
    return policy


def _rebuild(description: Mapping[str, Any], hooks: Sequence[Any], resolver: Any) -> "Policy":
    """A new policy as `describe` gave it. `hooks` supplies those that are not installed."""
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
        else:
            raise CheckpointError(
                f"The policy was saved with the hook {saved.name}, which is not an installed "
                f"extension. Pass it again: hooks=[{saved.name}()], or --hook file.py:{saved.name}."
            )
    policy_class: type[Policy] = resolver.policy_class(**description["algorithm"])
    return policy_class(
        space_from_json(description["observation_space"]),
        space_from_json(description["action_space"]),
        description["config"],
        hooks=ordered + [plugin for _, plugin in given],
    )
