"""Chooses a policy's device. That comes before its model, so the config tells its size."""

import itertools
import math
from typing import Any

import tree

from hookrl.core.base.errors import warn
from hookrl.core.config.engine_keys import AlgorithmConfig
from hookrl.core.ops import devices
from hookrl.core.xla.variables import variables_of

# A guess at where a GPU's arithmetic outweighs its cost for each call, and the loss of fusing.
_LARGE_OBSERVATION, _MANY_WEIGHTS = 4096, 500_000


def device_for(config: AlgorithmConfig, observation_specs: Any, existing_model: Any) -> str | None:
    """`None` if there is nothing to choose from."""
    if not devices.has_gpu():
        if config.device == "gpu":
            warn("device is gpu, and TensorFlow finds none, so the policy runs on the CPU.")
        return None
    devices.let_gpu_memory_grow()
    if config.num_devices > 1:
        if config.device == "cpu":
            warn("device cpu has no effect with num_devices above 1, which takes the GPUs.")
        return devices.GPU
    if config.device in ("cpu", "gpu"):
        return devices.GPU if config.device == "gpu" else devices.CPU
    if weights := variables_of(existing_model):
        return devices.GPU if "GPU" in weights[0].handle.device else devices.CPU
    return devices.GPU if _is_large(config, observation_specs) else devices.CPU


def _is_large(config: AlgorithmConfig, observation_specs: Any) -> bool:
    model = config.model
    inputs = sum(math.prod(spec.shape) for spec in tree.flatten(observation_specs))
    widths = [inputs * model.framestack, *model.fcnet_hiddens]
    weights = sum(before * after for before, after in itertools.pairwise(widths))
    if model.use_lstm:
        weights += 4 * model.lstm_cell_size * (widths[-1] + model.lstm_cell_size)
    return inputs >= _LARGE_OBSERVATION or weights >= _MANY_WEIGHTS
