"""Keeps illegal actions out of acting and learning alike."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from hookrl import Config, Extension, HookRLError, Outputs, Policy, SampleBatch, hookimpl, option
from hookrl.ops import select


class ActionMaskConfig(Config):
    """The config of `action_mask`."""

    key: str = option("action_mask", "The mask's key in a Dict observation, or else in info.")


class ActionMask(Extension):
    """Masks actions by `obs["action_mask"]`, `info["action_mask"]` or `env.action_masks()`."""

    name = "action_mask"
    Config = ActionMaskConfig

    @hookimpl
    def validate_spaces(self, action_space: Any) -> None:
        if not isinstance(action_space, spaces.Discrete | spaces.MultiDiscrete):
            raise HookRLError(
                f"action_mask needs Discrete or MultiDiscrete actions: {action_space}."
            )

    @hookimpl
    def setup(self, policy: Policy) -> None:
        observations, key, shape = policy.observation_space, self.config.key, (policy.num_outputs,)
        actions: Any = policy.action_space
        self.sizes = np.ravel(getattr(actions, "nvec", shape)).tolist()
        self.in_obs = isinstance(observations, spaces.Dict) and key in observations.spaces
        if not self.in_obs:
            policy.add_info_column(key, shape, bool, method="action_masks")
        elif (given := observations[key].shape) != shape:  # type: ignore[index]
            raise HookRLError(f"obs[{key!r}] has shape {given}, and the mask needs {shape}.")

    def parts(self, mask: tf.Tensor) -> list[tf.Tensor]:
        """As numbers, since LiteRT cannot split booleans."""
        return tf.split(tf.cast(mask, tf.int32), self.sizes, 1)

    def mask(self, policy: Policy, batch: SampleBatch, exempt: Any) -> tf.Tensor:
        mask = tf.cast((batch["obs"] if self.in_obs else batch)[self.config.key], tf.bool)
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
            taken = tf.unstack(tf.reshape(outputs["actions"], [-1, len(self.sizes)]), axis=1)
            legal = [select(m, a) for m, a in zip(masks, taken, strict=True)]
            policy.check(
                tf.stack(legal) > 0,
                "An action_sampler_fn chose an action that the mask forbids. Sample from "
                "policy.distribution(input_dict), or pass its mask to your own distribution.",
            )

    @hookimpl
    def prepare_batch(self, policy: Policy, train_batch: SampleBatch) -> None:
        self.mask(policy, train_batch, exempt=False)
