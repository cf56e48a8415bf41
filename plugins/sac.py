"""Soft actor-critic (Haarnoja et al. 2018), also for discrete actions (Christodoulou 2019)."""

import math
from pathlib import Path
from typing import Any

import tensorflow as tf
from gymnasium import spaces

from hookrl import ExplorationConfig, Outputs, Policy, SampleBatch, Seed, hookimpl, option
from hookrl.distributions import Categorical, SquashedGaussian
from hookrl.plugins.critics import ActorCritic, CriticConfig


class SACConfig(CriticConfig):
    """The config of `sac`."""

    exploration_config = ExplorationConfig(random_timesteps=1000)
    initial_alpha: float = option(1.0, "The temperature that learning starts from.", above=0)
    target_entropy: float | None = option(
        None, "The entropy to hold. None: -1 for each element of a Box; half the most if discrete."
    )


class SAC(ActorCritic):
    """Soft actor-critic with twin critics and a learnt temperature."""

    Config = SACConfig
    action_spaces = (spaces.Box, spaces.Discrete)
    continuous_distribution = SquashedGaussian
    presets = Path(__file__).parent / "presets" / "sac.toml"

    @hookimpl
    def setup(self, policy: Policy) -> None:
        self.add_critics(policy)
        log_alpha = tf.Variable(math.log(policy.config.initial_alpha))
        self.log_alpha = policy.track("log_alpha", log_alpha)
        policy.add_objective("actor", policy.model)
        policy.add_objective("temperature", log_alpha)

    def soft_value(self, policy: Policy, batch: SampleBatch, critic: Any, seed: Seed) -> Any:
        """E[min Q + α · entropy] under the policy, and that entropy: exact, or from one sample."""
        dist: Any = policy.distribution(batch)
        if self.discrete:
            q = tf.reduce_min(policy.hook.critic_values(train_batch=batch, critic=critic), 1)
            value, entropy = tf.reduce_sum(dist.probs * q, -1), dist.entropy()
        else:
            actions, logp = dist.sample_with_logp(seed)
            q = policy.hook.critic_values(train_batch=batch.replace(actions=actions), critic=critic)
            value, entropy = tf.reduce_min(q, 1), -logp
        return value + tf.exp(self.log_alpha) * entropy, entropy

    @hookimpl
    def td_target(self, policy: Policy, train_batch: SampleBatch, seed: Seed) -> tf.Tensor:
        v_t, _ = self.soft_value(policy, train_batch.next(), self.target_critic, seed)
        return train_batch["rewards"] + train_batch["discounts"] * v_t

    @hookimpl
    def loss(
        self, policy: Policy, train_batch: SampleBatch, outputs: Outputs, objective: str, seed: Seed
    ) -> tf.Tensor | None:
        if objective == "critic":
            return self.critic_loss(policy, train_batch, outputs)
        if objective == "actor":
            v_tm1, outputs["entropy"] = self.soft_value(policy, train_batch, self.critic, seed)
            return -train_batch.mean(v_tm1)
        if objective == "temperature":
            excess = outputs["entropy"] - self.wanted_entropy(policy, train_batch)
            outputs["alpha"] = tf.exp(self.log_alpha)
            return self.log_alpha * train_batch.mean(tf.stop_gradient(excess))
        return None

    def wanted_entropy(self, policy: Policy, batch: SampleBatch) -> Any:
        if policy.config.target_entropy is not None:
            return policy.config.target_entropy
        if not self.discrete:
            return -policy.num_outputs / 2
        dist = policy.distribution(batch)
        return 0.5 * Categorical(tf.zeros_like(dist.inputs), mask=dist.mask).entropy()
