"""A Lagrange multiplier on an episode's cost, moved by a PI controller (Stooke et al. 2020)."""

from typing import Any

import tensorflow as tf

from hookrl import (
    Config,
    Extension,
    HookRLError,
    Outputs,
    Policy,
    Rollouts,
    SampleBatch,
    hookimpl,
    option,
)

# On a dataset, λ moves as much in each update as it would in so many episodes.
EPISODES_AN_UPDATE = 0.1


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


class CostForecast:
    """On a dataset no episode is the policy's own, so a network learns what one would cost.

    It gives the discounted sums of the costs to come, in cost limits, and of the steps to come, in
    logged episodes. Their ratio at the episodes' first steps is the cost of one, in cost limits.
    """

    def __init__(self, policy: Policy, column: str) -> None:
        layers = {"fcnet_hiddens": [64, 64], "fcnet_use_layernorm": True}
        model = policy.build_model(
            {"sums": 2}, layers, with_actions=True, recurrent=False, role="value"
        )
        self.model, self.column = policy.track("lagrangian/forecast", model, optional=True), column
        self.logs, self.sums = (tf.Variable([0.0, 0.0], trainable=False) for _ in range(2))
        policy.track("lagrangian/logs", [self.logs, self.sums], optional=True)
        policy.add_objective("cost", model, lr=1e-3)

    def count_logs(self, fragment: SampleBatch) -> None:
        logged = fragment["valid"] & fragment["from_dataset"]
        ends = logged & (fragment["terminateds"] | fragment["truncateds"])
        self.logs.assign_add([tf.reduce_sum(tf.cast(x, tf.float32)) for x in (logged, ends)])

    def of_policy(self, policy: Policy, rows: SampleBatch) -> tf.Tensor:
        rows = rows.replace(actions=policy.distribution(rows).deterministic_sample())
        return tf.stop_gradient(policy.forward(rows, self.model)["sums"])

    def loss(self, policy: Policy, batch: SampleBatch, outputs: Outputs, limit: float) -> tf.Tensor:
        known = tf.get_static_value(batch["from_dataset"], partial=True)
        if known is not None and any(each is not None and not each for each in known):
            return tf.zeros([])  # In an environment it takes no time.
        is_offline = outputs["is_offline"] = tf.reduce_all(batch["from_dataset"])
        is_single = tf.reduce_all(batch["n_steps"] <= 1)
        policy.check(is_single | ~is_offline, "On a dataset, lagrangian needs dataset_n_step=1.")
        cost, share = batch[self.column] / limit, tf.math.divide_no_nan(self.logs[1], self.logs[0])
        now = tf.stack([cost, share + tf.zeros_like(cost)], 1)
        target = now + batch["discounts"][:, None] * self.of_policy(policy, batch.next())
        is_first = (batch["t"] == 0) & batch["valid"]
        firsts = tf.where(is_first[:, None], self.of_policy(policy, batch), 0.0)
        outputs["cost_forecast"] = tf.reduce_sum(firsts, 0)
        return batch.mean(tf.square(policy.forward(batch, self.model)["sums"] - target))

    def moved(self, sums: tf.Tensor) -> tf.Tensor:
        """The cost of an episode in cost limits, by about the last hundred updates."""
        cost, steps = tf.unstack(self.sums.assign(0.99 * self.sums + sums))
        return tf.clip_by_value(tf.math.divide_no_nan(cost, tf.nn.relu(steps)), 0.0, 5.0)


class Lagrangian(Extension):
    """Takes λ times each step's cost off its reward, and raises λ while episodes cost too much."""

    name = "lagrangian"
    Config = LagrangianConfig

    @hookimpl
    def setup(self, policy: Policy) -> None:
        if policy.algorithm.needs_dataset:
            raise HookRLError("lagrangian needs an algorithm that learns from rewards.")
        policy.add_info_column(self.config.key, default=0.0)
        names = ("open_cost", "cost", "episodes", "integral", "multiplier")
        self.state = {name: _zero(name) for name in names}
        policy.track("lagrangian", self.state)
        # Episodes since the last one over the limit, and how many there usually are between two.
        self.calm = policy.track("lagrangian/calm", _zero(), optional=True)
        self.usual_calm = policy.track("lagrangian/usual_calm", _zero(), optional=True)
        self.on_policy = issubclass(policy.algorithm.source, Rollouts)
        self.forecast = None if self.on_policy else CostForecast(policy, f"new_{self.config.key}")

    def episode_cost(self) -> tf.Tensor:
        return tf.math.divide_no_nan(self.state["cost"], self.state["episodes"])

    def observe(self, fragment: SampleBatch) -> None:
        """An episode's cost is the recent cost over the recent ends, so no episode is followed."""
        config, state = self.config, self.state
        valid = fragment["valid"] & ~fragment["from_dataset"]
        ends = valid & (fragment["terminateds"] | fragment["truncateds"])
        ended = tf.reduce_sum(tf.cast(ends, tf.float32))
        cost = state["open_cost"] + tf.reduce_sum(
            tf.where(valid, fragment[f"new_{config.key}"], 0.0)
        )
        state["open_cost"].assign(tf.where(ended > 0, 0.0, cost))
        kept = tf.exp(-ended / config.cost_window)
        state["cost"].assign(kept * state["cost"] + tf.where(ended > 0, cost, 0.0))
        state["episodes"].assign(kept * state["episodes"] + ended)
        self.steer(ended, self.fading(cost, ended))

    def steer(self, episodes: Any, kept: Any = 1.0) -> None:
        """Move λ by the cost as it is now, for so many episodes."""
        config, state = self.config, self.state
        excess = self.episode_cost() / config.cost_limit - 1
        integral = state["integral"] + config.integral_gain * episodes * excess
        state["integral"].assign(tf.nn.relu(integral) * kept)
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
        if self.forecast is None:  # Before the advantages are computed.
            self.charge(policy, sample_batch)
        else:
            self.forecast.count_logs(sample_batch)

    @hookimpl
    def relabel(self, policy: Policy, train_batch: SampleBatch) -> None:
        if not self.on_policy:  # At each replay, with the multiplier of that time.
            self.charge(policy, train_batch)

    @hookimpl
    def loss(
        self, policy: Policy, train_batch: SampleBatch, outputs: Outputs, objective: str
    ) -> Any:
        if self.forecast is None or objective != "cost":
            return None
        return self.forecast.loss(policy, train_batch, outputs, self.config.cost_limit)

    @hookimpl
    def after_update(self, outputs: Outputs) -> None:
        if self.forecast is None or "cost_forecast" not in outputs:
            return
        is_offline, cost = outputs["is_offline"], self.forecast.moved(outputs["cost_forecast"])
        for name, value in (("cost", cost * self.config.cost_limit), ("episodes", 1.0)):
            self.state[name].assign(tf.where(is_offline, value, self.state[name]))
        self.steer(tf.where(is_offline, EPISODES_AN_UPDATE, 0.0))

    @hookimpl
    def stats_fn(self, policy: Policy) -> dict[str, Any]:
        return {"episode_cost": self.episode_cost(), "cost_multiplier": self.multiplier(policy)}
