"""Munchausen Q-learning (Vieillard et al. 2020)."""

from typing import Any, ClassVar

import tensorflow as tf
from gymnasium import spaces

from hookrl import Config, Extension, HookRLError, Policy, SampleBatch, hookimpl, option
from hookrl.distributions import Categorical


class MunchausenConfig(Config):
    """The config of `munchausen`."""

    alpha: float = option(0.9, "The weight of the log-policy in the reward.", minimum=0, maximum=1)
    temperature: float = option(0.03, "Of the softmax over Q-values, in reward scales.", above=0)
    clip: float = option(1.0, "The scaled log-policy is never below minus this.", minimum=0)


class Munchausen(Extension):
    """Adds the scaled log-policy to the reward, and bootstraps from the soft value."""

    name = "munchausen"
    algorithm_defaults: ClassVar = {"n_step": 1}  # Only a return's first action earns the bonus.
    Config = MunchausenConfig

    @hookimpl
    def setup(self, policy: Policy) -> None:
        if policy.target_model is None or not isinstance(policy.action_space, spaces.Discrete):
            raise HookRLError(
                "munchausen needs Discrete actions, and a target network of Q-values."
            )

    @hookimpl
    def td_target(self, policy: Policy, train_batch: SampleBatch) -> Any:
        config, unit = self.config, policy.reward_scale
        tau, alpha, clip = config.temperature * unit, config.alpha, config.clip * unit
        q_tm1 = policy.distribution(train_batch, policy.target_model)
        q_t = policy.distribution(train_batch, policy.target_model, next=True)
        pi_tm1, pi_t = (Categorical(q.inputs / tau, mask=q.mask) for q in (q_tm1, q_t))
        bonus = alpha * tf.maximum(tau * pi_tm1.logp(train_batch["actions"]), -clip)
        v_t = tf.reduce_sum(pi_t.probs * q_t.inputs, -1) + tau * pi_t.entropy()
        return train_batch["rewards"] + bonus + train_batch["discounts"] * v_t
