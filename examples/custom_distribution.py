"""Gives PPO a Laplace distribution in place of its Gaussian."""

import gymnasium as gym
import tensorflow as tf

import hookrl
from hookrl import hookimpl


class Laplace(hookrl.distributions.Distribution):
    def __init__(self, inputs):
        super().__init__(inputs)
        self.centre, self.log_scale = tf.split(self.inputs, 2, -1)

    def sample(self, seed):
        u = hookrl.ops.random_uniform(tf.shape(self.centre), seed) - 0.5
        return self.centre - tf.exp(self.log_scale) * tf.sign(u) * tf.math.log1p(-2 * tf.abs(u))

    def deterministic_sample(self):
        return self.centre

    def logp(self, actions):
        distance = tf.abs(actions - self.centre) * tf.exp(-self.log_scale)
        return -tf.reduce_sum(distance + self.log_scale + tf.math.log(2.0), -1)

    def entropy(self):
        return tf.reduce_sum(1 + self.log_scale + tf.math.log(2.0), -1)


class UseLaplace:
    @hookimpl(wrapper=True)
    def action_distribution_fn(self):
        inputs, _, state_out = yield
        return inputs, Laplace, state_out


if __name__ == "__main__":
    env = gym.make("Pendulum-v1")
    spaces = env.observation_space, env.action_space
    policy = hookrl.get_policy("ppo")(*spaces, {"seed": 0}, hooks=[UseLaplace()])
    result = hookrl.train(policy, "Pendulum-v1", steps=10_000)
    print("return:", hookrl.evaluate(policy, env).mean_return)
