"""A policy as JSON, without its variables, and a new policy from that."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import TYPE_CHECKING, Any

from hookrl.core.base.errors import CheckpointError
from hookrl.core.policy.assembly import HookRecord, resolve_hooks
from hookrl.core.spaces.as_json import space_from_json, space_to_json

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


@functools.cache
def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "unknown"


def rebuild(
    description: Mapping[str, Any], hooks: Sequence[Any], resolver: Any, existing_model: Any = None
) -> "Policy":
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
        {"defaults_version": 1, **description["config"]},  # The key came with version 2.
        hooks=ordered + [plugin for _, plugin in given],
        existing_model=existing_model,
    )
