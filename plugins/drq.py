"""Random shifts of images, as in DrQ (Kostrikov et al. 2021)."""

from typing import Any

import numpy as np
import tensorflow as tf
import tree
from gymnasium import spaces

from hookrl import Config, Extension, HookRLError, Policy, Seed, hookimpl, option
from hookrl.ops import fold_seed, random_uniform
from hookrl.plugins.mixed_actions import leaves_of


class DrQConfig(Config):
    """The config of `drq`."""

    pad: int = option(4, "The largest shift along each axis, in pixels.", minimum=1)


def image_axes(space: Any) -> tuple[int, ...]:
    """The axes of an image's height and width in a batch; none for another space."""
    shape = space.shape if isinstance(space, spaces.Box) else ()
    if len(shape) == 2 and space.dtype == np.uint8:
        axes = (1, 2)
    elif len(shape) in (3, 4):
        channels_first = shape[-3] < min(shape[-2:])
        last = len(shape) if channels_first else len(shape) - 1
        axes = (last - 1, last)
    else:
        return ()
    return axes if min(shape[axis - 1] for axis in axes) >= 5 else ()


def axes_in(space: Any, obs: Any) -> Any:
    """`image_axes` in the structure of `obs`. A part of varying size is left as it is."""
    if isinstance(space, spaces.Dict):
        return [axes for key in sorted(space) for axes in axes_in(space[key], obs[key])]
    if isinstance(space, spaces.Tuple):
        return [axes for pair in zip(space, obs, strict=True) for axes in axes_in(*pair)]
    return [image_axes(space)] * len(tree.flatten(obs))


class DrQ(Extension):
    """Shifts each image that a loss reads by a few pixels, and repeats its edge into the gap."""

    name = "drq"
    Config = DrQConfig

    @hookimpl
    def setup(self, policy: Policy) -> None:
        if not any(map(image_axes, leaves_of(policy.observation_space))):
            raise HookRLError(f"drq needs an image among {policy.observation_space}.")
        if hasattr(policy.hook, "advantages"):
            raise HookRLError(
                "drq would make a policy gradient wrong, as the actions were not chosen from the "
                "shifted images. Use it with an algorithm that learns Q-values, or with bc."
            )

    def shifted(self, images: tf.Tensor, axis: int, seed: Seed) -> tf.Tensor:
        pad, size = self.config.pad, images.shape[axis]
        drawn = random_uniform([tf.shape(images)[0], 1], seed)
        shifts = tf.cast(drawn * (2 * pad + 1), tf.int32) - pad
        places = tf.clip_by_value(tf.range(size) + shifts, 0, size - 1)
        return tf.gather(images, places, axis=axis, batch_dims=1)

    @hookimpl
    def transform_observation(self, policy: Policy, obs: Any, seed: Seed) -> Any:
        leaves = tree.flatten(obs)
        for place, axes in enumerate(axes_in(policy.observation_space, obs)):
            for axis in axes:
                leaves[place] = self.shifted(
                    leaves[place], axis, fold_seed(fold_seed(seed, place), axis)
                )
        return tree.unflatten_as(obs, leaves)
