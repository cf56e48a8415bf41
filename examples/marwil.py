"""MARWIL (Wang et al. 2018) with RLlib's keys, ported as docs/rllib.md says."""

import gymnasium as gym
import tensorflow as tf

import hookrl
from hookrl import hookimpl, option

BC = hookrl.get_policy("bc").algorithm


class MARWILConfig(BC.Config):
    beta: float = option(1.0, "How much an advantage counts. With 0 this is bc.", minimum=0)
    vf_coeff: float = option(1.0, "The weight of the value function's loss.", minimum=0)
    moving_average_sqd_adv_norm_start: float = option(100.0, "c² at the start.", above=0)
    moving_average_sqd_adv_norm_update_rate: float = option(1e-8, "How fast c² moves.", minimum=0)


class MARWIL(BC):
    """Copies a dataset's actions, each weighted by exp(β · advantage / c)."""

    Config = MARWILConfig

    @hookimpl
    def make_model(self, policy):
        return policy.build_model({"action_dist_inputs": policy.num_outputs, "values": 1})

    @hookimpl
    def setup(self, policy):
        start = policy.config.moving_average_sqd_adv_norm_start
        self.squared_norm = policy.track("squared_norm", tf.Variable(start, trainable=False))

    @hookimpl
    def postprocess_trajectory(self, sample_batch):
        discounts = tf.where(sample_batch["truncateds"], 0.0, sample_batch["discounts"])
        sample_batch["returns"] = hookrl.ops.discounted_sum(sample_batch["rewards"], discounts)

    @hookimpl
    def loss(self, policy, train_batch, outputs):
        config = policy.config
        advantages = train_batch["returns"] - policy.forward(train_batch)["values"][:, 0]
        outputs["squared_advantage"] = train_batch.mean(tf.square(advantages))
        weights = tf.exp(config.beta * advantages / (1e-8 + tf.sqrt(self.squared_norm)))
        logp = policy.distribution(train_batch).logp(train_batch["actions"])
        policy_loss = -train_batch.mean(tf.stop_gradient(weights) * logp)
        return policy_loss + config.vf_coeff * 0.5 * outputs["squared_advantage"]

    @hookimpl
    def after_update(self, policy, outputs):
        rate = policy.config.moving_average_sqd_adv_norm_update_rate
        self.squared_norm.assign_add(rate * (outputs["squared_advantage"] - self.squared_norm))


if __name__ == "__main__":
    env = gym.make("CartPole-v1")
    spaces = env.observation_space, env.action_space
    # An untrained policy that explores acts at random, which is all that bc could learn from it.
    novice = hookrl.get_policy("ppo")(*spaces, {"seed": 0})
    random_steps = hookrl.collect(novice, env, episodes=500, explore=True)
    hookrl.register_policy("marwil", MARWIL)
    policy = hookrl.get_policy("marwil")(*spaces, {"seed": 0})
    hookrl.train(policy, random_steps, steps=3000)
    print("return, from random steps:", hookrl.evaluate(policy, env).mean_return)
