"""The engine's own answers to the hooks: an ordinary plugin with the lowest precedence."""

from typing import Any

import tensorflow as tf

from hookrl.core.agent.networks import Networks
from hookrl.core.base.errors import HookError
from hookrl.core.batch.sample_batch import SampleBatch
from hookrl.core.hooks.marks import hookimpl
from hookrl.core.models.catalog import DIST_INPUTS
from hookrl.core.models.encoder import LeafEncoder
from hookrl.core.models.exploration import Exploration
from hookrl.core.ops.transforms import zero_logps_from_actions
from hookrl.core.spaces.reader import leaf_spaces
from hookrl.core.xla.faster_ops.adam import Adam


class Defaults:
    """What happens where neither the user nor the algorithm says otherwise."""

    def __init__(self, networks: Networks, exploration: Exploration) -> None:
        self._networks, self._exploration = networks, exploration

    @hookimpl
    def make_model(self, policy: Any) -> Any:
        return policy.build_model()

    @hookimpl
    def make_encoder(self, observation_space: Any, config: Any) -> Any:
        leaves, model, units = leaf_spaces(observation_space), config.model, self._networks.units
        edition = units.edition.number
        return LeafEncoder(leaves, model.framestack, model, edition, units.observations())

    @hookimpl
    def make_source(self, policy: Any, config: Any, num_envs: int, sequence_length: int) -> Any:
        return policy.algorithm.source(config, num_envs, sequence_length)

    @hookimpl
    def optimizer(self, config: Any) -> Any:
        return Adam(config.lr, epsilon=config.adam_epsilon)

    @hookimpl
    def action_distribution_fn(self, policy: Any, model: Any, input_dict: SampleBatch) -> Any:
        outputs = policy.forward(input_dict, model)
        if DIST_INPUTS not in outputs:
            names = [name for name in outputs if name != "state_out"]
            raise HookError(
                f"The model has the outputs {names}, and none is {DIST_INPUTS!r}. Add that one in "
                "make_model, or write an action_distribution_fn that combines them."
            )
        return outputs[DIST_INPUTS], self._networks.dist_class, outputs["state_out"]

    @hookimpl
    def action_sampler_fn(
        self, input_dict: SampleBatch, explore: bool, timestep: Any, outputs: Any, seed: Any
    ) -> Any:
        networks = self._networks
        dist, dist_class, state_out = networks.distribution(input_dict, networks.model, outputs)
        outputs["dist_class"] = dist_class
        if explore:
            actions, logp, outputs["noise"] = self._exploration.choose(
                dist, dist_class, timestep, seed, outputs["noise"]
            )
        else:
            actions = dist.deterministic_sample()
            logp = zero_logps_from_actions(actions)
        return actions, logp, dist.inputs, state_out

    @hookimpl
    def compute_gradients_fn(self, tape: tf.GradientTape, loss: Any, variables: Any) -> Any:
        return list(zip(tape.gradient(loss, variables), variables, strict=True))

    @hookimpl
    def apply_gradients_fn(self, optimizer: Any, grads: Any) -> None:
        if grads:
            optimizer.apply_gradients(grads)
