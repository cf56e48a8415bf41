"""An auxiliary loss on the encoder: predict the next step's features (Schwarzer et al. 2021)."""

import gymnasium as gym
import keras
import tensorflow as tf

import hookrl
from hookrl import hookimpl

FEATURES = 32


class SelfPredictive:
    @hookimpl
    def make_encoder(self):
        return keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(FEATURES)])

    @hookimpl
    def setup(self, policy):
        # The targets come from a slow copy, or else constant features would be the best ones.
        self.slow = policy.track("slow", policy.build_model(), target_of=policy.model, tau=0.01)
        inputs = keras.Input([FEATURES + policy.num_outputs])
        layers = [inputs, keras.layers.Dense(64, "relu"), keras.layers.Dense(FEATURES)]
        self.predictor = policy.track("predictor", keras.Sequential(layers))
        policy.extend_objective("main", self.predictor)

    @hookimpl
    def extra_loss(self, policy, train_batch, outputs):
        actions = tf.one_hot(train_batch["actions"], policy.num_outputs)
        guess = self.predictor(tf.concat([policy.features(train_batch), actions], -1))
        target = tf.stop_gradient(policy.features(train_batch.next(), self.slow))
        cosines = tf.reduce_sum(tf.nn.l2_normalize(guess, -1) * tf.nn.l2_normalize(target, -1), -1)
        outputs["similarity"] = train_batch.mean(cosines)
        return -outputs["similarity"]

    @hookimpl
    def stats_fn(self, outputs):
        return {"similarity": outputs["similarity"]}


if __name__ == "__main__":
    env = gym.make("CartPole-v1")
    spaces = env.observation_space, env.action_space
    policy = hookrl.get_policy("simple_q")(*spaces, {"seed": 0}, hooks=[SelfPredictive()])
    result = hookrl.train(policy, "CartPole-v1", steps=20_000)
    print("cosine of the predicted and the next features:", result.metrics[-1]["similarity"])
