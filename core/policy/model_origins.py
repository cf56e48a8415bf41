"""Remembers which policy made each model, so that one which shares it can be built again."""

import weakref
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.agent.networks import Networks
from hookrl.core.agent.parts import Agent
from hookrl.core.batch.sample_batch import SampleBatch
from hookrl.core.models.catalog import DIST_INPUTS
from hookrl.core.models.forward import run_model
from hookrl.core.models.units import bare
from hookrl.core.ops.values import preserved
from hookrl.core.policy.assembly import extension_key
from hookrl.core.policy.provenance import Provenance, describe_policy

_ORIGINS: "weakref.WeakKeyDictionary[Any, dict[str, Any]]" = weakref.WeakKeyDictionary()
_OUTPUTS_KEPT = 16


def note_model(agent: Agent, provenance: Provenance) -> None:
    """Call for each new policy."""
    if not provenance.shares_model:
        _ORIGINS.setdefault(agent.networks.model, _maker(agent, provenance))


def model_makers(agent: Agent) -> list[object]:
    """The user's plugins that have a say in the model."""
    hooks = ("make_model", "make_encoder")
    makers = {id(each.plugin) for hook in hooks for each in agent.hooks.implementations(hook)}
    return [plugin for plugin in agent.extensions if id(plugin) in makers]


def _maker(agent: Agent, provenance: Provenance) -> dict[str, Any]:
    """The policy's description, with only the hooks that have a say in its model."""
    description, makers = describe_policy(agent, provenance), model_makers(agent)
    pairs = zip(agent.extensions, description["hooks"], strict=True)
    description["hooks"] = [record for plugin, record in pairs if id(plugin) in map(id, makers)]
    kept = {extension_key(plugin) for plugin in makers}
    configs = description["config"]["extensions"]
    description["config"]["extensions"] = {key: configs[key] for key in configs if key in kept}
    return description


def origin_of_shared_model(model: Any, provenance: Provenance) -> dict[str, Any] | None:
    """What makes a policy's `existing_model`, unless that takes code which it doesn't have."""
    origin = _ORIGINS.get(model)
    own = {record.name for record in provenance.hooks}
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
