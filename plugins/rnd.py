"""Random network distillation (Burda et al. 2019)."""

from typing import Any

import tensorflow as tf

from hookrl import Config, Extension, Outputs, Policy, Rollouts, SampleBatch, hookimpl, option


class RNDConfig(Config):
    """The config of `rnd`."""

    coef: float = option(0.1, "The bonus for average novelty, in reward scales.", minimum=0)
    features: int = option(32, "The width of the networks' output.", minimum=1)
    max_novelty: float = option(10.0, "No bonus is above this many times coef.", above=0)


class RND(Extension):
    """Rewards observations on which a predictor fails to match a fixed, random network."""

    name = "rnd"
    Config = RNDConfig

    @hookimpl
    def setup(self, policy: Policy) -> None:
        heads = {"features": self.config.features}
        self.fixed = policy.build_model(heads, recurrent=False)
        self.predictor = policy.build_model(heads, recurrent=False)
        self.fixed.trainable = False
        self.usual_error = tf.Variable(0.0, trainable=False)
        policy.track("rnd", [self.fixed, self.predictor, self.usual_error])
        policy.add_objective("rnd", self.predictor)
        self.on_policy = issubclass(policy.algorithm.source, Rollouts)

    def error(self, policy: Policy, rows: SampleBatch) -> tf.Tensor:
        fixed, guess = (policy.forward(rows.next(), net) for net in (self.fixed, self.predictor))
        return tf.reduce_mean(tf.square(guess["features"] - fixed["features"]), -1)

    def add_bonus(self, policy: Policy, batch: SampleBatch) -> None:
        error = batch.map_rows(lambda rows: self.error(policy, rows))
        usual = tf.where(self.usual_error > 0, self.usual_error, batch.mean(error))
        novelty = tf.minimum(tf.math.divide_no_nan(error, usual), self.config.max_novelty)
        batch["intrinsic_rewards"] = self.config.coef * policy.reward_scale * novelty
        batch["rewards"] += batch["intrinsic_rewards"]

    @hookimpl
    def postprocess_trajectory(self, policy: Policy, sample_batch: SampleBatch) -> None:
        if self.on_policy:  # Before the advantages are computed.
            self.add_bonus(policy, sample_batch)

    @hookimpl
    def prepare_batch(self, policy: Policy, train_batch: SampleBatch) -> None:
        if not self.on_policy:  # At each replay, so that the bonus fades with the novelty.
            self.add_bonus(policy, train_batch)

    @hookimpl
    def loss(
        self, policy: Policy, train_batch: SampleBatch, outputs: Outputs, objective: str
    ) -> Any:
        if objective != "rnd":
            return None
        outputs["rnd_error"] = train_batch.mean(self.error(policy, train_batch))
        return outputs["rnd_error"]

    @hookimpl
    def after_update(self, outputs: Outputs) -> None:
        if "rnd_error" not in outputs:  # The gradients were computed by another policy.
            return
        error, usual = outputs["rnd_error"], self.usual_error
        moved = tf.where(usual > 0, usual + 0.01 * (error - usual), error)
        usual.assign(tf.where(tf.math.is_finite(error), moved, usual))

    @hookimpl
    def stats_fn(self, train_batch: SampleBatch) -> dict[str, Any]:
        return {"intrinsic_reward": train_batch.mean(train_batch["intrinsic_rewards"])}
