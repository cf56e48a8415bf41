"""Centres the gradient of each weight matrix, in every objective of any algorithm."""

import gymnasium as gym
import tensorflow as tf

import hookrl
from hookrl import hookimpl


class CentreGradients:
    @hookimpl(wrapper=True)
    def compute_gradients_fn(self):
        pairs = yield
        return [
            (g - tf.reduce_mean(g, 0) if g is not None and g.shape.rank == 2 else g, variable)
            for g, variable in pairs
        ]


if __name__ == "__main__":
    env = gym.make("CartPole-v1")
    spaces = env.observation_space, env.action_space
    policy = hookrl.get_policy("a2c")(*spaces, {"seed": 0}, hooks=[CentreGradients()])
    result = hookrl.train(policy, "CartPole-v1", steps=10_000)
    print("return:", hookrl.evaluate(policy, env).mean_return)
