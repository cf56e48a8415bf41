"""Returns and advantages. Every argument is time-major: `[time]` or `[time, env]`."""

from typing import Any

import tensorflow as tf


def _floats(*values: Any) -> list[tf.Tensor]:
    tensors = [tf.cast(value, tf.float32) for value in values]
    for tensor in tensors[1:]:
        tensor.shape.assert_is_compatible_with(tensors[0].shape)
    return tensors


def discounted_sum(values: Any, discounts: Any) -> tf.Tensor:
    """`y[t] = values[t] + discounts[t] · y[t + 1]`, with 0 after the last step. No gradient."""
    values, discounts = map(tf.stop_gradient, _floats(values, discounts))

    def step(later: tf.Tensor, now: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        value, discount = now
        return value + discount * later

    return tf.scan(step, (values, discounts), initializer=tf.zeros_like(values[0]), reverse=True)


def _continues(dones: Any, like: tf.Tensor) -> tf.Tensor:
    return tf.ones_like(like) if dones is None else 1.0 - tf.cast(dones, tf.float32)


def gae(
    rewards: Any, discounts: Any, values: Any, next_values: Any, lambda_: float, dones: Any = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Generalised advantages and their value targets (Schulman et al. 2016).

    `discounts` is γ, and 0 where the episode terminated. `next_values` belongs to each step's own
    next observation, so a truncated step bootstraps; `dones` stops the sum at any episode's end.
    """
    r_t, discount_t, v_tm1, v_t = _floats(rewards, discounts, values, next_values)
    td_errors = r_t + discount_t * v_t - v_tm1
    advantages = discounted_sum(td_errors, lambda_ * discount_t * _continues(dones, r_t))
    return advantages, tf.stop_gradient(advantages + v_tm1)


def vtrace(
    rewards: Any,
    discounts: Any,
    values: Any,
    next_values: Any,
    log_rhos: Any,
    dones: Any = None,
    *,
    clip_rho: float = 1.0,
    clip_pg_rho: float = 1.0,
    lambda_: float = 1.0,
) -> tuple[tf.Tensor, tf.Tensor]:
    """V-trace policy-gradient advantages and value targets (Espeholt et al. 2018).

    `log_rhos` is log π(a) − log μ(a), for the behaviour policy μ. `clip_rho` limits its weight in
    the value targets, and `clip_pg_rho` in the advantages. The rest is as in `gae`.
    """
    r_t, discount_t, v_tm1, v_t, log_rho = _floats(
        rewards, discounts, values, next_values, log_rhos
    )
    rho, carried = tf.exp(log_rho), discount_t * _continues(dones, r_t)
    td_errors = r_t + discount_t * v_t - v_tm1
    correction = discounted_sum(
        tf.minimum(rho, clip_rho) * td_errors, lambda_ * carried * tf.minimum(rho, 1.0)
    )
    later = tf.concat([correction[1:], tf.zeros_like(correction[:1])], 0)
    advantages = tf.minimum(rho, clip_pg_rho) * (td_errors + lambda_ * carried * later)
    return tf.stop_gradient(advantages), tf.stop_gradient(v_tm1 + correction)
