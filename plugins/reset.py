"""Shrink and perturb (Ash and Adams 2020), as a periodic reset (D'Oro et al. 2023)."""

import numpy as np
import tensorflow as tf

from hookrl import Config, Extension, Policy, Seed, hookimpl, option
from hookrl.ops import fold_seed, random_normal, when


class ResetConfig(Config):
    """The config of `reset`."""

    every: int = option(20_000, "Updates between two resets.", minimum=1)
    shrink: float = option(0.8, "The share of each weight that is kept.", minimum=0, maximum=1)
    perturb: float = option(0.2, "The share of a fresh weight that is added.", minimum=0)


class Reset(Extension):
    """Moves the model and any critic part of the way back to random weights, to keep them plastic.

    A fresh weight is Gaussian, with the mean and spread that its variable started with.
    """

    name = "reset"
    Config = ResetConfig

    @hookimpl
    def setup(self, policy: Policy) -> None:
        models = [
            model for model in (policy.model, policy.tracked.get("critic")) if model is not None
        ]
        weights = [weight for model in models for weight in model.trainable_variables]
        moments = [[np.mean(weight.numpy()), np.std(weight.numpy())] for weight in weights]
        # Each with its place, and only once, as the models may share an encoder.
        self.weights = list({id(weight): (i, weight) for i, weight in enumerate(weights)}.values())
        self.moments = policy.track(
            "reset", tf.Variable(moments, trainable=False, dtype=tf.float32)
        )

    @hookimpl
    def after_update(self, policy: Policy, seed: Seed) -> None:
        def reset() -> None:
            for i, weight in self.weights:
                noise = random_normal(weight.shape, fold_seed(seed, i))
                fresh = self.moments[i, 0] + self.moments[i, 1] * noise
                weight.assign(self.config.shrink * weight + self.config.perturb * fresh)

        when(policy.num_grad_updates % self.config.every == 0, reset)
