"""CrossQ (Bhatt et al. 2024)."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import keras
import tensorflow as tf
import tree

from hookrl import HookRLError, Outputs, Policy, SampleBatch, Seed, hookimpl, option
from hookrl.plugins.layers import BatchRenorm
from hookrl.plugins.sac import SAC, SACConfig

# The key is inherited, and stored configs have this value.
_UNUSED_TAU = 0.005


class CrossQConfig(SACConfig):
    """The config of `crossq`."""

    lr = 1e-3
    tau = _UNUSED_TAU
    n_step = 1
    train_batch_size = 256
    model = SACConfig().model.replace(fcnet_use_layernorm=False)
    policy_delay = 3
    target_entropy_per_dim = -1.0
    critic_hiddens: tuple[int, ...] = option((512, 512), "Widths of a critic's layers.", minimum=1)
    renorm_momentum: float = option(
        0.99, "The share of running statistics that a batch leaves.", minimum=0, maximum=1
    )
    renorm_warmup: int = option(100_000, "Batches of plain batch normalisation.", minimum=0)

    def validate(self) -> None:
        if self.tau != _UNUSED_TAU or self.target_network_update_freq:
            raise HookRLError("crossq has no target network. Drop tau and its update frequency.")
        if self.model.fcnet_use_layernorm:
            raise HookRLError("crossq normalises over batches, and has no layer norm.")


def network(config: CrossQConfig, hiddens: Sequence[int], outputs: int, gain: float = 1.0) -> Any:
    """Dense layers, each with batch renormalisation before it. The last one's starts at `gain`."""
    layers, inner = [], [(width, config.model.fcnet_activation, 1.0) for width in hiddens]
    for width, activation, scale in [*inner, (outputs, None, gain)]:
        layers.append(BatchRenorm(config.renorm_momentum, config.renorm_warmup, scale))
        layers.append(keras.layers.Dense(width, activation, kernel_initializer="lecun_normal"))
    return keras.Sequential(layers)


def q_values(policy: Policy, batch: Any, critic: Any, training: bool) -> tf.Tensor:
    outputs = policy.forward(batch, critic, training=training)
    return tf.concat([outputs[name] for name in outputs if name != "state_out"], 1)


class CrossQ(SAC):
    """`sac` without target networks, whose critics normalise both ends of a step together."""

    Config = CrossQConfig
    presets = Path(__file__).parent / "presets" / "crossq.toml"
    search_space: ClassVar = {
        "lr": "log:1e-4..3e-3",
        "gamma": [0.9, 0.95, 0.98, 0.99, 0.995],
        "train_batch_size": [64, 128, 256],
    }

    def values_all_actions(self, policy: Policy) -> bool:
        return False

    @hookimpl
    def make_model(self, policy: Policy, config: CrossQConfig) -> Any:
        outputs = 1 if config.model.points_at else policy.num_outputs
        actor = network(config, config.model.fcnet_hiddens, outputs)
        return policy.build_model(actor, {"fcnet_hiddens": []})

    @hookimpl
    def make_critic(self, policy: Policy) -> Any:
        config = policy.config
        names = ["q1", "q2"] if config.twin_q else ["q1"]
        # With no target network to smooth it, noise of a whole return scale drowns the rewards.
        gain = 0.1 if config.normalize_rewards else 1.0
        heads = {name: network(config, config.critic_hiddens, 1, gain) for name in names}
        bare = {"fcnet_hiddens": ()}
        return policy.build_model(heads, bare, with_actions=True, role="critic", values=names)

    @hookimpl
    def setup(self, policy: Policy) -> None:
        config = policy.config
        critic = policy.hook.make_critic()
        critic.starts_afresh = True  # As every critic does, which is how hookrl knows one.
        policy.track("critic", critic)
        log_alpha = policy.track("log_alpha", tf.Variable(math.log(config.initial_alpha)))
        policy.add_objective("critic", critic, lr=config.critic_lr)
        policy.add_objective("actor", policy.model, config.policy_delay, lr=config.actor_lr)
        policy.add_objective("temperature", log_alpha, config.policy_delay, lr=config.alpha_lr)

    @hookimpl
    def optimizer(self, config: CrossQConfig) -> Any:
        return keras.optimizers.Adam(config.lr, beta_1=0.5, epsilon=config.adam_epsilon)

    @hookimpl
    def critic_values(self, policy: Policy, train_batch: SampleBatch, critic: Any) -> tf.Tensor:
        """By the running statistics, which only `critic_loss` moves."""
        return q_values(policy, train_batch, critic, training=False)

    @hookimpl
    def td_target(self, train_batch: SampleBatch) -> tf.Tensor:
        return train_batch["rewards"] + train_batch["discounts"] * train_batch["next_values"]

    @hookimpl
    def critic_loss(
        self, policy: Policy, train_batch: SampleBatch, outputs: Outputs, seed: Seed
    ) -> tf.Tensor:
        a_t, logp_t = policy.distribution(train_batch, next=True).sample_with_logp(seed)
        following = train_batch.next().replace(actions=tree.map_structure(tf.stop_gradient, a_t))
        both = q_values(policy, [train_batch, following], policy.tracked["critic"], training=True)
        q_tm1, q_t = tf.split(both, 2)
        alpha = tf.exp(policy.tracked["log_alpha"]) * policy.reward_scale
        v_t = tf.reduce_min(q_t, 1) - alpha * logp_t
        target = policy.hook.td_target(train_batch=train_batch.replace(next_values=v_t))
        errors = q_tm1 - tf.stop_gradient(target)[:, None]
        outputs.update(q_values=q_tm1, td_error=tf.reduce_mean(errors, 1))
        return train_batch.mean(train_batch["weights"] * 0.5 * tf.reduce_sum(tf.square(errors), 1))
