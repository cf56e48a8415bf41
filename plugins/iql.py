"""Implicit Q-learning (Kostrikov et al. 2022)."""

from typing import Any, ClassVar

import tensorflow as tf
from gymnasium import spaces

from hookrl import Outputs, Policy, SampleBatch, hookimpl, option
from hookrl.ops import select
from hookrl.plugins.a2c import GaussianHead
from hookrl.plugins.critics import ActorCritic, CriticConfig, is_recurrent


class IQLConfig(CriticConfig):
    """The config of `iql`."""

    lr = 3e-4
    n_step = 1
    train_batch_size = 256
    expectile: float = option(0.7, "The expectile of Q that V learns.", above=0, maximum=1)
    beta: float = option(3.0, "The actor's inverse temperature, per reward scale.", minimum=0)
    max_weight: float = option(100.0, "The limit of a step's weight in the actor's loss.", above=0)


class IQL(ActorCritic):
    """Learns the values of stored actions only, and copies those that do better than usual."""

    Config = IQLConfig
    loss_powers: ClassVar = {"critic": 2, "value": 2}
    search_space: ClassVar = {
        "lr": "log:1e-4..3e-3",
        "expectile": "0.6..0.95",
        "beta": "log:0.5..10",
    }
    action_spaces = (spaces.Box, spaces.Discrete)

    @hookimpl
    def make_model(self, policy: Policy, action_space: Any) -> Any:
        if not isinstance(action_space, spaces.Box):
            return None
        return policy.build_model(GaussianHead(policy.num_outputs // 2))

    @hookimpl
    def setup(self, policy: Policy) -> None:
        self.add_critics(policy)
        # Only a critic can have a memory of its own.
        value = policy.build_model(
            {"values": 1}, role="critic" if is_recurrent(policy.model) else None
        )
        self.value = policy.track("value", value)
        policy.add_objective("value", self.value, lr=policy.config.critic_lr)
        policy.add_objective("actor", policy.model, lr=policy.config.actor_lr)

    def advantage(self, policy: Policy, batch: SampleBatch) -> tf.Tensor:
        """min Q_target(s, a) − V(s), which passes a gradient to V alone."""
        q = policy.hook.critic_values(train_batch=batch, critic=self.target_critic)
        q_tm1 = select(q, batch["actions"][:, None]) if q.shape.rank == 3 else q
        v_tm1 = policy.forward(batch, self.value)["values"][:, 0]
        return tf.stop_gradient(tf.reduce_min(q_tm1, 1)) - v_tm1

    @hookimpl
    def td_target(self, policy: Policy, train_batch: SampleBatch) -> tf.Tensor:
        v_t = policy.forward(train_batch.next(), self.value)["values"][:, 0]
        return train_batch["rewards"] + train_batch["discounts"] * v_t

    @hookimpl
    def loss(
        self, policy: Policy, train_batch: SampleBatch, outputs: Outputs, objective: str
    ) -> tf.Tensor | None:
        config = policy.config
        if objective == "critic":
            return policy.hook.critic_loss(train_batch=train_batch, outputs=outputs)
        if objective == "value":
            advantage = self.advantage(policy, train_batch)
            side = tf.where(advantage < 0, 1 - config.expectile, config.expectile)
            return train_batch.mean(side * tf.square(advantage))
        if objective == "actor":
            outputs["advantages"] = tf.stop_gradient(self.advantage(policy, train_batch))
            weight = tf.exp(config.beta * outputs["advantages"] / policy.reward_scale)
            weight = tf.minimum(weight, config.max_weight)
            logp = policy.distribution(train_batch).logp(train_batch["actions"])
            return -train_batch.mean(weight * logp)
        return None
