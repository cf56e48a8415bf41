"""Writes a policy as a checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hookrl.core.agent.parts import Agent
from hookrl.core.base.archive import write_archive
from hookrl.core.ops.values import read_values
from hookrl.core.policy.model_origins import model_makers, origin_of_shared_model, sample_outputs
from hookrl.core.policy.provenance import Provenance, describe_policy


def save_checkpoint(
    agent: Agent,
    provenance: Provenance,
    folder: Path,
    more: Mapping[str, Any] | None = None,
    more_arrays: Mapping[str, Mapping[str, Any]] | None = None,
) -> None:
    """`more` joins the manifest, and each group of `more_arrays` gets a file."""
    manifest = describe_checkpoint(agent, provenance)
    arrays = {"policy": read_values(agent.state.variables()), **(more_arrays or {})}
    write_archive(folder, {**manifest, **(more or {})}, arrays)


def describe_checkpoint(agent: Agent, provenance: Provenance) -> dict[str, Any]:
    manifest = describe_policy(agent, provenance) | _describe_model(agent, provenance)
    if statistics := agent.codecs.statistics_to_json():
        manifest["wrapper_statistics"] = statistics
    return manifest


def _describe_model(agent: Agent, provenance: Provenance) -> dict[str, Any]:
    """What the description leaves open about a model that is the user's own."""
    described: dict[str, Any] = {}
    if provenance.shares_model:
        described["existing_model"] = origin_of_shared_model(agent.networks.model, provenance)
    if provenance.shares_model or model_makers(agent):
        outputs = sample_outputs(agent.networks)
        if outputs == sample_outputs(agent.networks):  # Else the model is random.
            described["model_outputs"] = outputs
    return described
