"""Advantage actor-critic (Mnih et al. 2016), with generalised advantages."""

from typing import Any, ClassVar

import keras
import tensorflow as tf
from gymnasium import spaces

from hookrl import (
    Algorithm,
    ModelConfig,
    Outputs,
    Policy,
    RolloutConfig,
    Rollouts,
    SampleBatch,
    Schedule,
    hookimpl,
    hookspec,
    option,
)
from hookrl.ops import explained_variance, gae

LEAST_SPREAD = 0.1  # Of advantages that are standardised, in return scales.


class A2CConfig(RolloutConfig):
    """The config of `a2c`."""

    gamma = 0.995
    lr = 3e-3
    lr_decay = 1.0
    adam_epsilon = 1e-5
    grad_clip = 0.5
    rollout_fragment_length = 32
    model = ModelConfig(fcnet_activation="tanh", fcnet_kernel_initializer="orthogonal")
    lambda_: float = option(0.95, "GAE's weight of longer returns.", minimum=0, maximum=1)
    vf_loss_coeff: float = option(0.5, "The weight of the squared value error.", minimum=0)
    entropy_coeff: Schedule = option(0.0, "The weight of the entropy bonus.")
    normalize_advantages: bool = option(False, "Standardise the advantages of each minibatch.")
    vf_share_layers: bool = option(False, "One encoder for both the policy and the value.")
    log_std_init: float = option(0.0, "With Box actions: the first log standard deviation.")
    rmsprop_epsilon: float | None = option(
        None, "Use RMSprop, with this ε under its root. None: Adam.", above=0
    )


class AdvantageHooks:
    """The hook that every policy-gradient algorithm adds."""

    @hookspec
    def advantages(self, sample_batch: SampleBatch, values: Any, next_values: Any) -> Any:
        """Return `(advantages, value_targets)` for a `[time, env]` fragment and its values."""


def output_layer(units: int, gain: float) -> Any:
    return keras.layers.Dense(units, kernel_initializer=keras.initializers.Orthogonal(gain))


class GaussianHead(keras.layers.Layer):
    """Means from the features, and log standard deviations that don't depend on them."""

    def __init__(self, size: int, log_std: float = 0.0, **base: Any) -> None:
        super().__init__(**base)
        self.means = output_layer(size, 0.01)
        self.log_std = self.add_weight((size,), keras.initializers.Constant(log_std))

    def build(self, input_shape: Any) -> None:
        self.means.build(input_shape)

    def call(self, features: tf.Tensor) -> tf.Tensor:
        means = self.means(features)
        return tf.concat([means, tf.zeros_like(means) + self.log_std], -1)


class A2C(Algorithm):
    """Advantage actor-critic (Mnih et al. 2016), for any action space."""

    Config = A2CConfig
    source = Rollouts
    hookspecs = AdvantageHooks
    search_space: ClassVar = {
        "lr": "log:1e-4..1e-2",
        "gamma": [0.9, 0.95, 0.98, 0.99, 0.995],
        "lambda_": "0.8..1",
        "entropy_coeff": "log:1e-5..0.05",
        "rollout_fragment_length": [8, 16, 32, 64],
    }

    @hookimpl
    def make_model(self, policy: Policy, action_space: Any, config: A2CConfig) -> Any:
        is_box, size = isinstance(action_space, spaces.Box), policy.num_outputs
        actor = GaussianHead(size // 2, config.log_std_init) if is_box else output_layer(size, 0.01)
        heads = {"action_dist_inputs": actor, "values": output_layer(1, 1.0)}
        return policy.build_model(heads, shared=config.vf_share_layers, values=["values"])

    @hookimpl
    def setup(self, policy: Policy) -> None:
        policy.offer_column("vf_preds")
        self.critic = policy.model
        if "values" not in policy.output_names:  # A user's model need not have a value head.
            critic = policy.build_model({"values": 1}, recurrent=False)
            self.critic = policy.track("critic", critic)
            policy.add_objective("main", [policy.model, critic])

    @hookimpl
    def optimizer(self, config: A2CConfig) -> Any:
        if config.rmsprop_epsilon is None:
            return None
        return keras.optimizers.RMSprop(config.lr, rho=0.99, epsilon=config.rmsprop_epsilon)

    def value(self, policy: Policy, rows: SampleBatch) -> tf.Tensor:
        return tf.reshape(policy.forward(rows, self.critic)["values"], [-1])

    @hookimpl
    def advantages(self, policy: Policy, sample_batch: Any, values: Any, next_values: Any) -> Any:
        ends = sample_batch["terminateds"] | sample_batch["truncateds"]
        r_t, discounts = sample_batch["rewards"], sample_batch["discounts"]
        return gae(r_t, discounts, values, next_values, policy.config.lambda_, ends)

    @hookimpl
    def postprocess_trajectory(self, policy: Policy, sample_batch: SampleBatch) -> SampleBatch:
        v_tm1, v_t = sample_batch.map_rows(
            lambda rows: (self.value(policy, rows), self.value(policy, rows.next()))
        )
        advantages, targets = policy.hook.advantages(
            sample_batch=sample_batch, values=v_tm1, next_values=v_t
        )
        return sample_batch.replace(advantages=advantages, value_targets=targets, vf_preds=v_tm1)

    @hookimpl
    def prepare_batch(self, policy: Policy, train_batch: SampleBatch) -> None:
        if policy.config.normalize_advantages:
            centred = train_batch["advantages"] - train_batch.mean(train_batch["advantages"])
            centred /= policy.return_scale
            # Once a task is solved they are noise, which would undo the policy at full size.
            least = LEAST_SPREAD if policy.config.normalize_rewards else 0.0
            spread = tf.maximum(tf.sqrt(train_batch.mean(centred**2)), least)
            train_batch["advantages"] = centred / (spread + 1e-8)

    def scaled_advantages(self, policy: Policy, batch: SampleBatch) -> tf.Tensor:
        unit = 1.0 if policy.config.normalize_advantages else policy.return_scale
        return batch["advantages"] / unit

    def costs(
        self, policy: Policy, batch: SampleBatch, outputs: Outputs
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each row's policy loss and value loss."""
        error = (outputs["values"] - batch["value_targets"]) / policy.return_scale
        return -outputs["logp"] * self.scaled_advantages(policy, batch), tf.square(error)

    @hookimpl
    def loss(self, policy: Policy, train_batch: SampleBatch, outputs: Outputs) -> tf.Tensor:
        dist, config = policy.distribution(train_batch), policy.config
        outputs.update(logp=dist.logp(train_batch["actions"]), entropy=dist.entropy())
        outputs.update(values=self.value(policy, train_batch))
        policy_loss, vf_loss = self.costs(policy, train_batch, outputs)
        outputs.update(policy_loss=policy_loss, vf_loss=vf_loss)
        bonus = policy.scheduled(config.entropy_coeff) * outputs["entropy"]
        return train_batch.mean(policy_loss + config.vf_loss_coeff * vf_loss - bonus)

    @hookimpl
    def stats_fn(self, train_batch: SampleBatch, outputs: Outputs) -> dict[str, Any]:
        names = ("policy_loss", "vf_loss", "entropy", "kl", "clip_fraction")
        stats = {name: train_batch.mean(outputs[name]) for name in names if name in outputs}
        if "values" in outputs:
            targets, valid = train_batch["value_targets"], train_batch["valid"]
            stats["mean_value"] = train_batch.mean(outputs["values"])
            stats["vf_explained_var"] = explained_variance(targets, outputs["values"], valid)
        return stats
