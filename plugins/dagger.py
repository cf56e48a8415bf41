"""Dataset aggregation (Ross et al. 2011)."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
import tree
from gymnasium import spaces

from hookrl import Config, Extension, HookRLError, Policy, SampleBatch, hookimpl, option
from hookrl.distributions import Categorical


class DAggerConfig(Config):
    """The config of `dagger`."""

    coef: float = option(1.0, "The weight of copying, beside learning from rewards.", minimum=0)


class DAgger(Extension):
    """Asks `expert(obs)` for its action at each of the policy's own steps, and copies that."""

    name, Config = "dagger", DAggerConfig
    algorithm_defaults: ClassVar = {"num_steps_sampled_before_learning_starts": 0}

    def __init__(self, expert: Callable[[Any], Any] | None = None, **config: Any) -> None:
        super().__init__(**config)
        self.ask = expert

    @hookimpl
    def validate_spaces(self, action_space: Any) -> None:
        if not isinstance(action_space, spaces.Box | spaces.Discrete):
            raise HookRLError(f"dagger needs Box or Discrete actions, not {action_space}.")

    @hookimpl
    def postprocess_trajectory(self, policy: Policy, sample_batch: SampleBatch) -> None:
        space, taken = policy.action_space, sample_batch["actions"]

        def label(valid: Any, obs: Any) -> Any:
            if self.ask is None:
                raise HookRLError('dagger needs its expert: hookrl.get_extension("dagger")(rule).')
            labels = np.zeros(taken.shape)
            for place in zip(*np.nonzero(valid), strict=True):
                answer = self.ask(tree.map_structure(lambda x, place=place: x[place], obs))
                labels[place] = np.reshape(answer, taken.shape[2:])
                if isinstance(space, spaces.Discrete) and np.asarray(answer).item() not in space:
                    raise HookRLError(f"The expert chose {answer}, which is not in {space}.")
            return labels

        spec = tf.TensorSpec(taken.shape, tf.float32)
        labels = policy.call_python(label, [sample_batch["valid"], sample_batch["obs"]], spec)
        column = "actions" if policy.algorithm.needs_dataset else "expert_actions"
        sample_batch[column] = policy.to_policy_units(labels)

    @hookimpl
    def extra_loss(self, policy: Policy, train_batch: SampleBatch) -> Any:
        if policy.algorithm.needs_dataset:  # It copies whatever actions it is given.
            return None
        dist, labels = policy.distribution(train_batch), train_batch["expert_actions"]
        if policy.algorithm.acts_on_q_values:
            dist = Categorical(dist.inputs / policy.reward_scale, mask=dist.mask)
        if isinstance(policy.action_space, spaces.Discrete):
            cost = -dist.logp(labels)
        else:
            cost = tf.square(dist.deterministic_sample() - labels)
        powers = policy.algorithm.loss_powers
        unit = policy.return_scale ** powers.get("actor", powers.get("main", 0))
        return self.config.coef * unit * train_batch.mean(cost)
