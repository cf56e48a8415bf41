"""Explores by adding noise to the Q-values, less of it as time passes."""

import gymnasium as gym
import tensorflow as tf

import hookrl
from hookrl import hookimpl


class NoisyArgmax:
    @hookimpl
    def action_sampler_fn(self, policy, input_dict, explore, timestep, seed):
        q_values = scores = policy.distribution(input_dict).inputs
        if explore:
            scale = 1000 / (1000 + tf.cast(timestep, tf.float32))
            scores += scale * hookrl.ops.random_normal(tf.shape(q_values), seed)
        return tf.argmax(scores, 1), None, q_values, []


if __name__ == "__main__":
    env = gym.make("CartPole-v1")
    spaces = env.observation_space, env.action_space
    policy = hookrl.get_policy("dqn")(*spaces, {"seed": 0}, hooks=[NoisyArgmax()])
    result = hookrl.train(policy, "CartPole-v1", steps=10_000)
    print("return:", hookrl.evaluate(policy, env).mean_return)
