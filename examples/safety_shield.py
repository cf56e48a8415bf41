"""Overrules the policy when the pole is falling. It still learns from what it chose."""

import gymnasium as gym
import tensorflow as tf

import hookrl
from hookrl import hookimpl


class Shield:
    @hookimpl(wrapper=True)
    def action_sampler_fn(self, obs_batch, outputs):
        actions, *rest = yield
        falling = obs_batch[:, 2] + 0.5 * obs_batch[:, 3]
        catch = tf.cast(falling > 0, actions.dtype)
        outputs["env_actions"] = tf.where(tf.abs(falling) > 0.1, catch, actions)
        return actions, *rest


if __name__ == "__main__":
    env = gym.make("CartPole-v1")
    spaces = env.observation_space, env.action_space
    policy = hookrl.get_policy("dqn")(*spaces, {"seed": 0}, hooks=[Shield()])
    result = hookrl.train(policy, "CartPole-v1", steps=10_000)
    print("return while exploring:", result.metrics[-1]["episode_return_mean"])
