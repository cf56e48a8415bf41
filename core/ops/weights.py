"""Functions on gradients and weights."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tree

from hookrl.core.base.errors import ConfigError, did_you_mean
from hookrl.core.ops.run_time import run_time_number


def global_norm(gradients: Any) -> tf.Tensor:
    """The L2 norm of all the tensors of a nest together, leaving out `None`."""
    squares = [tf.reduce_sum(tf.square(g)) for g in tree.flatten(gradients) if g is not None]
    return tf.sqrt(tf.add_n(squares)) if squares else tf.constant(0.0)


def clip_gradients(
    gradients: Any, grad_clip: float | None, grad_clip_by: str = "global_norm"
) -> tuple[Any, tf.Tensor]:
    """A list or dict of gradients, clipped, and their global norm before clipping.

    `"value"` limits each element, `"norm"` each tensor's norm, and `"global_norm"` the norm of
    them all. A `None` gradient stays `None`, and `grad_clip=None` clips nothing.
    """
    norm = global_norm(gradients)
    return clipped(gradients, norm, grad_clip, grad_clip_by), norm


def clipped(gradients: Any, norm: tf.Tensor, grad_clip: Any, grad_clip_by: str) -> Any:
    """The gradients of `clip_gradients`, given their global norm."""
    rules: dict[str, Callable[[tf.Tensor, float], tf.Tensor]] = {
        "value": lambda g, limit: tf.clip_by_value(g, -limit, limit),
        "norm": lambda g, limit: g * (limit / tf.maximum(global_norm(g), limit)),
        "global_norm": lambda g, limit: g * (limit / tf.maximum(norm, limit)),
    }
    if grad_clip_by not in rules:
        hint = did_you_mean(grad_clip_by, rules)
        raise ConfigError(f"grad_clip_by cannot be {grad_clip_by!r}.{hint}")
    if grad_clip is None:
        return gradients
    clip = rules[grad_clip_by]
    return tree.map_structure(lambda g: g if g is None else clip(g, grad_clip), gradients)


def update_target_network(main_net: Any, target_net: Any, tau: float = 1.0) -> None:
    """Set `target ← tau · main + (1 − tau) · target`. Random-seed state is left alone."""
    shares = [] if tau == 1.0 else [run_time_number(x, tf.float64) for x in (tau, 1.0 - tau)]
    for online, target in zip(main_net.weights, target_net.weights, strict=True):
        if online is target:  # A layer that both share.
            continue
        if tau == 1.0 or not tf.as_dtype(target.dtype).is_floating:
            target.assign(tf.convert_to_tensor(online))
        else:
            taken, kept = (tf.cast(share, target.dtype) for share in shares)
            target.assign(taken * online + kept * target)
    if scale := getattr(target_net, "lagging_scale", None):
        scale.follow(*(tf.cast(share, tf.float32) for share in shares or (1.0, 0.0)))
