"""The engine's own answers to the hooks: an ordinary plugin with the lowest precedence."""

from typing import Any

import tensorflow as tf

from hookrl.core.hooks.specs import hookimpl
from hookrl.core.models.catalog import DIST_INPUTS
from hookrl.core.ops.transforms import zero_logps_from_actions
from hookrl.core.xla.adam import Adam


class Defaults:
    """What happens where neither the user nor the algorithm says otherwise."""

    @hookimpl
    def make_model(self, policy: Any) -> Any:
        return policy.build_model()

    @hookimpl
    def optimizer(self, config: Any) -> Any:
        return Adam(config.lr, epsilon=config.adam_epsilon)

    @hookimpl
    def action_distribution_fn(self, policy: Any, model: Any, input_dict: Any) -> Any:
        outputs = policy.forward(input_dict, model)
        return outputs[DIST_INPUTS], policy._engine.dist_class, outputs["state_out"]

    @hookimpl
    def action_sampler_fn(
        self, policy: Any, input_dict: Any, explore: bool, timestep: Any, outputs: Any, seed: Any
    ) -> Any:
        engine = policy._engine
        dist, dist_class, state_out = engine.distribution(input_dict, engine.model, outputs)
        outputs["dist_class"] = dist_class
        if explore:
            actions, logp, outputs["noise"] = engine.exploration.choose(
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
