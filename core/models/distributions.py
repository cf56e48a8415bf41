"""Action distributions. Actions are in the policy's units, and log-probabilities are per row."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
import tree
from gymnasium import spaces

from hookrl.core.ops.random import fold_seed, random_normal, random_uniform
from hookrl.core.ops.transforms import dimensions, reshape_tail, select, zero_logps_from_actions

# Finite, so that a masked action's probability times its log-probability is 0 and not NaN.
_MASKED = -1e30
_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Distribution:
    """The base of action distributions. A subclass overrides the methods that it is used for.

    `inputs` is the model's output as it was given; `mask` is true for legal actions, or `None`.
    An algorithm's `continuous_distribution` is also given the action's `shape=`, and takes
    `inputs_per_element` inputs for each of its elements.
    """

    inputs_per_element: ClassVar[int] = 1
    inputs: tf.Tensor
    mask: tf.Tensor | None

    def __init__(self, inputs: Any, *, mask: Any = None) -> None:
        self.inputs = tf.convert_to_tensor(inputs, dtype_hint=tf.float32)
        self.mask = None if mask is None else tf.cast(mask, tf.bool)

    def sample(self, seed: tf.Tensor) -> Any:
        """Random actions, from a stateless seed."""
        raise self._lacks("sample")

    def deterministic_sample(self) -> Any:
        """The actions taken without exploration."""
        raise self._lacks("deterministic_sample")

    def logp(self, actions: Any) -> tf.Tensor:
        """The log-probability, or log-density, of each row's action."""
        raise self._lacks("logp")

    def entropy(self) -> tf.Tensor:
        """Each row's entropy."""
        raise self._lacks("entropy")

    def kl(self, other: Any) -> tf.Tensor:
        """Each row's KL(self ‖ other), for another of the same class."""
        raise self._lacks("kl")

    def sample_with_logp(self, seed: tf.Tensor) -> tuple[Any, tf.Tensor]:
        """Random actions and their log-probabilities."""
        actions = self.sample(seed)
        return actions, self.logp(actions)

    def score(self, actions: Any) -> tf.Tensor:
        """Where the inputs are Q-values: that of each row's action, or its mean over branches."""
        return select(self.inputs, actions)

    def _lacks(self, method: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} needs a method {method}.")


class Categorical(Distribution):
    """A softmax over the legal actions. `probs` and `log_probs` have one entry for each action.

    A row with no legal action, such as a terminated episode's last, counts as unmasked.
    """

    probs: tf.Tensor
    log_probs: tf.Tensor

    def __init__(self, inputs: Any, *, mask: Any = None) -> None:
        super().__init__(inputs, mask=mask)
        self._logits = self.inputs
        if self.mask is not None:
            self.mask |= ~tf.reduce_any(self.mask, -1, keepdims=True)
            self._logits = tf.where(self.mask, self.inputs, _MASKED)
        self.log_probs = tf.nn.log_softmax(self._logits)
        self.probs = tf.exp(self.log_probs)

    def sample(self, seed: tf.Tensor) -> tf.Tensor:
        gumbel = -tf.math.log(-tf.math.log(random_uniform(dimensions(self.inputs), seed)))
        return tf.argmax(self.log_probs + gumbel, -1, tf.int32)

    def deterministic_sample(self) -> tf.Tensor:
        return tf.argmax(self._logits, -1, tf.int32)

    def logp(self, actions: Any) -> tf.Tensor:
        return select(self.log_probs, actions)

    def _expect(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(self.probs * tf.where(self.probs > 0, values, 0.0), -1)

    def entropy(self) -> tf.Tensor:
        return -self._expect(self.log_probs)

    def kl(self, other: "Categorical") -> tf.Tensor:
        return self._expect(self.log_probs - other.log_probs)


class Nested(Distribution):
    """Independent distributions over the leaves of `structure`, whose inputs lie side by side.

    `parts` has each leaf's distribution class and number of inputs, in dm-tree's order. The
    attribute `parts` has their distributions. The mask covers the discrete ones alone.
    """

    parts: list[Distribution]

    def __init__(
        self,
        inputs: Any,
        structure: Any,
        parts: Sequence[tuple[Callable[..., Distribution], int]],
        *,
        mask: Any = None,
    ) -> None:
        super().__init__(inputs, mask=mask)
        self._structure = structure
        sizes = [size for _, size in parts]
        # LiteRT cannot split booleans.
        widths = [
            _mask_width(*pair) for pair in itertools.zip_longest(tree.flatten(structure), sizes)
        ]
        bounds = itertools.pairwise(itertools.accumulate(widths, initial=0))
        masks = [None if self.mask is None or a == b else self.mask[..., a:b] for a, b in bounds]
        pieces = zip(parts, tf.split(self.inputs, sizes, -1), masks, strict=True)
        self.parts = [make(x) if m is None else make(x, mask=m) for (make, _), x, m in pieces]

    def _join(self, leaves: list[tf.Tensor]) -> Any:
        return tree.unflatten_as(self._structure, leaves)

    def _split(self, actions: Any) -> list[Any]:
        return list(tree.flatten_up_to(self._structure, actions))

    def sample(self, seed: tf.Tensor) -> Any:
        return self.sample_with_logp(seed)[0]

    def sample_with_logp(self, seed: tf.Tensor) -> tuple[Any, tf.Tensor]:
        drawn = [part.sample_with_logp(fold_seed(seed, i)) for i, part in enumerate(self.parts)]
        return self._join([x for x, _ in drawn]), tf.add_n([logp for _, logp in drawn])

    def deterministic_sample(self) -> Any:
        return self._join([part.deterministic_sample() for part in self.parts])

    def logp(self, actions: Any) -> tf.Tensor:
        return tf.add_n([p.logp(x) for p, x in zip(self.parts, self._split(actions), strict=True)])

    def entropy(self) -> tf.Tensor:
        return tf.add_n([part.entropy() for part in self.parts])

    def kl(self, other: "Nested") -> tf.Tensor:
        return tf.add_n([p.kl(q) for p, q in zip(self.parts, other.parts, strict=True)])

    def score(self, actions: Any) -> tf.Tensor:
        branches = [len(getattr(part, "parts", [part])) for part in self.parts]
        given = zip(self.parts, self._split(actions), branches, strict=True)
        return tf.add_n([part.score(x) * count for part, x, count in given]) / sum(branches)


def _mask_width(space: Any, inputs: int) -> int:
    if isinstance(space, spaces.MultiBinary):
        return 2 * math.prod(space.shape)
    return 0 if isinstance(space, spaces.Box) else inputs


class MultiCategorical(Nested):
    """One categorical for each element of `input_lens`, which has the shape of an action."""

    def __init__(self, inputs: Any, input_lens: Any, *, mask: Any = None) -> None:
        self._shape = np.shape(input_lens)
        parts = [(Categorical, int(size)) for size in np.ravel(input_lens)]
        super().__init__(inputs, None, parts, mask=mask)

    def _join(self, leaves: list[tf.Tensor]) -> tf.Tensor:
        return reshape_tail(tf.stack(leaves, -1), 1, self._shape)

    def _split(self, actions: Any) -> list[Any]:
        flat = reshape_tail(tf.convert_to_tensor(actions), len(self._shape), [len(self.parts)])
        return list(tf.unstack(flat, axis=-1))


class Elementwise(Distribution):
    """Independent elements, flat in the inputs and of `shape` in an action."""

    def __init__(self, inputs: Any, *, shape: Sequence[int] | None = None) -> None:
        super().__init__(inputs)
        self._size = self.inputs.shape[-1] // self.inputs_per_element
        self._shape = [self._size] if shape is None else list(shape)

    def _shaped(self, flat: tf.Tensor) -> tf.Tensor:
        return reshape_tail(flat, 1, self._shape)

    def _flat(self, actions: Any) -> tf.Tensor:
        return reshape_tail(tf.cast(actions, tf.float32), len(self._shape), [self._size])


class Bernoulli(Elementwise):
    """Independent bits; the inputs are their logits. A mask has each bit's 0 and then its 1."""

    def __init__(
        self, inputs: Any, *, shape: Sequence[int] | None = None, mask: Any = None
    ) -> None:
        super().__init__(inputs, shape=shape)
        self.logits = self.inputs
        if mask is not None:
            self.mask, legal = tf.cast(mask, tf.bool), tf.cast(mask, tf.float32)
            forced = legal[..., 0::2] - legal[..., 1::2]
            self.logits = tf.where(forced == 0, self.inputs, forced * _MASKED)

    def sample(self, seed: tf.Tensor) -> tf.Tensor:
        bits = random_uniform(dimensions(self.inputs), seed) < tf.sigmoid(self.logits)
        return self._shaped(tf.cast(bits, tf.int32))

    def deterministic_sample(self) -> tf.Tensor:
        return self._shaped(tf.cast(self.logits > 0, tf.int32))

    def logp(self, actions: Any) -> tf.Tensor:
        return -_cross_entropy(self.logits, self._flat(actions))

    def entropy(self) -> tf.Tensor:
        return _cross_entropy(self.logits, tf.sigmoid(self.logits))

    def kl(self, other: "Bernoulli") -> tf.Tensor:
        return _cross_entropy(other.logits, tf.sigmoid(self.logits)) - self.entropy()


def _cross_entropy(logits: tf.Tensor, ones: tf.Tensor) -> tf.Tensor:
    on, off = tf.nn.softplus(-logits), tf.nn.softplus(logits)
    return tf.reduce_sum(ones * on + (1.0 - ones) * off, -1)


class DiagGaussian(Elementwise):
    """Independent Gaussians. The inputs are their `mean`, and then their `log_std`."""

    mean: tf.Tensor
    log_std: tf.Tensor
    inputs_per_element = 2

    def __init__(self, inputs: Any, *, shape: Sequence[int] | None = None) -> None:
        super().__init__(inputs, shape=shape)
        self.mean, self.log_std = tf.split(self.inputs, 2, -1)

    def _draw(self, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        noise = random_normal(dimensions(self.mean), seed)
        return self.mean + tf.exp(self.log_std) * noise, noise

    def _log_density(self, noise: tf.Tensor) -> tf.Tensor:
        return -tf.reduce_sum(0.5 * tf.square(noise) + self.log_std + _HALF_LOG_2PI, -1)

    def sample(self, seed: tf.Tensor) -> tf.Tensor:
        return self._shaped(self._draw(seed)[0])

    def deterministic_sample(self) -> tf.Tensor:
        return self._shaped(self.mean)

    def logp(self, actions: Any) -> tf.Tensor:
        return self._log_density((self._flat(actions) - self.mean) * tf.exp(-self.log_std))

    def entropy(self) -> tf.Tensor:
        return tf.reduce_sum(self.log_std + 0.5 + _HALF_LOG_2PI, -1)

    def kl(self, other: "DiagGaussian") -> tf.Tensor:
        spread = tf.exp(2 * self.log_std) + tf.square(self.mean - other.mean)
        terms = other.log_std - self.log_std + 0.5 * spread * tf.exp(-2 * other.log_std) - 0.5
        return tf.reduce_sum(terms, -1)


class SquashedGaussian(DiagGaussian):
    """The tanh of a diagonal Gaussian whose log standard deviations are clipped to [-20, 2]."""

    def __init__(self, inputs: Any, *, shape: Sequence[int] | None = None) -> None:
        super().__init__(inputs, shape=shape)
        self.log_std = tf.clip_by_value(self.log_std, -20.0, 2.0)

    @staticmethod
    def _log_slope(x: tf.Tensor) -> tf.Tensor:
        """log(1 − tanh²x), in a form that stays finite for large x."""
        return 2.0 * (math.log(2.0) - x - tf.nn.softplus(-2.0 * x))

    def sample(self, seed: tf.Tensor) -> tf.Tensor:
        return tf.tanh(super().sample(seed))

    def sample_with_logp(self, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        raw, noise = self._draw(seed)
        logp = self._log_density(noise) - tf.reduce_sum(self._log_slope(raw), -1)
        return self._shaped(tf.tanh(raw)), logp

    def deterministic_sample(self) -> tf.Tensor:
        return tf.tanh(super().deterministic_sample())

    def logp(self, actions: Any) -> tf.Tensor:
        raw = tf.atanh(tf.clip_by_value(tf.cast(actions, tf.float32), -1 + 1e-6, 1 - 1e-6))
        return super().logp(raw) - tf.reduce_sum(self._log_slope(self._flat(raw)), -1)

    def entropy(self) -> tf.Tensor:
        """By Gauss-Hermite quadrature, as it has no closed form."""
        nodes, weights = _quadrature()
        raw = self.mean[..., None] + tf.exp(self.log_std)[..., None] * nodes
        return super().entropy() + tf.reduce_sum(self._log_slope(raw) * weights, [-2, -1])


@functools.cache
def _quadrature() -> tuple[Any, Any]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(64)
    return nodes.astype(np.float32), (weights / weights.sum()).astype(np.float32)


class Deterministic(Elementwise):
    """The inputs are the action: `logp` is 0 for it and `-inf` for any other."""

    def sample(self, seed: tf.Tensor) -> tf.Tensor:
        return self.deterministic_sample()

    def deterministic_sample(self) -> tf.Tensor:
        return self._shaped(self.inputs)

    def logp(self, actions: Any) -> tf.Tensor:
        # Scaling to the environment's units and back rounds.
        same = tf.reduce_all(
            tf.abs(self._flat(actions) - self._flat(self.deterministic_sample())) <= 1e-5, -1
        )
        return tf.where(same, 0.0, -math.inf)

    def entropy(self) -> tf.Tensor:
        return zero_logps_from_actions(self.inputs)

    def kl(self, other: "Deterministic") -> tf.Tensor:
        return -other.logp(self.deterministic_sample())


DistributionClass = Callable[..., Distribution]


def distribution_for(structure: Any, algorithm: Any) -> tuple[DistributionClass, int]:
    """An algorithm's distribution class for a nest of spaces, and how many inputs it takes."""

    def with_two_values(leaf: Any) -> Any:
        is_bits = isinstance(leaf, spaces.MultiBinary)
        return spaces.MultiDiscrete(np.full(leaf.shape, 2)) if is_bits else leaf

    if algorithm.acts_on_q_values:
        structure = tree.map_structure(with_two_values, structure)
    continuous = algorithm.continuous_distribution or DiagGaussian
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
