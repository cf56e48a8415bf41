"""How an actor learns from a critic whose actions have discrete parts, which pass no gradient."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tree
from gymnasium import spaces

from hookrl import Seed
from hookrl.distributions import Bernoulli, Categorical, Distribution, Nested
from hookrl.ops import fold_seed, random_uniform


def leaves_of(space: Any) -> list[Any]:
    """The spaces of the arrays of a value, in the order of `tree.flatten`."""
    if isinstance(space, spaces.Dict):
        return [leaf for key in sorted(space) for leaf in leaves_of(space[key])]
    if isinstance(space, spaces.Tuple):
        return [leaf for part in space for leaf in leaves_of(part)]
    return [space]


def boxes_in(space: Any) -> list[spaces.Box]:
    return [leaf for leaf in leaves_of(space) if isinstance(leaf, spaces.Box)]


def combined(amounts: Any, choices: Any) -> Any:
    """The `Box` parts of some actions, with the discrete parts of others."""
    return tree.map_structure(lambda x, y: x if x.dtype.is_floating else y, amounts, choices)


def change_amounts(actions: Any, change: Callable[[tf.Tensor, Seed], Any], seed: Seed) -> Any:
    """With `change(part, seed)` for each `Box` part."""
    leaves = tree.flatten(actions)
    seeds = [fold_seed(seed, place) if place else seed for place in range(len(leaves))]
    changed = [
        change(x, s) if x.dtype.is_floating else x for x, s in zip(leaves, seeds, strict=True)
    ]
    return tree.unflatten_as(actions, changed)


def choices_of(dist: Any, actions: Any) -> list[tuple[Distribution, tf.Tensor]]:
    """The distribution and the value of each discrete part."""
    parts = dist.parts if tree.is_nested(actions) else [dist]
    pairs = zip(parts, tree.flatten(actions), strict=True)
    return [(part, x) for part, x in pairs if x.dtype.is_integer]


def choice_logp(dist: Distribution, actions: Any) -> tf.Tensor:
    return tf.add_n([part.logp(x) for part, x in choices_of(dist, actions)])


def most_entropy(dist: Distribution) -> tf.Tensor:
    """That of a discrete part, if all of its legal values were as likely."""
    if isinstance(dist, Nested):
        return tf.add_n([most_entropy(part) for part in dist.parts])
    kind = Bernoulli if isinstance(dist, Bernoulli) else Categorical
    return kind(tf.zeros_like(dist.inputs), mask=dist.mask).entropy()


def value_and_entropy(
    dist: Distribution, value_of: Callable[[Any], tf.Tensor], seed: Seed
) -> tuple[tf.Tensor, tf.Tensor]:
    """From one drawn action, with the gradients that their expectations have.

    The discrete parts are drawn once more, and the better of the two draws becomes more likely
    (Kool et al. 2019). That costs nothing where no gradient is taken.
    """
    actions, logp = dist.sample_with_logp(seed)
    value = value_of(actions)
    if not (choices := choices_of(dist, actions)):
        return value, -logp
    others = combined(actions, dist.sample(fold_seed(seed, -1)))
    lead = tf.stop_gradient(value - value_of(others))
    own = choice_logp(dist, actions)
    value += tf.grad_pass_through(tf.zeros_like)(0.5 * lead * (own - choice_logp(dist, others)))
    return value, own - logp + tf.add_n([part.entropy() for part, _ in choices])


def nearby_choices(actions: Any, uniform: Distribution, seed: Seed) -> Any:
    """The same actions, with about one of their discrete elements drawn from `uniform`."""
    own, drawn = tree.flatten(actions), tree.flatten(uniform.sample(seed))
    count = sum(x.shape[1:].num_elements() for x in own if x.dtype.is_integer)
    for place, x in enumerate(own):
        if x.dtype.is_integer:
            changes = random_uniform(tf.shape(x), fold_seed(seed, -1 - place)) < 1 / count
            own[place] = tf.where(changes, drawn[place], x)
    return tree.unflatten_as(actions, own)
