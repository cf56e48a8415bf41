"""What `sac`, `td3` and `ddpg` share: critics with target networks, and their loss."""

from typing import Any

import tensorflow as tf
from gymnasium import spaces

from hookrl import (
    Algorithm,
    HookRLError,
    ModelConfig,
    Outputs,
    Policy,
    Replay,
    ReplayConfig,
    SampleBatch,
    TargetConfig,
    hookimpl,
    hookspec,
    option,
)
from hookrl.ops import select
from hookrl.plugins.simple_q import TDHooks, renamed


class CriticConfig(ReplayConfig, TargetConfig):
    """The keys of an actor that learns from critics."""

    tau = 0.005
    target_network_update_freq = 0
    train_batch_size = 256
    model = ModelConfig(fcnet_hiddens=(256, 256))
    twin_q: bool = option(True, "Learn two critics, and trust the lower.")


class CriticHooks(TDHooks):
    """The hooks that an algorithm with critics adds."""

    @hookspec
    def critic_values(self, train_batch: SampleBatch, critic: Any) -> Any:
        """Return `[rows, critics]` values of the batch's actions, or if those are discrete, the
        `[rows, critics, actions]` values of all. `critic` is `policy.tracked["critic"]` or its
        target."""


class ActorCritic(Algorithm):
    """The primary objective is `"critic"`. A subclass adds the actor's, and `td_target`."""

    source = Replay
    hookspecs = CriticHooks

    @hookimpl
    def validate_spaces(self, action_space: Any, config: CriticConfig) -> None:
        name = type(self).__name__.lower()
        if config.model.use_lstm:
            raise HookRLError(f"{name} has no recurrent critic. Drop model.use_lstm, or use ppo.")
        if isinstance(action_space, spaces.Box):
            widest = max(abs(float(action_space.low.min())), abs(float(action_space.high.max())))
            if widest >= 1e18 or not config.normalize_actions:
                raise HookRLError(
                    f"{name} squashes its actions, so it needs normalize_actions and a Box with "
                    f"finite bounds; the action space is {action_space}. ppo needs neither."
                )

    def add_critics(self, policy: Policy) -> None:
        self.discrete = isinstance(policy.action_space, spaces.Discrete)
        self.names = ["q1", "q2"] if policy.config.twin_q else ["q1"]
        heads = dict.fromkeys(self.names, policy.num_outputs if self.discrete else 1)
        critic = policy.build_model(heads, with_actions=not self.discrete)
        target = policy.build_model(heads, with_actions=not self.discrete)
        self.critic = policy.track("critic", critic)
        self.target_critic = policy.track("target_critic", target, target_of=critic)
        policy.add_objective("critic", critic)

    @hookimpl
    def critic_values(self, policy: Policy, train_batch: SampleBatch, critic: Any) -> tf.Tensor:
        outputs = policy.forward(train_batch, critic)
        values = [outputs[name] for name in self.names]
        return tf.stack(values, 1) if self.discrete else tf.concat(values, 1)

    def critic_loss(self, policy: Policy, batch: SampleBatch, outputs: Outputs) -> tf.Tensor:
        q_values = policy.hook.critic_values(train_batch=batch, critic=self.critic)
        q_tm1 = select(q_values, batch["actions"][:, None]) if self.discrete else q_values
        errors = q_tm1 - tf.stop_gradient(policy.hook.td_target(train_batch=batch))[:, None]
        outputs.update(q_values=q_values, td_error=tf.reduce_mean(errors, 1))
        return batch.mean(batch["weights"] * 0.5 * tf.reduce_sum(tf.square(errors), 1))

    @hookimpl
    def stats_fn(self, train_batch: SampleBatch, outputs: Outputs) -> dict[str, Any]:
        columns = renamed(outputs, mean_q="q_values", mean_td_error="td_error")
        columns |= renamed(outputs, entropy="entropy", alpha="alpha")
        return {name: train_batch.mean(column) for name, column in columns.items()}

    @hookimpl
    def extra_learn_fetches_fn(self, outputs: Outputs) -> dict[str, Any]:
        return renamed(outputs, td_error="td_error")
