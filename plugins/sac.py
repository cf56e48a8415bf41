"""Soft actor-critic (Haarnoja et al. 2018), also for discrete actions (Christodoulou 2019)."""

import math
from typing import Any, ClassVar

import tensorflow as tf
from gymnasium import spaces

from hookrl import (
    ExplorationConfig,
    Outputs,
    Policy,
    SampleBatch,
    Schedule,
    Seed,
    hookimpl,
    hookspec,
    option,
)
from hookrl.distributions import SquashedGaussian
from hookrl.plugins.critics import ActorCritic, CriticConfig, CriticHooks
from hookrl.plugins.mixed_actions import boxes_in, choices_of, most_entropy, value_and_entropy


class SACConfig(CriticConfig):
    """The config of `sac`."""

    lr = 6e-4
    tau = 0.025
    exploration_config = ExplorationConfig(random_timesteps=1000)
    initial_alpha: float = option(0.1, "The first temperature, in reward scales.", above=0)
    alpha_lr: Schedule | None = option(None, "The temperature's own learning rate. None: lr.")
    policy_delay: int = option(1, "Critic updates for each of the actor and targets.", minimum=1)
    target_entropy: float | None = option(
        None, "The entropy to hold. None: that of the dims, plus half the largest of any choices."
    )
    target_entropy_per_dim: float = option(
        -0.5, "The entropy to hold for each dimension of a Box.", formerly=-1.0
    )


class SoftHooks(CriticHooks):
    """The hook that a soft actor-critic adds."""

    @hookspec
    def soft_value(self, train_batch: SampleBatch, critic: Any) -> Any:
        """Return each row's `(value, entropy)`, which the actor raises and `td_target` uses.

        Default: E[min Q] + α · entropy under the policy, exactly or from one sampled action.
        """


class SAC(ActorCritic):
    """Soft actor-critic with twin critics and a learnt temperature."""

    Config = SACConfig
    action_spaces: ClassVar[tuple[type, ...]] = (spaces.Box, spaces.Discrete)
    continuous_distribution = SquashedGaussian
    hookspecs = SoftHooks

    @hookimpl
    def setup(self, policy: Policy) -> None:
        self.add_critics(policy)
        config = policy.config
        log_alpha = policy.track("log_alpha", tf.Variable(math.log(config.initial_alpha)))
        policy.add_objective("actor", policy.model, config.policy_delay, lr=config.actor_lr)
        policy.add_objective("temperature", log_alpha, config.policy_delay, lr=config.alpha_lr)

    def alpha(self, policy: Policy) -> tf.Tensor:
        """The temperature, in the environment's reward for each nat."""
        return tf.exp(policy.tracked["log_alpha"]) * policy.reward_scale

    def trusted(self, policy: Policy, values: tf.Tensor) -> tf.Tensor:
        """One value from those of the critics, which are along axis 1."""
        return tf.reduce_min(values, 1)

    @hookimpl
    def soft_value(self, policy: Policy, train_batch: SampleBatch, critic: Any, seed: Seed) -> Any:
        def q(rows: SampleBatch) -> tf.Tensor:
            return self.trusted(policy, policy.hook.critic_values(train_batch=rows, critic=critic))

        dist: Any = policy.distribution(train_batch)
        if self.values_all_actions(policy):
            value, entropy = tf.reduce_sum(dist.probs * q(train_batch), -1), dist.entropy()
        else:
            value, entropy = value_and_entropy(
                dist, lambda actions: q(train_batch.replace(actions=actions)), seed
            )
        return value + self.alpha(policy) * entropy, entropy

    @hookimpl
    def td_target(self, policy: Policy, train_batch: SampleBatch) -> tf.Tensor:
        target = policy.tracked["target_critic"]
        v_t, _ = policy.hook.soft_value(train_batch=train_batch.next(), critic=target)
        return train_batch["rewards"] + train_batch["discounts"] * v_t

    @hookimpl
    def loss(
        self, policy: Policy, train_batch: SampleBatch, outputs: Outputs, objective: str
    ) -> tf.Tensor | None:
        if objective == "critic":
            return policy.hook.critic_loss(train_batch=train_batch, outputs=outputs)
        if objective == "actor":
            v_tm1, outputs["entropy"] = policy.hook.soft_value(
                train_batch=train_batch, critic=policy.tracked["critic"]
            )
            return -train_batch.mean(v_tm1)
        if objective == "temperature":
            excess = outputs["entropy"] - self.wanted_entropy(policy, train_batch)
            outputs["alpha"] = self.alpha(policy)
            return policy.tracked["log_alpha"] * train_batch.mean(tf.stop_gradient(excess))
        return None

    def wanted_entropy(self, policy: Policy, batch: SampleBatch) -> Any:
        if policy.config.target_entropy is not None:
            return policy.config.target_entropy
        elements = sum(box.low.size for box in boxes_in(policy.action_space))
        choices = choices_of(policy.distribution(batch), batch["actions"])
        most = sum(most_entropy(part) for part, _ in choices)
        return policy.config.target_entropy_per_dim * elements + 0.5 * most
