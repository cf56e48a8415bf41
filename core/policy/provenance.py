"""Where a policy's plugins came from, so that it can be built again."""

import dataclasses
import functools
from importlib import metadata
from typing import Any

from hookrl.core.agent.parts import Agent
from hookrl.core.base.pickling import Pickled
from hookrl.core.base.redacting import without_secrets
from hookrl.core.spaces.agents import agents_to_json
from hookrl.core.spaces.as_json import space_to_json


@dataclasses.dataclass(frozen=True)
class HookRecord:
    """How a checkpoint knows a hook: by its entry point if it is installed, else by its label.

    A callback has only hooks that `train` calls at its reports, so `load` can do without it.
    """

    name: str
    distribution: str | None = None
    is_callback: bool = False


@dataclasses.dataclass(frozen=True)
class Provenance:
    """What a checkpoint or a runner needs to know, beside the config and the spaces.

    Attributes:
        algorithm: the name of its algorithm, which `distribution` offers.
        hooks: a record of each of the user's plugins.
        hooks_to_send: the same for runners, with those that are not installed packed up.
        shares_model: whether it was given an `existing_model`.
    """

    algorithm: str
    distribution: str
    hooks: list[HookRecord]
    hooks_to_send: list[HookRecord | Pickled]
    shares_model: bool


def describe_policy(agent: Agent, provenance: Provenance) -> dict[str, Any]:
    """All that it takes to build the policy again, but for its variables and secrets, as JSON."""
    packages = ("hookrl", "tensorflow", "keras", "gymnasium", "numpy")
    agents = agent.teammates.agents
    config = without_secrets(agent.config.to_dict())
    return {
        **({} if agents is None else {"agents": agents_to_json(agents)}),
        "algorithm": {"name": provenance.algorithm, "distribution": provenance.distribution},
        "hooks": [dataclasses.asdict(record) for record in provenance.hooks],
        "config": config,
        "edition": agent.networks.units.edition.number,
        "observation_space": space_to_json(agent.codecs.observation_space),
        "action_space": space_to_json(agent.codecs.action_space),
        "versions": {package: _version(package) for package in packages},
    }


@functools.cache
def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "unknown"
