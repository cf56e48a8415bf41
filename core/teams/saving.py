"""Writes the policies of a roster as one checkpoint."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hookrl.core.base.archive import write_archive
from hookrl.core.base.errors import CheckpointError, ConfigError
from hookrl.core.ops.values import prefixed, read_values
from hookrl.core.policy.provenance import describe_policy
from hookrl.core.policy.saving import describe_checkpoint, save_checkpoint
from hookrl.core.teams.roster import Roster


def describe_roster(roster: Roster) -> dict[str, Any]:
    """All that it takes to build its policies again, but for their variables, as JSON."""
    each = {n: describe_policy(x.agent, x.provenance) for n, x in roster.internals.items()}
    return _as_team(roster, each) if roster.is_team else next(iter(each.values()))


def _as_team(roster: Roster, policies: Mapping[str, Any]) -> dict[str, Any]:
    for policy in roster.policies.values():
        for agent in policy.agents or ():
            with contextlib.suppress(ConfigError):  # That of a frozen policy's earlier game.
                roster.mapping(agent)
    if roster.mapping.is_unasked and len(policies) > 1:
        raise CheckpointError(
            "A checkpoint cannot hold the function policy_mapping_fn, only its answers, and it has "
            "not been asked about any agent yet. Give the mapping as a dict, or build the policies "
            "with agents=hookrl.describe_agents(env)."
        )
    mapping = None if roster.mapping.is_unasked else roster.mapping.to_json()
    team = {"mapping": mapping, "policies_to_train": list(roster.trained)}
    return {"team": team, "policies": policies}


def save_roster(
    roster: Roster,
    folder: Path,
    more: Mapping[str, Any] | None = None,
    more_arrays: Mapping[str, Mapping[str, Any]] | None = None,
) -> None:
    """`more` joins the manifest, and each group of `more_arrays` gets a file."""
    members = {name: internals.idle() for name, internals in roster.internals.items()}
    if not roster.is_team:
        (only,) = members.values()
        save_checkpoint(only.agent, only.provenance, folder, more, more_arrays)
        return
    policies = {}
    values: dict[str, Any] = {}
    owners: dict[int, str] = {}
    for place, (name, each) in enumerate(members.items()):
        policies[name] = describe_checkpoint(each.agent, each.provenance)
        if (owner := owners.setdefault(id(each.agent.networks.model), name)) != name:
            policies[name]["model_of"] = owner
        values |= prefixed(f"{place}/", read_values(each.agent.state.variables()))
    manifest = {**_as_team(roster, policies), **(more or {})}
    write_archive(folder, manifest, {"policy": values, **(more_arrays or {})})
