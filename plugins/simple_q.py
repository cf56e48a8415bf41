"""Q-learning with a target network and uniform replay (Mnih et al. 2015)."""

from pathlib import Path
from typing import Any, ClassVar

import tensorflow as tf
from gymnasium import spaces

from hookrl import (
    Algorithm,
    ExplorationConfig,
    HookRLError,
    Outputs,
    Policy,
    Replay,
    ReplayConfig,
    SampleBatch,
    TargetConfig,
    hookimpl,
    hookspec,
)
from hookrl.ops import huber_loss
from hookrl.plugins.mixed_actions import boxes_in


class SimpleQConfig(ReplayConfig, TargetConfig):
    """The config of `simple_q`."""

    lr = 1e-3
    lr_decay = 1.0
    grad_clip = 40.0
    rollout_fragment_length = 4
    target_network_update_freq = 100
    exploration_config = ExplorationConfig(
        type="EpsilonGreedy", final_epsilon=0.05, epsilon_timesteps=None
    )
    replay_buffer_config = ReplayConfig().replay_buffer_config.replace(capacity=None)


class TDHooks:
    """The hook that every temporal-difference algorithm adds."""

    @hookspec
    def td_target(self, train_batch: SampleBatch) -> Any:
        """Return the value that each row's Q-value is moved towards. It passes no gradient."""


class SimpleQ(Algorithm):
    """Q-learning with a target network and uniform replay (Mnih et al. 2015)."""

    Config = SimpleQConfig
    source = Replay
    target_network = acts_on_q_values = True
    loss_powers: ClassVar = {"main": 2}
    action_spaces = (spaces.Discrete,)
    composite_actions = True
    hookspecs = TDHooks
    presets = Path(__file__).parent / "presets" / "simple_q.toml"
    search_space: ClassVar = {
        "lr": "log:5e-5..5e-3",
        "gamma": [0.9, 0.95, 0.98, 0.99, 0.995],
        "n_step": [1, 3, 5],
        "train_batch_size": [32, 64, 128],
        "target_network_update_freq": "log:100..5000",
    }

    @hookimpl(specname="validate_spaces")
    def refuse_boxes(self, action_space: Any) -> None:
        if boxes_in(action_space):
            raise HookRLError(
                "Q-learning compares all actions, so none of their parts can be a Box, and these "
                f"are {action_space}. Use sac or ppo."
            )

    @hookimpl
    def td_target(self, policy: Policy, train_batch: SampleBatch) -> tf.Tensor:
        q_t = policy.distribution(train_batch, policy.target_model, next=True)
        v_t = q_t.score(self.next_action(policy, train_batch))
        return train_batch["rewards"] + train_batch["discounts"] * v_t

    @hookimpl
    def loss(self, policy: Policy, train_batch: SampleBatch, outputs: Outputs) -> tf.Tensor:
        q = policy.distribution(train_batch)
        q_tm1 = q.score(train_batch["actions"])
        target = tf.stop_gradient(policy.hook.td_target(train_batch=train_batch))
        outputs.update(q_values=q.inputs, td_error=q_tm1 - target)
        costs = self.cost(policy, train_batch, q_tm1, target)
        return train_batch.mean(train_batch["weights"] * costs)

    def next_action(self, policy: Policy, batch: SampleBatch) -> tf.Tensor:
        """The legal action that the target network values most."""
        return policy.distribution(batch, policy.target_model, next=True).deterministic_sample()

    def cost(self, policy: Policy, batch: SampleBatch, q_tm1: Any, target: Any) -> tf.Tensor:
        """Each row's loss. A narrow threshold would undervalue what is large and rare."""
        threshold = 100.0 if policy.config.normalize_rewards else 1.0
        return huber_loss(q_tm1 - target, threshold * policy.return_scale)

    @hookimpl
    def extra_action_out_fn(self, outputs: Outputs) -> dict[str, Any]:
        return renamed(outputs, q_values="action_dist_inputs")

    @hookimpl
    def stats_fn(self, train_batch: SampleBatch, outputs: Outputs) -> dict[str, Any]:
        columns = renamed(outputs, mean_q="q_values", mean_td_error="td_error")
        return {name: train_batch.mean(column) for name, column in columns.items()}

    @hookimpl
    def extra_learn_fetches_fn(self, outputs: Outputs) -> dict[str, Any]:
        return renamed(outputs, td_error="td_error")


def renamed(outputs: Outputs, **keys: str) -> dict[str, Any]:
    """Some outputs under new names. A user's own loss or sampler need not have set them."""
    return {name: outputs[key] for name, key in keys.items() if key in outputs}
