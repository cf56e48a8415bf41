"""Proximal policy optimisation (Schulman et al. 2017): `a2c` with a clipped objective."""

from pathlib import Path
from typing import ClassVar

import tensorflow as tf

from hookrl import Outputs, Policy, SampleBatch, Schedule, hookimpl, option
from hookrl.plugins.a2c import A2C, A2CConfig


class PPOConfig(A2CConfig):
    """The config of `ppo`."""

    lr = 3e-4
    rollout_fragment_length = 256
    num_epochs = 10
    minibatch_size = 64
    normalize_advantages = True
    clip_param: Schedule = option(0.2, "How far the probability ratio may move from 1.")
    vf_clip_param: float | None = option(None, "How far a value may move in a rollout.", above=0)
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

    def costs(
        self, policy: Policy, batch: SampleBatch, outputs: Outputs
    ) -> tuple[tf.Tensor, tf.Tensor]:
        config, advantages = policy.config, batch["advantages"]
        log_ratio = outputs["logp"] - batch["action_logp"]
        ratio, limit = tf.exp(log_ratio), policy.scheduled(config.clip_param)
        clipped = tf.clip_by_value(ratio, 1 - limit, 1 + limit)
        policy_loss = -tf.minimum(ratio * advantages, clipped * advantages)

        vf_loss = tf.square(outputs["values"] - batch["value_targets"])
        if (reach := config.vf_clip_param) is not None:
            moved = tf.clip_by_value(outputs["values"] - batch["vf_preds"], -reach, reach)
            vf_loss = tf.maximum(
                vf_loss, tf.square(batch["vf_preds"] + moved - batch["value_targets"])
            )

        outputs.update(ratio=ratio, kl=ratio - 1 - log_ratio, clip_fraction=ratio != clipped)
        return policy_loss, vf_loss

    @hookimpl
    def extra_learn_fetches_fn(
        self, policy: Policy, train_batch: SampleBatch, outputs: Outputs
    ) -> None:
        # Here, as a loss sees only one device's share of the batch.
        if policy.config.target_kl is not None and "kl" in outputs:
            outputs["stop_iteration"] = train_batch.mean(outputs["kl"]) > policy.config.target_kl
