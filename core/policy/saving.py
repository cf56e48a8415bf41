"""Writes a policy as a checkpoint, with all that it takes to build the policy again."""

import dataclasses
import functools
import weakref
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.base.redacting import without_secrets
from hookrl.core.batch.sample_batch import SampleBatch
from hookrl.core.models.catalog import DIST_INPUTS
from hookrl.core.models.forward import run_model
from hookrl.core.models.units import bare
from hookrl.core.ops.variables import preserved, read_values
from hookrl.core.parts.networks import Networks
from hookrl.core.parts.parts import Parts
from hookrl.core.policy.assembly import extension_key
from hookrl.core.spaces.agents import agents_to_json
from hookrl.core.spaces.as_json import space_to_json
from hookrl.core.storage.archive import write_archive

_ORIGINS: "weakref.WeakKeyDictionary[Any, dict[str, Any]]" = weakref.WeakKeyDictionary()
_OUTPUTS_KEPT = 16


def describe_policy(parts: Parts) -> dict[str, Any]:
    """All that it takes to build the policy again, but for its variables and secrets, as JSON."""
    packages = ("hookrl", "tensorflow", "keras", "gymnasium", "numpy")
    agents = parts.agents
    config = without_secrets(parts.config.to_dict())
    return {
        **({} if agents is None else {"agents": agents_to_json(agents)}),
        "algorithm": {
            "name": parts.provenance.algorithm,
            "distribution": parts.provenance.distribution,
        },
        "hooks": [
            {key: value for key, value in dataclasses.asdict(record).items() if value != {}}
            for record in parts.provenance.hooks
        ],
        "config": config,
        "edition": parts.networks.units.edition.number,
        "observation_space": space_to_json(parts.codecs.observation_space),
        "action_space": space_to_json(parts.codecs.action_space),
        "versions": {package: _version(package) for package in packages},
    }


@functools.cache
def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "unknown"


def note_model(parts: Parts) -> None:
    """Call for each new policy."""
    if not parts.provenance.shares_model:
        _ORIGINS.setdefault(parts.networks.model, _maker(parts))


def model_makers(parts: Parts) -> list[object]:
    """The user's plugins that have a say in the model."""
    hooks = ("make_model", "make_encoder")
    makers = {id(each.plugin) for hook in hooks for each in parts.hooks.implementations(hook)}
    return [plugin for plugin in parts.extensions if id(plugin) in makers]


def _maker(parts: Parts) -> dict[str, Any]:
    """The policy's description, with only the hooks that have a say in its model."""
    description, makers = describe_policy(parts), model_makers(parts)
    pairs = zip(parts.extensions, description["hooks"], strict=True)
    description["hooks"] = [record for plugin, record in pairs if id(plugin) in map(id, makers)]
    kept = {extension_key(plugin) for plugin in makers}
    configs = description["config"]["extensions"]
    description["config"]["extensions"] = {key: configs[key] for key in configs if key in kept}
    return description


def origin_of_shared_model(parts: Parts) -> dict[str, Any] | None:
    """What makes a policy's `existing_model`, unless that takes code which it doesn't have."""
    origin = _ORIGINS.get(model := parts.networks.model)
    own = {record.name for record in parts.provenance.hooks}
    if origin is None or any(
        hook["distribution"] is None and hook["name"] not in own for hook in origin["hooks"]
    ):
        return None
    return {**origin, "trainable": [weight.trainable for weight in model.weights]}


def sample_outputs(networks: Networks) -> list[float]:
    """Some of the model's outputs on a fixed input, which tell models of one shape apart.

    The statistics play no part in them.
    """

    def varied(zeros: tf.Tensor) -> tf.Tensor:
        if zeros.dtype not in (tf.float32, tf.uint8):
            return zeros  # These may be indices.
        waves = np.sin(np.arange(1, zeros.shape.num_elements() + 1)).reshape(zeros.shape)
        return tf.cast(waves if zeros.dtype.is_floating else np.abs(waves) * 2, zeros.dtype)

    model = networks.model
    columns = tree.map_structure(varied, dict(networks.zero_batch(model, rows=2)))
    with preserved({str(i): v for i, v in enumerate(model.non_trainable_variables)}), bare(model):
        outputs = run_model(model, SampleBatch(columns), training=False)
    values = np.ravel(tree.flatten(outputs.get(DIST_INPUTS, outputs))[0])[:_OUTPUTS_KEPT]
    return list(np.nan_to_num(values).astype(float).tolist())


def save_checkpoint(
    parts: Parts,
    folder: Path,
    more: Mapping[str, Any] | None = None,
    more_arrays: Mapping[str, Mapping[str, Any]] | None = None,
) -> None:
    """`more` joins the manifest, and each group of `more_arrays` gets a file."""
    manifest = describe_checkpoint(parts)
    arrays = {"policy": read_values(parts.state.variables()), **(more_arrays or {})}
    write_archive(folder, {**manifest, **(more or {})}, arrays)


def describe_checkpoint(parts: Parts) -> dict[str, Any]:
    manifest = describe_policy(parts) | _describe_model(parts)
    if statistics := parts.codecs.statistics_to_json():
        manifest["wrapper_statistics"] = statistics
    return manifest


def _describe_model(parts: Parts) -> dict[str, Any]:
    """What the description leaves open about a model that is the user's own."""
    described: dict[str, Any] = {}
    if parts.provenance.shares_model:
        described["existing_model"] = origin_of_shared_model(parts)
    if parts.provenance.shares_model or model_makers(parts):
        outputs = sample_outputs(parts.networks)
        if outputs == sample_outputs(parts.networks):  # Else the model is random.
            described["model_outputs"] = outputs
    return described
