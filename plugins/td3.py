"""TD3 (Fujimoto et al. 2018), and DDPG (Lillicrap et al. 2016) as TD3 without its three ideas."""

from typing import Any

import tensorflow as tf
from gymnasium import spaces

from hookrl import (
    ExplorationConfig,
    HookRLError,
    Outputs,
    Policy,
    SampleBatch,
    Seed,
    hookimpl,
    option,
)
from hookrl.distributions import Deterministic
from hookrl.ops import huber_loss, random_normal
from hookrl.plugins.critics import ActorCritic, CriticConfig
from hookrl.plugins.mixed_actions import (
    boxes_in,
    change_amounts,
    choice_logp,
    choices_of,
    nearby_choices,
)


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

    @hookimpl(specname="validate_spaces")
    def need_a_box(self, action_space: Any) -> None:
        if not boxes_in(action_space):
            raise HookRLError(
                f"A deterministic actor follows a gradient, so it needs a Box among its actions, "
                f"and these are {action_space}. Use sac or dqn."
            )

    @hookimpl
    def setup(self, policy: Policy) -> None:
        self.add_critics(policy)
        policy.add_objective(
            "actor", policy.model, policy.config.policy_delay, lr=policy.config.actor_lr
        )

    @hookimpl
    def td_target(self, policy: Policy, train_batch: SampleBatch, seed: Seed) -> tf.Tensor:
        config, limit = policy.config, policy.config.target_noise_clip

        def smoothed(amounts: tf.Tensor, seed: Seed) -> tf.Tensor:
            noise = config.target_noise * random_normal(tf.shape(amounts), seed)
            return tf.clip_by_value(amounts + tf.clip_by_value(noise, -limit, limit), -1.0, 1.0)

        dist = policy.distribution(train_batch, policy.target_model, next=True)
        a_t = change_amounts(dist.deterministic_sample(), smoothed, seed)
        following = train_batch.next().replace(actions=a_t)
        q_t = policy.hook.critic_values(train_batch=following, critic=self.target_critic)
        return train_batch["rewards"] + train_batch["discounts"] * tf.reduce_min(q_t, 1)

    @hookimpl
    def loss(
        self, policy: Policy, train_batch: SampleBatch, outputs: Outputs, objective: str
    ) -> tf.Tensor | None:
        if objective == "critic":
            return policy.hook.critic_loss(train_batch=train_batch, outputs=outputs)
        if objective == "actor":
            actions = policy.distribution(train_batch).deterministic_sample()
            return -train_batch.mean(self.value(policy, train_batch, actions))
        return None

    def value(self, policy: Policy, batch: SampleBatch, actions: Any) -> tf.Tensor:
        own = batch.replace(actions=actions)
        return first_column(policy.hook.critic_values(train_batch=own, critic=self.critic))

    @hookimpl
    def extra_loss(
        self, policy: Policy, train_batch: SampleBatch, dist_class: Any, objective: str, seed: Seed
    ) -> tf.Tensor | None:
        """The logits of discrete parts learn the differences between their choices' values."""
        if objective != "actor":
            return None
        dist, unit = policy.distribution(train_batch), policy.reward_scale
        if not choices_of(dist, best := dist.deterministic_sample()):
            return None
        other = nearby_choices(best, dist_class(tf.zeros_like(dist.inputs)), seed)
        lead = self.value(policy, train_batch, best) - self.value(policy, train_batch, other)
        error = choice_logp(dist, best) - choice_logp(dist, other) - tf.stop_gradient(lead / unit)
        return unit * train_batch.mean(huber_loss(error))


class DDPG(TD3):
    """A deterministic actor with one critic."""

    Config = DDPGConfig
