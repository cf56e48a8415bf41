"""A Lagrange multiplier on an episode's cost, moved by a PI controller (Stooke et al. 2020)."""

from typing import Any

import tensorflow as tf

from hookrl import Config, Extension, HookRLError, Policy, Rollouts, SampleBatch, hookimpl, option


class LagrangianConfig(Config):
    """The config of `lagrangian`."""

    key: str = option("cost", "The key of a step's cost in info.")
    cost_limit: float = option(25.0, "The mean cost of an episode to stay under.", above=0)
    integral_gain: float = option(
        0.02, "How much λ rises with each episode that costs twice the limit.", minimum=0
    )
    proportional_gain: float = option(
        0.5, "What is added to λ while episodes cost twice the limit.", minimum=0
    )
    cost_window: float = option(
        10.0, "About how many episodes the cost is averaged over.", minimum=1
    )


def _zero(name: str | None = None) -> tf.Variable:
    return tf.Variable(0.0, trainable=False, name=name)


class Lagrangian(Extension):
    """Takes λ times each step's cost off its reward, and raises λ while episodes cost too much."""

    name = "lagrangian"
    Config = LagrangianConfig

    @hookimpl
    def setup(self, policy: Policy) -> None:
        if policy.algorithm.needs_dataset:
            raise HookRLError("lagrangian needs to see the cost of the policy's own episodes.")
        policy.add_info_column(self.config.key, default=0.0)
        names = ("open_cost", "cost", "episodes", "integral", "multiplier")
        self.state = {name: _zero(name) for name in names}
        policy.track("lagrangian", self.state)
        # Episodes since the last one over the limit, and how many there usually are between two.
        self.calm = policy.track("lagrangian/calm", _zero(), optional=True)
        self.usual_calm = policy.track("lagrangian/usual_calm", _zero(), optional=True)
        self.on_policy = issubclass(policy.algorithm.source, Rollouts)

    @hookimpl
    def on_train_start(self, envs: Any) -> None:
        if envs is None:
            raise HookRLError("lagrangian needs to see the cost of the policy's own episodes.")

    def episode_cost(self) -> tf.Tensor:
        return tf.math.divide_no_nan(self.state["cost"], self.state["episodes"])

    def observe(self, fragment: SampleBatch) -> None:
        """An episode's cost is the recent cost over the recent ends, so no episode is followed."""
        config, state, valid = self.config, self.state, fragment["valid"]
        ends = valid & (fragment["terminateds"] | fragment["truncateds"])
        ended = tf.reduce_sum(tf.cast(ends, tf.float32))
        cost = state["open_cost"] + tf.reduce_sum(
            tf.where(valid, fragment[f"new_{config.key}"], 0.0)
        )
        state["open_cost"].assign(tf.where(ended > 0, 0.0, cost))
        kept = tf.exp(-ended / config.cost_window)
        state["cost"].assign(kept * state["cost"] + tf.where(ended > 0, cost, 0.0))
        state["episodes"].assign(kept * state["episodes"] + ended)
        excess = self.episode_cost() / config.cost_limit - 1
        integral = state["integral"] + config.integral_gain * ended * excess
        state["integral"].assign(tf.nn.relu(integral) * self.fading(cost, ended))
        state["multiplier"].assign(
            tf.nn.relu(state["integral"] + config.proportional_gain * excess)
        )

    def fading(self, cost: tf.Tensor, ended: tf.Tensor) -> tf.Tensor:
        """The share of the integral that is kept after some episodes with that cost in all.

        An episode can add any amount to it, and take at most `integral_gain` away. So it fades once
        costs have stayed away for far longer than they used to, which rare costs never do.
        """
        slack = ended - cost / self.config.cost_limit
        is_over, calm = (ended > 0) & (slack < 0), self.calm + ended
        usual = self.usual_calm
        usual.assign(tf.where(is_over, tf.maximum(self.calm, 0.9**ended * usual), usual))
        self.calm.assign(tf.where(is_over, 0.0, calm))
        patience = tf.maximum(self.config.cost_window, 5 * usual)
        # Slowly near the limit, where the controller needs no help.
        rate = tf.math.divide_no_nan(tf.square(slack), ended) / patience
        return tf.where(self.calm > patience, tf.exp(-rate), 1.0)

    def multiplier(self, policy: Policy) -> tf.Tensor:
        """λ, in the environment's reward for each unit of cost."""
        return self.state["multiplier"] * policy.reward_scale

    def charge(self, policy: Policy, batch: SampleBatch) -> None:
        batch["rewards"] -= self.multiplier(policy) * batch[f"new_{self.config.key}"]

    @hookimpl
    def postprocess_trajectory(self, policy: Policy, sample_batch: SampleBatch) -> None:
        self.observe(sample_batch)
        if self.on_policy:  # Before the advantages are computed.
            self.charge(policy, sample_batch)

    @hookimpl
    def relabel(self, policy: Policy, train_batch: SampleBatch) -> None:
        if not self.on_policy:  # At each replay, with the multiplier of that time.
            self.charge(policy, train_batch)

    @hookimpl
    def stats_fn(self, policy: Policy) -> dict[str, Any]:
        return {"episode_cost": self.episode_cost(), "cost_multiplier": self.multiplier(policy)}
