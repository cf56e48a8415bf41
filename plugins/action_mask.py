"""Keeps illegal actions out of acting and learning alike."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tree
from gymnasium import spaces

from hookrl import Config, Extension, HookRLError, Outputs, Policy, SampleBatch, hookimpl, option
from hookrl.ops import flatten_inputs_to_1d_tensor, select
from hookrl.plugins.mixed_actions import leaves_of


class ActionMaskConfig(Config):
    """The config of `action_mask`."""

    key: str = option("action_mask", "The mask's key in a Dict observation, or else in info.")


def choices_in(space: Any) -> list[int]:
    """How many values each discrete element of one part has."""
    if isinstance(space, spaces.Box):
        return []
    if isinstance(space, spaces.MultiBinary):
        return [2] * int(np.prod(space.shape))
    return list(np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist())


def places_in(space: Any, places: Iterator[int]) -> Any:
    """Each part's places in a flat mask, which follows the order in which the space has them."""
    if isinstance(space, spaces.Dict):
        return {key: places_in(part, places) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return [places_in(part, places) for part in space]
    return np.array([next(places) for _ in range(sum(choices_in(space)))], int)


class ActionMask(Extension):
    """Masks actions by `obs["action_mask"]`, `info["action_mask"]` or `env.action_masks()`."""

    name = "action_mask"
    Config = ActionMaskConfig

    @hookimpl
    def validate_spaces(self, action_space: Any) -> None:
        self.sizes = [size for leaf in leaves_of(action_space) for size in choices_in(leaf)]
        if not self.sizes:
            raise HookRLError(f"action_mask needs actions with a discrete part: {action_space}.")

    @hookimpl
    def setup(self, policy: Policy) -> None:
        observations, key, shape = policy.observation_space, self.config.key, (sum(self.sizes),)
        self.order = np.concatenate(tree.flatten(places_in(policy.action_space, itertools.count())))
        self.in_obs = isinstance(observations, spaces.Dict) and key in observations.spaces
        if not self.in_obs:
            policy.add_info_column(key, shape, bool, method="action_masks")
            return
        given = observations[key]  # type: ignore[index]
        if isinstance(given, spaces.Dict | spaces.Tuple):  # A mask for each discrete part.
            self.order = np.arange(len(self.order))
            found = [int(np.prod(leaf.shape)) for leaf in leaves_of(given)]
            by_part = [sum(x) for x in map(choices_in, leaves_of(policy.action_space)) if x]
            if found not in (by_part, self.sizes):
                raise HookRLError(f"obs[{key!r}] has the sizes {found}, and needs {by_part}.")
        elif given.shape != shape:
            raise HookRLError(f"obs[{key!r}] has shape {given.shape}, and the mask needs {shape}.")

    def parts(self, mask: tf.Tensor) -> list[tf.Tensor]:
        """As numbers, since LiteRT cannot split booleans."""
        return tf.split(tf.cast(mask, tf.int32), self.sizes, 1)

    def mask(self, policy: Policy, batch: SampleBatch, exempt: Any) -> tf.Tensor:
        mask = flatten_inputs_to_1d_tensor(
            (batch["obs"] if self.in_obs else batch)[self.config.key]
        )
        if (np.diff(self.order) < 0).any():
            mask = tf.gather(mask, self.order, axis=1)
        mask = tf.cast(mask, tf.bool)
        legal = tf.stack([tf.reduce_max(part, 1) for part in self.parts(mask)]) > 0
        exempt |= tf.logical_not(batch.get("valid", True))
        policy.check(legal | exempt, "The action mask leaves no legal action.")
        return mask

    @hookimpl(wrapper=True)
    def action_distribution_fn(self, policy: Policy, input_dict: SampleBatch) -> Any:
        inputs, dist_class, state_out = yield
        # Nothing is chosen after a termination. prepare_batch checks the observation before it.
        mask = self.mask(policy, input_dict, exempt=input_dict.get("terminateds", False))
        return inputs, functools.partial(dist_class, mask=mask), state_out

    @hookimpl
    def extra_action_out_fn(
        self, policy: Policy, input_dict: SampleBatch, outputs: Outputs
    ) -> None:
        if "env_actions" not in outputs:  # A shield has the last word.
            masks = self.parts(self.mask(policy, input_dict, exempt=False))
            choices = [x for x in tree.flatten(outputs["actions"]) if x.dtype.is_integer]
            taken = tf.unstack(flatten_inputs_to_1d_tensor(choices), axis=1)
            legal = [select(m, a) for m, a in zip(masks, taken, strict=True)]
            policy.check(
                tf.stack(legal) > 0,
                "An action_sampler_fn chose an action that the mask forbids. Sample from "
                "policy.distribution(input_dict), or pass its mask to your own distribution.",
            )

    @hookimpl
    def prepare_batch(self, policy: Policy, train_batch: SampleBatch) -> None:
        self.mask(policy, train_batch, exempt=False)
