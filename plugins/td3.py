"""TD3 (Fujimoto et al. 2018), and DDPG (Lillicrap et al. 2016) as TD3 without its three ideas."""

import tensorflow as tf
from gymnasium import spaces

from hookrl import ExplorationConfig, Outputs, Policy, SampleBatch, Seed, hookimpl, option
from hookrl.distributions import Deterministic
from hookrl.ops import random_normal
from hookrl.plugins.critics import ActorCritic, CriticConfig


class TD3Config(CriticConfig):
    """The config of `td3`."""

    exploration_config = ExplorationConfig(type="GaussianNoise", random_timesteps=1000)
    policy_delay: int = option(2, "Critic updates for each of the actor and targets.", minimum=1)
    target_noise: float = option(0.2, "The noise that smooths the target's action.", minimum=0)
    target_noise_clip: float = option(0.5, "The limit of that noise.", minimum=0)


class DDPGConfig(TD3Config):
    """The config of `ddpg`."""

    twin_q = False
    policy_delay = 1
    target_noise = 0.0


class TanhAction(Deterministic):
    """The tanh of the model's output."""

    def deterministic_sample(self) -> tf.Tensor:
        return tf.tanh(super().deterministic_sample())


def first_column(q: tf.Tensor) -> tf.Tensor:
    """`q[:, 0]`, from before any `tf.stack`, so that the other critics need not be computed."""
    is_stack = tf.is_symbolic_tensor(q) and q.op.type == "Pack" and q.op.get_attr("axis") == 1
    return q.op.inputs[0] if is_stack else q[:, 0]


class TD3(ActorCritic):
    """A deterministic actor with twin critics, target smoothing and delayed updates."""

    Config = TD3Config
    target_network = True
    action_spaces = (spaces.Box,)
    continuous_distribution = TanhAction

    @hookimpl
    def setup(self, policy: Policy) -> None:
        self.add_critics(policy)
        policy.add_objective(
            "actor", policy.model, policy.config.policy_delay, lr=policy.config.actor_lr
        )

    @hookimpl
    def td_target(self, policy: Policy, train_batch: SampleBatch, seed: Seed) -> tf.Tensor:
        config, limit = policy.config, policy.config.target_noise_clip
        a_t = policy.distribution(
            train_batch, policy.target_model, next=True
        ).deterministic_sample()
        noise = tf.clip_by_value(
            config.target_noise * random_normal(tf.shape(a_t), seed), -limit, limit
        )
        following = train_batch.next().replace(actions=tf.clip_by_value(a_t + noise, -1.0, 1.0))
        q_t = policy.hook.critic_values(train_batch=following, critic=self.target_critic)
        return train_batch["rewards"] + train_batch["discounts"] * tf.reduce_min(q_t, 1)

    @hookimpl
    def loss(
        self, policy: Policy, train_batch: SampleBatch, outputs: Outputs, objective: str
    ) -> tf.Tensor | None:
        if objective == "critic":
            return policy.hook.critic_loss(train_batch=train_batch, outputs=outputs)
        if objective == "actor":
            own = train_batch.replace(
                actions=policy.distribution(train_batch).deterministic_sample()
            )
            q = policy.hook.critic_values(train_batch=own, critic=self.critic)
            return -train_batch.mean(first_column(q))
        return None


class DDPG(TD3):
    """A deterministic actor with one critic."""

    Config = DDPGConfig
