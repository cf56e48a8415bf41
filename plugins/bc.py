"""Behaviour cloning (Pomerleau 1988)."""

from typing import Any, ClassVar

import tensorflow as tf
from gymnasium import spaces

from hookrl import Algorithm, Outputs, Policy, Replay, ReplayConfig, SampleBatch, hookimpl
from hookrl.plugins.a2c import GaussianHead


class BCConfig(ReplayConfig):
    """The config of `bc`."""

    lr = 1e-3
    lr_decay = 1.0
    train_batch_size = 256


class BC(Algorithm):
    """Behaviour cloning: makes the actions of a dataset likely, in any action space."""

    Config = BCConfig
    source = Replay
    needs_dataset = True
    search_space: ClassVar = {
        "lr": "log:1e-4..1e-2",
        "train_batch_size": [64, 256, 1024],
    }

    @hookimpl
    def make_model(self, policy: Policy, action_space: Any) -> Any:
        if not isinstance(action_space, spaces.Box):
            return None
        return policy.build_model(GaussianHead(policy.num_outputs // 2))

    @hookimpl
    def loss(self, policy: Policy, train_batch: SampleBatch, outputs: Outputs) -> tf.Tensor:
        outputs["logp"] = policy.distribution(train_batch).logp(train_batch["actions"])
        return -train_batch.mean(train_batch["weights"] * outputs["logp"])
