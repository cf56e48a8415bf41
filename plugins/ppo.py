"""Proximal policy optimisation (Schulman et al. 2017): `a2c` with a clipped objective."""

from pathlib import Path
from typing import ClassVar

import tensorflow as tf

from hookrl import Outputs, Policy, SampleBatch, Schedule, hookimpl, option
from hookrl.plugins.a2c import A2C, A2CConfig


class PPOConfig(A2CConfig):
    """The config of `ppo`."""

    lr = 7e-4
    rollout_fragment_length = 256
    num_epochs = 10
    minibatch_size = 128
    normalize_advantages = True
    clip_param: Schedule = option(0.2, "How far the probability ratio may move from 1.")
    vf_clip_param: float | Schedule | None = option(
        None, "How far a value may move in a rollout, in return scales.", above=0
    )
    vf_loss_limit: float | None = option(None, "Caps each squared value error.", above=0)
    adaptive_kl_coeff: float = option(0.0, "The first weight of a penalty on kl.", minimum=0)
    adaptive_kl_target: float = option(
        0.01, "The kl that this weight steers to.", above=0, needs="adaptive_kl_coeff"
    )
    target_kl: float | None = option(None, "End a rollout's updates once kl is above it.", above=0)


class PPO(A2C):
    """Proximal policy optimisation (Schulman et al. 2017), for any action space."""

    Config = PPOConfig
    presets = Path(__file__).parent / "presets" / "ppo.toml"
    search_space: ClassVar = {
        "lr": "log:5e-5..5e-3",
        "gamma": [0.9, 0.95, 0.98, 0.99, 0.995],
        "lambda_": "0.8..1",
        "entropy_coeff": "log:1e-5..0.05",
        "clip_param": [0.1, 0.2, 0.3],
        "num_epochs": [4, 10, 20],
    }

    @hookimpl(specname="setup")
    def track_penalty(self, policy: Policy) -> None:
        if policy.config.adaptive_kl_coeff:
            first = {
                "coeff": policy.config.adaptive_kl_coeff,
                "kl": policy.config.adaptive_kl_target,
            }
            penalty = {name: tf.Variable(x, trainable=False) for name, x in first.items()}
            policy.track("adaptive_kl", penalty)

    @hookimpl(specname="postprocess_trajectory")
    def adapt_penalty(self, policy: Policy) -> None:
        """By the kl at the end of the last rollout's updates."""
        if policy.config.adaptive_kl_coeff:
            penalty = policy.tracked["adaptive_kl"]
            excess = penalty["kl"] / policy.config.adaptive_kl_target
            factor = tf.where(excess > 2, 1.5, tf.where(excess < 0.5, 0.5, 1.0))
            penalty["coeff"].assign(factor * penalty["coeff"])
            penalty["kl"].assign(policy.config.adaptive_kl_target)  # Each kl counts once.

    def costs(
        self, policy: Policy, batch: SampleBatch, outputs: Outputs
    ) -> tuple[tf.Tensor, tf.Tensor]:
        config, advantages = policy.config, self.scaled_advantages(policy, batch)
        log_ratio = outputs["logp"] - batch["action_logp"]
        ratio, limit = tf.exp(log_ratio), policy.scheduled(config.clip_param)
        clipped = tf.clip_by_value(ratio, 1 - limit, 1 + limit)
        policy_loss = -tf.minimum(ratio * advantages, clipped * advantages)
        kl = ratio - 1 - log_ratio
        if config.adaptive_kl_coeff:
            policy_loss += policy.tracked["adaptive_kl"]["coeff"] * kl

        error = (outputs["values"] - batch["value_targets"]) / policy.return_scale
        vf_loss = tf.square(error)
        if (reach := config.vf_clip_param) is not None:
            reach = policy.scheduled(reach) if isinstance(reach, Schedule) else reach
            moved = (outputs["values"] - batch["vf_preds"]) / policy.return_scale
            held = error - moved + tf.clip_by_value(moved, -reach, reach)
            vf_loss = tf.maximum(vf_loss, tf.square(held))
        if config.vf_loss_limit is not None:
            vf_loss = tf.minimum(vf_loss, config.vf_loss_limit)

        outputs.update(ratio=ratio, kl=kl, clip_fraction=ratio != clipped)
        return policy_loss, vf_loss

    @hookimpl
    def extra_learn_fetches_fn(
        self, policy: Policy, train_batch: SampleBatch, outputs: Outputs
    ) -> None:
        # Here, as a loss sees only one device's share of the batch.
        if policy.config.target_kl is not None and "kl" in outputs:
            outputs["stop_iteration"] = train_batch.mean(outputs["kl"]) > policy.config.target_kl
        if policy.config.adaptive_kl_coeff and "kl" in outputs:
            policy.tracked["adaptive_kl"]["kl"].assign(train_batch.mean(outputs["kl"]))
