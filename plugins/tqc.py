"""Truncated quantile critics (Kuznetsov et al. 2020)."""

from typing import Any

import tensorflow as tf

from hookrl import HookRLError, Outputs, Policy, SampleBatch, Seed, hookimpl, option
from hookrl.ops import huber_loss
from hookrl.plugins.mixed_actions import value_and_entropy
from hookrl.plugins.sac import SAC, SACConfig


class TQCConfig(SACConfig):
    """The config of `tqc`."""

    num_critics: int = option(2, "How many critics there are.", minimum=1, maximum=100)
    num_quantiles: int = option(25, "Quantiles of each critic.", minimum=1, maximum=1000)
    dropped_quantiles: int = option(2, "Top quantiles that a target drops, per critic.", minimum=0)

    def validate(self) -> None:
        if self.dropped_quantiles >= self.num_quantiles:
            raise HookRLError("dropped_quantiles must be below num_quantiles.")
        if not self.twin_q:
            raise HookRLError("tqc has num_critics in place of twin_q.")


def quantiles_of(policy: Policy, batch: SampleBatch, critic: Any) -> tf.Tensor:
    """`[rows, critics, quantiles]`."""
    outputs = policy.forward(batch, critic)
    return tf.stack([outputs[name] for name in outputs if name != "state_out"], 1)


def alpha_of(policy: Policy) -> tf.Tensor:
    return tf.exp(policy.tracked["log_alpha"]) * policy.reward_scale


class TQC(SAC):
    """`sac` whose critics learn quantiles of the return, and whose targets drop the highest."""

    Config = TQCConfig

    def values_all_actions(self, policy: Policy) -> bool:
        return False

    @hookimpl
    def make_critic(self, policy: Policy) -> Any:
        config = policy.config
        heads = {f"q{number + 1}": config.num_quantiles for number in range(config.num_critics)}
        return policy.build_model(heads, with_actions=True, role="critic", values=heads)

    @hookimpl
    def critic_values(self, policy: Policy, train_batch: SampleBatch, critic: Any) -> tf.Tensor:
        return tf.reduce_mean(quantiles_of(policy, train_batch, critic), -1)

    @hookimpl
    def soft_value(self, policy: Policy, train_batch: SampleBatch, critic: Any, seed: Seed) -> Any:
        def mean_q(actions: Any) -> tf.Tensor:
            own = train_batch.replace(actions=actions)
            return tf.reduce_mean(policy.hook.critic_values(train_batch=own, critic=critic), 1)

        q, entropy = value_and_entropy(policy.distribution(train_batch), mean_q, seed)
        return q + alpha_of(policy) * entropy, entropy

    @hookimpl
    def td_target(self, policy: Policy, train_batch: SampleBatch, seed: Seed) -> tf.Tensor:
        """`[rows, atoms]`: the lowest of all the target critics' quantiles, backed up."""
        a_t, logp_t = policy.distribution(train_batch, next=True).sample_with_logp(seed)
        following = train_batch.next().replace(actions=a_t)
        z_t = quantiles_of(policy, following, policy.tracked["target_critic"])
        critics, quantiles = z_t.shape[1:]
        kept = critics * (quantiles - policy.config.dropped_quantiles)
        z_t = tf.sort(tf.reshape(z_t, [-1, critics * quantiles]))[:, :kept]
        z_t -= alpha_of(policy) * logp_t[:, None]
        return train_batch["rewards"][:, None] + train_batch["discounts"][:, None] * z_t

    @hookimpl
    def critic_loss(self, policy: Policy, train_batch: SampleBatch, outputs: Outputs) -> tf.Tensor:
        z_tm1 = quantiles_of(policy, train_batch, policy.tracked["critic"])
        target = tf.stop_gradient(policy.hook.td_target(train_batch=train_batch))
        # [rows, critics, quantiles, atoms]. A hook may give one atom, as `[rows]`.
        atoms = target[:, None] if target.shape.rank == 1 else target
        errors = atoms[:, None, None, :] - z_tm1[..., None]
        levels = (tf.range(z_tm1.shape[-1], dtype=tf.float32)[:, None] + 0.5) / z_tm1.shape[-1]
        # A threshold near the spread of the returns would fit expectiles.
        threshold = policy.return_scale / 25 if policy.config.normalize_rewards else 1.0
        costs = huber_loss(errors, threshold)
        costs *= tf.abs(levels - tf.cast(errors < 0, tf.float32))
        outputs.update(
            q_values=tf.reduce_mean(z_tm1, -1), td_error=-tf.reduce_mean(errors, [1, 2, 3])
        )
        return train_batch.mean(train_batch["weights"] * tf.reduce_mean(costs, [1, 2, 3]))
