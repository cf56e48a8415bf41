"""Replaces the Huber loss of a Q-learner with log-cosh."""

import gymnasium as gym
import tensorflow as tf

import hookrl
from hookrl import Outputs, Policy, SampleBatch, Tensor, hookimpl


class LogCosh:
    @hookimpl
    def loss(self, policy: Policy, train_batch: SampleBatch, outputs: Outputs) -> Tensor:
        q_values = policy.distribution(train_batch).inputs
        target = tf.stop_gradient(policy.hook.td_target(train_batch=train_batch))
        error = hookrl.ops.select(q_values, train_batch["actions"]) - target
        outputs.update(q_values=q_values, td_error=error)
        return train_batch.mean(error + tf.nn.softplus(-2 * error) - tf.math.log(2.0))


if __name__ == "__main__":
    env = gym.make("CartPole-v1")
    spaces = env.observation_space, env.action_space
    policy = hookrl.get_policy("dqn")(*spaces, {"seed": 0}, hooks=[LogCosh()])
    result = hookrl.train(policy, "CartPole-v1", steps=10_000)
    print("return:", hookrl.evaluate(policy, env).mean_return)
