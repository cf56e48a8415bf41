"""Model-predictive path integral control (Williams et al. 2015), in any model of the world."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from gymnasium import spaces

from hookrl import AlgorithmConfig, HookRLError, Outputs, Policy, SampleBatch, Seed, option
from hookrl.distributions import DiagGaussian
from hookrl.ops import random_normal


class PlannerConfig(AlgorithmConfig):
    """The keys of an algorithm that plans."""

    horizon: int = option(3, "Steps that it learns and plans ahead.", minimum=1, maximum=100)
    iterations: int = option(4, "Rounds of planning. 0: the prior acts.", minimum=0, maximum=100)
    num_samples: int = option(128, "Plans in a round.", minimum=2, maximum=100_000)
    num_prior_samples: int = option(8, "Those of them that the prior makes.", minimum=1)
    num_elites: int = option(16, "The best of them, which make the next round's.", minimum=1)
    temperature: float = option(0.5, "Sharpens the elites' weights, in 1 / reward scale.", above=0)
    min_std: float = option(0.05, "The least spread of the plans.", above=0)

    def validate(self) -> None:
        if max(self.num_elites, self.num_prior_samples) >= self.num_samples:
            raise HookRLError("num_samples must be above num_elites and num_prior_samples.")


def elite_shares(scores: tf.Tensor, count: int) -> tf.Tensor:
    """They fade to 0 at the first that is left out, so that rounding cannot change an action."""
    best = tf.math.top_k(scores, count + 1).values
    weights = tf.exp(scores - best[:, :1]) - tf.exp(best[:, -1:] - best[:, :1])
    # The floor is for ties, as among the many plans that are clipped to one corner.
    weights = tf.where(scores >= best[:, -1:], weights + 1e-6, 0.0)
    return weights / tf.reduce_sum(weights, 1, keepdims=True)


class Clipped(DiagGaussian):
    """What the planner has found for the first step."""

    def sample(self, seed: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(super().sample(seed), -1.0, 1.0)


class Planner:
    """Make it in `setup`. Plans are `[horizon, rows, samples, action]`, within ±1."""

    def __init__(self, policy: Policy) -> None:
        config, size = policy.config, spaces.flatdim(policy.action_space)
        self.config, self.shape = config, policy.action_space.shape
        policy.add_state("plan", tf.zeros([config.horizon, size]))
        # Without exploration it plans with the same numbers each time, as an export must.
        shape = [config.iterations, config.horizon, config.num_samples, size]
        self.steady_noise = random_normal(shape, tf.constant([0, 0])).numpy()

    def distribution(
        self,
        suggest: Callable[[tf.Tensor], tf.Tensor],
        returns: Callable[[tf.Tensor], tf.Tensor],
        input_dict: SampleBatch,
        outputs: Outputs,
        seed: Seed | None,
    ) -> Any:
        """What `action_distribution_fn` returns. It starts from the rest of the last step's plan.

        Args:
            suggest: gives the prior's plans, from `[horizon, samples, action]` normal noise.
            returns: gives the `[rows, samples]` values of some plans.
        """
        config = self.config
        noise = self.steady_noise if seed is None else random_normal(self.steady_noise.shape, seed)
        of_prior, noise = tf.split(noise, [config.num_prior_samples, -1], 2)
        suggested = suggest(of_prior[0])
        mean = tf.transpose(input_dict["plan"], [1, 0, 2])[:, :, None]
        std = 2 * tf.ones_like(mean)
        for drawn in tf.unstack(noise):
            plans = tf.concat([suggested, tf.clip_by_value(mean + std * drawn[:, None], -1, 1)], 2)
            shares = elite_shares(config.temperature * returns(plans), config.num_elites)[..., None]
            mean = tf.reduce_sum(shares * plans, 2, keepdims=True)
            variance = tf.reduce_sum(shares * tf.square(plans - mean), 2, keepdims=True)
            std = tf.clip_by_value(tf.sqrt(variance), config.min_std, 2.0)
        outputs["plan"] = tf.pad(tf.transpose(mean[1:, :, 0], [1, 0, 2]), [(0, 0), (0, 1), (0, 0)])
        inputs = tf.concat([mean[0, :, 0], tf.math.log(std[0, :, 0])], 1)
        return inputs, lambda x: Clipped(x, shape=self.shape), []
