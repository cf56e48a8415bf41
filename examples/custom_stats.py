"""Reports how far the best action's Q-value is ahead of the second best."""

import gymnasium as gym
import tensorflow as tf

import hookrl
from hookrl import hookimpl


class ActionGap:
    @hookimpl
    def stats_fn(self, train_batch, outputs):
        best = tf.math.top_k(outputs["q_values"], 2).values
        return {"action_gap": train_batch.mean(best[:, 0] - best[:, 1])}


if __name__ == "__main__":
    env = gym.make("CartPole-v1")
    spaces = env.observation_space, env.action_space
    policy = hookrl.get_policy("dqn")(*spaces, {"seed": 0}, hooks=[ActionGap()])
    result = hookrl.train(policy, "CartPole-v1", steps=10_000)
    print("action gap:", result.metrics[-1]["action_gap"])
