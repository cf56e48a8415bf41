"""Turns a distribution into the actions taken in training, as `exploration_config` says."""

import math
from collections.abc import Callable
from typing import Any, cast

import tensorflow as tf
import tree
from gymnasium import spaces

from hookrl.core.base.errors import ConfigError
from hookrl.core.config.engine_keys import ExplorationConfig
from hookrl.core.config.values import Schedule
from hookrl.core.models.distributions import Distribution, DistributionClass, Nested, uniform_for
from hookrl.core.ops.nests import where_rows
from hookrl.core.ops.random import fold_seed, random_normal, random_uniform
from hookrl.core.ops.run_time import run_time_number
from hookrl.core.ops.transforms import dimensions, reshape_tail, schedule_value
from hookrl.core.ops.variables import zero_variable

_NOISES = ("GaussianNoise", "OrnsteinUhlenbeckNoise")
_SHORTEST_FALL = 10_000


class Exploration:
    """Chooses actions, and gives the log-probability with which it chose them.

    `planned` is the length of the run, and `unit()` that of the temperature.

    Attributes:
        is_used: false if a hook chooses all the actions in its place.
        head_start: the steps that its schedules are ahead, after a warm start. With any, there are
            no random first steps.
    """

    def __init__(
        self, config: ExplorationConfig, structure: Any, planned: Any, unit: Callable[[], Any]
    ) -> None:
        self._config, self._structure, self._planned, self._unit = config, structure, planned, unit
        self.head_start = zero_variable([], tf.int64)
        self._leaves = tree.flatten(structure)
        self.is_used = False
        self._uniform_class, self._uniform_size = uniform_for(structure)
        remembers = config.type == "OrnsteinUhlenbeckNoise"
        self.state_specs = [tf.TensorSpec(leaf.shape) for leaf in self._leaves if remembers]

    def check_fit(self) -> None:
        """Refuse a type of exploration that is not for these actions."""
        boxes = [isinstance(leaf, spaces.Box) for leaf in self._leaves]
        if self._config.type in ("EpsilonGreedy", "SoftQ") and any(boxes):
            raise self._misfit("discrete", "GaussianNoise")
        if self._config.type in _NOISES and not any(boxes):
            raise self._misfit("Box", "EpsilonGreedy")

    def _misfit(self, needed: str, other: str) -> ConfigError:
        return ConfigError(
            f"exploration_config.type {self._config.type} needs {needed} actions, and these are "
            f"{self._structure}. Use {other} or StochasticSampling.",
            "exploration_config.type",
        )

    def choose(
        self,
        dist: Distribution,
        dist_class: DistributionClass,
        timestep: tf.Tensor,
        seed: tf.Tensor,
        state: list[tf.Tensor],
    ) -> tuple[Any, tf.Tensor, list[tf.Tensor]]:
        """The actions, their log-probabilities, and the noise to remember."""
        config, self.is_used = self._config, True
        match config.type:
            case "EpsilonGreedy":
                greedy, epsilon = dist.deterministic_sample(), self._epsilon(timestep)
                return *self._mixed_in(self._uniform(dist), greedy, epsilon, seed), state
            case "Random":
                return *self._uniform(dist).sample_with_logp(seed), state
            case "SoftQ":
                temperature = tf.maximum(self._value(config.temperature, timestep), 1e-8)
                soft = dist_class(dist.inputs / self._unit() / temperature)
                actions, logp = soft.sample_with_logp(seed)
            case "StochasticSampling":
                actions, logp = dist.sample_with_logp(seed)
            case _:
                actions, logp, state = self._add_noise(dist, timestep, seed, state)
        if config.random_timesteps:
            warming_up = self._warms_up(timestep)
            random = self._uniform(dist).sample_with_logp(fold_seed(seed, -1))
            actions, logp = where_rows(warming_up, random, self._like(random, (actions, logp)))
        return actions, logp, state

    def _warms_up(self, timestep: tf.Tensor) -> tf.Tensor:
        is_early = timestep < run_time_number(self._config.random_timesteps, tf.int64)
        return is_early & (self.head_start == 0)

    def _value(self, schedule: Schedule, timestep: tf.Tensor) -> tf.Tensor:
        return schedule_value(schedule, self.head_start + timestep)

    @staticmethod
    def _like(model: Any, values: Any) -> Any:
        return tree.map_structure(lambda like, x: tf.cast(x, like.dtype), model, values)

    def _uniform(self, dist: Distribution) -> Distribution:
        inputs = tf.zeros([dimensions(dist.inputs)[0], self._uniform_size])
        if dist.mask is None:
            return self._uniform_class(inputs)
        return self._uniform_class(inputs, mask=dist.mask)

    def metrics(self, timestep: tf.Tensor) -> dict[str, float]:
        """What a report says of exploration."""
        if self._config.type != "EpsilonGreedy" or not self.is_used:
            return {}
        return {"cur_epsilon": float(self._epsilon(timestep))}

    def _epsilon(self, timestep: tf.Tensor) -> tf.Tensor:
        config = self._config
        steps = config.epsilon_timesteps or tf.maximum(self._planned // 4, _SHORTEST_FALL)
        schedule = config.epsilon_schedule or Schedule(
            ((0, config.initial_epsilon), (steps, config.final_epsilon))
        )
        epsilon = tf.minimum(self._value(schedule, timestep), 1.0)
        if config.random_timesteps:
            epsilon = tf.where(self._warms_up(timestep), 1.0, epsilon)
        return epsilon

    def _mixed_in(
        self, uniform: Distribution, greedy: Any, epsilon: tf.Tensor, seed: tf.Tensor
    ) -> tuple[Any, tf.Tensor]:
        """The greedy actions, of which a share `epsilon` is drawn from `uniform` instead."""
        random = uniform.sample(fold_seed(seed, -1))
        greedy = self._like(random, greedy)
        explores = random_uniform(dimensions(uniform.inputs)[:1], seed) < epsilon
        actions = where_rows(explores, random, greedy)
        probability = 1.0 - epsilon
        for taken, best in zip(tree.flatten(actions), tree.flatten(greedy), strict=True):
            same = tf.reduce_all(taken == best, list(range(1, taken.shape.rank)))
            probability = tf.where(same, probability, 0.0)
        return actions, tf.math.log(probability + epsilon * tf.exp(uniform.logp(actions)))

    def _add_noise(
        self, dist: Distribution, timestep: tf.Tensor, seed: tf.Tensor, state: list[tf.Tensor]
    ) -> tuple[Any, tf.Tensor, list[tf.Tensor]]:
        """The log-probability is the noise's density before the action is clipped.

        A discrete part is drawn anew, with the noise's standard deviation as the probability.
        """
        stddev = self._value(self._config.stddev, timestep)
        noises: list[tf.Tensor] = []
        actions, logp = [], 0.0
        for i, mean in enumerate(tree.flatten(dist.deterministic_sample())):
            if not isinstance(box := self._leaves[i], spaces.Box):
                uniform = cast(Nested, self._uniform(dist)).parts[i]
                chosen = self._mixed_in(uniform, mean, tf.minimum(stddev, 1.0), fold_seed(seed, i))
                actions.append(chosen[0])
                noises, logp = noises + state[i : i + 1], logp + chosen[1]
                continue
            normal = random_normal(dimensions(mean), fold_seed(seed, i))
            noise = stddev * normal
            if state:
                noise += (1.0 - self._config.ou_theta) * state[i]
                noises.append(noise)
            actions.append(tf.minimum(tf.maximum(mean + noise, box.low), box.high))
            density = -0.5 * (tf.square(normal) + math.log(2 * math.pi)) - tf.math.log(stddev)
            logp += tf.reduce_sum(reshape_tail(density, len(box.shape), [box.low.size]), -1)
        return tree.unflatten_as(self._structure, actions), logp, noises
