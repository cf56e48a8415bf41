"""The distribution that belongs to an action space."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tree
from gymnasium import spaces

from hookrl.core.models.distributions import (
    Bernoulli,
    Categorical,
    Distribution,
    Elementwise,
    MultiCategorical,
    Nested,
)
from hookrl.core.ops.random import random_normal, random_uniform
from hookrl.core.ops.transforms import dimensions

DistributionClass = Callable[..., Distribution]


def distribution_for(structure: Any, continuous: Any) -> tuple[DistributionClass, int]:
    """The distribution class for a nest of spaces, and how many inputs it takes."""
    size = getattr(continuous, "inputs_per_element", 1)
    return _build(structure, lambda box: (functools.partial(continuous, shape=box.shape), size))


def uniform_for(structure: Any) -> tuple[DistributionClass, int]:
    """Like `distribution_for`; with zeros as its inputs it is uniform over the legal actions."""
    return _build(structure, lambda box: (functools.partial(_UniformBox, box=box), 1))


def _build(structure: Any, for_box: Callable[[Any], Any]) -> tuple[DistributionClass, int]:
    if isinstance(structure, spaces.Discrete):
        return Categorical, int(structure.n)
    if isinstance(structure, spaces.MultiDiscrete):
        sizes = structure.nvec
        return functools.partial(MultiCategorical, input_lens=sizes), int(sizes.sum())
    if isinstance(structure, spaces.MultiBinary):
        return functools.partial(Bernoulli, shape=structure.shape), math.prod(structure.shape)
    if isinstance(structure, spaces.Box):
        make, per_element = for_box(structure)
        return make, per_element * math.prod(structure.shape)
    parts = [_build(leaf, for_box) for leaf in tree.flatten(structure)]
    return functools.partial(Nested, structure=structure, parts=parts), sum(n for _, n in parts)


class _UniformBox(Elementwise):
    """Uniform in the bounded elements of a `Box`, and standard normal in the others."""

    def __init__(self, inputs: Any, box: spaces.Box) -> None:
        super().__init__(inputs, shape=box.shape)
        low, high = box.low.ravel(), box.high.ravel()
        self._bounded = np.isfinite(low) & np.isfinite(high) & (low < high)
        self._low = np.where(self._bounded, low, 0).astype(np.float32)
        self._width = np.where(self._bounded, high, 1).astype(np.float32) - self._low

    def sample(self, seed: tf.Tensor) -> tf.Tensor:
        shape = dimensions(self.inputs)
        drawn = self._low + self._width * random_uniform(shape, seed)
        if not self._bounded.all():
            drawn = tf.where(self._bounded, drawn, random_normal(shape, seed))
        return self._shaped(drawn)

    def logp(self, actions: Any) -> tf.Tensor:
        normal = -0.5 * (tf.square(self._flat(actions)) + math.log(2 * math.pi))
        return tf.reduce_sum(tf.where(self._bounded, -np.log(self._width), normal), -1)
