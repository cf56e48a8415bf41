"""The maths of reinforcement learning as pure tensor functions, eager or compiled."""

from hookrl.core.ops.losses import (
    explained_variance,
    huber_loss,
    l2_loss,
    reduce_mean_ignore_inf,
    warn_if_infinite_kl_divergence,
)
from hookrl.core.ops.random import fold_seed, random_normal, random_uniform
from hookrl.core.ops.returns import discounted_sum, gae, vtrace
from hookrl.core.ops.transforms import (
    flatten_inputs_to_1d_tensor,
    inverse_symlog,
    one_hot,
    select,
    symlog,
    two_hot,
    zero_logps_from_actions,
)
from hookrl.core.ops.weights import clip_gradients, update_target_network
from hookrl.core.xla.control_flow import when

__all__ = [
    "clip_gradients",
    "discounted_sum",
    "explained_variance",
    "flatten_inputs_to_1d_tensor",
    "fold_seed",
    "gae",
    "huber_loss",
    "inverse_symlog",
    "l2_loss",
    "one_hot",
    "random_normal",
    "random_uniform",
    "reduce_mean_ignore_inf",
    "select",
    "symlog",
    "two_hot",
    "update_target_network",
    "vtrace",
    "warn_if_infinite_kl_divergence",
    "when",
    "zero_logps_from_actions",
]
