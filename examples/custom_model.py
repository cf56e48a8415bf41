"""Swaps in a residual Keras model, for any algorithm."""

import gymnasium as gym
import keras

import hookrl
from hookrl import hookimpl


class Residual:
    @hookimpl
    def make_model(self, policy, observation_space):
        obs = keras.Input(observation_space.shape)
        x = keras.layers.Dense(64)(obs)
        x = x + keras.layers.Dense(64, "relu")(keras.layers.LayerNormalization()(x))
        return keras.Model(obs, keras.layers.Dense(policy.num_outputs)(x))


if __name__ == "__main__":
    env = gym.make("CartPole-v1")
    spaces = env.observation_space, env.action_space
    policy = hookrl.get_policy("ppo")(*spaces, {"seed": 0}, hooks=[Residual()])
    result = hookrl.train(policy, "CartPole-v1", steps=10_000)
    print("return:", hookrl.evaluate(policy, env).mean_return)
