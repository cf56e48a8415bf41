"""Quantile regression DQN (Dabney et al. 2018), as a distribution of its own."""

import keras
import tensorflow as tf

import hookrl
from hookrl import hookimpl
from hookrl.ops import huber_loss, select

SimpleQ = hookrl.get_policy("simple_q").algorithm


class QRDQNConfig(SimpleQ.Config):
    num_quantiles: int = hookrl.option(32, "Quantiles of each action's return.", minimum=1)


class QuantileHead(keras.layers.Dense):
    def __init__(self, actions, quantiles):
        super().__init__(actions * quantiles)
        self.layout = (-1, quantiles, actions)

    def call(self, features):
        quantiles = tf.reshape(super().call(features), self.layout)
        return {"action_dist_inputs": tf.reduce_mean(quantiles, 1), "quantiles": quantiles}


class QRDQN(SimpleQ):
    """Learns quantiles of the return. Acting, `td_target` and the stats are `simple_q`'s."""

    Config = QRDQNConfig
    presets = None
    hook_api_version = 1

    @hookimpl
    def make_model(self, policy, config):
        head = QuantileHead(policy.num_outputs, config.num_quantiles)
        return policy.build_model(head, values=["action_dist_inputs", "quantiles"])

    @hookimpl
    def loss(self, policy, train_batch, outputs):
        a_t = policy.distribution(
            train_batch, policy.target_model, next=True
        ).deterministic_sample()
        following = policy.forward(train_batch.next(), policy.target_model)["quantiles"]
        z_t = select(following, a_t[:, None])
        # r + γz, as a spread around td_target, so that extensions such as munchausen carry over.
        spread = train_batch["discounts"][:, None] * (z_t - tf.reduce_mean(z_t, 1, keepdims=True))
        target = tf.stop_gradient(policy.hook.td_target(train_batch=train_batch)[:, None] + spread)

        now = policy.forward(train_batch)
        errors = (
            target[:, None, :]
            - select(now["quantiles"], train_batch["actions"][:, None])[..., None]
        )
        count = policy.config.num_quantiles
        levels = (tf.range(count, dtype=tf.float32)[:, None] + 0.5) / count
        costs = huber_loss(errors, policy.return_scale / 25)  # A wide one would fit expectiles.
        costs *= tf.abs(levels - tf.cast(errors < 0, tf.float32))
        outputs.update(q_values=now["action_dist_inputs"], td_error=-tf.reduce_mean(errors, [1, 2]))
        return train_batch.mean(train_batch["weights"] * tf.reduce_sum(tf.reduce_mean(costs, 2), 1))
