"""One team's Q-value from its agents': QMIX (Rashid et al. 2018) and VDN (Sunehag et al. 2018)."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

import keras
import tensorflow as tf
from gymnasium import spaces

from hookrl import Config, Extension, HookRLError, Outputs, Policy, SampleBatch, hookimpl, option
from hookrl.ops import gae, select
from hookrl.plugins.agent_id import agents_of


class QMIXConfig(Config):
    """The config of `qmix`."""

    mixer: Literal["qmix", "vdn"] = option("qmix", "A monotonic network of the state, or a sum.")
    mixing_embed_dim: int = option(32, "The width of qmix's hidden layer.", minimum=1)


class Mixer(keras.Model):
    """Two layers whose weights come from the state and are never negative, as in the paper."""

    def __init__(self, agents: int, width: int) -> None:
        super().__init__()
        dense, self.shape = keras.layers.Dense, (-1, agents, width)
        self.weights_1, self.bias_1, self.weights_2 = (
            dense(agents * width),
            dense(width),
            dense(width),
        )
        self.bias_2 = keras.Sequential([dense(width, "relu"), dense(1)])

    def call(self, values: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
        first = tf.reshape(tf.abs(self.weights_1(state)), self.shape)
        hidden = tf.nn.elu(tf.reduce_sum(values[..., None] * first, 1) + self.bias_1(state))
        return tf.reduce_sum(hidden * tf.abs(self.weights_2(state)), 1) + self.bias_2(state)[:, 0]


def of_each_agent(
    policy: Policy, batch: SampleBatch, value: Callable[..., Any], joining: bool = False
) -> tf.Tensor:
    """`[rows, agents]` of `value(that agent's policy, its rows)`, with 0 where it didn't act.

    With `joining`, an agent also counts where it enters the game at the next observation.
    """
    own, columns = tf.cast(value(policy, batch), tf.float32), []
    for place, agent in enumerate(agents_of(policy, "qmix")):
        column = tf.where(batch["agent_index"] == place, own, 0.0)
        if (rows := batch.other_agents.get(agent)) is not None:
            theirs = tf.cast(value(policy.teammate(agent), rows), tf.float32)
            counts = rows["valid"] | (rows["n_steps"] == 0) if joining else rows["valid"]
            column = tf.where(counts, theirs, column)
        columns.append(column)
    return tf.stack(columns, 1)


def taken_value(policy: Policy, rows: SampleBatch) -> tf.Tensor:
    return select(policy.distribution(rows).inputs, rows["actions"])


def best_value(policy: Policy, rows: SampleBatch) -> tf.Tensor:
    dist = policy.distribution(rows, policy.target_model)
    chooser = policy.distribution(rows) if policy.config.get("double_q") else dist
    return select(dist.inputs, chooser.deterministic_sample())


def next_value(policy: Policy, rows: SampleBatch) -> tf.Tensor:
    return tf.where(rows["terminateds"], 0.0, best_value(policy, rows.next()))


def goes_on(policy: Policy, rows: SampleBatch) -> tf.Tensor:
    return ~(rows["terminateds"] | rows["truncateds"])


def may_join(policy: Policy, rows: SampleBatch) -> tf.Tensor:
    """At a fragment's end, an agent's first observation may be still to come."""
    return (rows["n_steps"] == 0) & rows["truncateds"]


class QMIX(Extension):
    """Learns the team's value from the mean reward of the agents that acted."""

    name = "qmix"
    algorithm_defaults: ClassVar = {"n_step": 1}  # The teammates' later actions are outdated.
    Config = QMIXConfig
    hook_api_version = 2

    @hookimpl
    def validate_spaces(self, policy: Policy, config: Any) -> None:
        agents = agents_of(policy, self.name)
        learns_q = hasattr(policy.hook, "td_target") and not hasattr(policy.hook, "critic_values")
        if not learns_q or config.get("num_atoms", 1) > 1:
            raise HookRLError("qmix needs simple_q, dqn without atoms, or pqn.")
        discrete = all(isinstance(x, spaces.Discrete) for x in agents.action_spaces.values())
        if agents.turn_based or not discrete:
            raise HookRLError("qmix needs agents that act at the same time, with Discrete actions.")
        if (
            self.config.mixer == "vdn"
            and self.config.mixing_embed_dim != QMIXConfig().mixing_embed_dim
        ):
            raise HookRLError("mixing_embed_dim has no effect with the mixer vdn.")

    @hookimpl
    def setup(self, policy: Policy) -> None:
        self.mixer = self.target_mixer = None
        self.has_returns = "lambda_" in policy.config
        if self.has_returns:
            policy.offer_column("value_targets")  # The algorithm's own are replaced.
        if self.config.mixer == "qmix":
            self.standardize = policy.standardizer("global_state")
            self.mixer = self.target_mixer = policy.track("mixer", self.new_mixer(policy))
            policy.extend_objective("main", self.mixer)
            if policy.target_model is not None:
                self.target_mixer = self.new_mixer(policy)
                policy.track("target_mixer", self.target_mixer, target_of=self.mixer)

    def new_mixer(self, policy: Policy) -> Mixer:
        agents = agents_of(policy, self.name)
        mixer = Mixer(len(agents), self.config.mixing_embed_dim)
        mixer(tf.zeros([1, len(agents)]), tf.zeros([1, *agents.state_space.shape]))
        return mixer

    def mix(self, policy: Policy, mixer: Any, values: tf.Tensor, batch: SampleBatch) -> tf.Tensor:
        if mixer is None:
            return tf.reduce_sum(values, 1)
        scale = policy.return_scale_of(mixer)
        return scale * mixer(values / scale, self.standardize(batch["global_state"]))

    def transition(self, policy: Policy, batch: SampleBatch) -> tuple[tf.Tensor, ...]:
        """The team's reward, its discount, which is 0 once all have ended, and its next value."""
        acted = of_each_agent(policy, batch, lambda _, rows: tf.ones_like(rows["rewards"]))
        rewards = of_each_agent(policy, batch, lambda _, rows: rows["rewards"])
        discounts = of_each_agent(policy, batch, lambda _, rows: rows["discounts"])
        values = of_each_agent(policy, batch, next_value, joining=True)
        stays = of_each_agent(policy, batch, goes_on, joining=True) > 0
        # A truncated agent has left a game that goes on, so only a time limit for all bootstraps.
        is_running = tf.reduce_any(stays, 1)
        values = tf.where(stays | ~is_running[:, None], values, 0.0)
        discounts = tf.reduce_max(discounts, 1)
        is_handed_over = is_running & (discounts == 0)
        gamma_n = policy.config.gamma ** tf.cast(batch["n_steps"], tf.float32)
        r_t = tf.reduce_sum(rewards, 1) / tf.reduce_sum(acted, 1)
        v_t = self.mix(policy, self.target_mixer, values, batch.next())
        return r_t, tf.where(is_handed_over, gamma_n, discounts), v_t

    @hookimpl(wrapper=True)
    def postprocess_trajectory(self, policy: Policy, sample_batch: SampleBatch) -> Any:
        fragment = yield
        if self.has_returns:

            def values(rows: SampleBatch) -> Any:
                v_tm1 = self.mix(policy, self.mixer, of_each_agent(policy, rows, best_value), rows)
                r_t, discounts, v_t = self.transition(policy, rows)
                # The loss leaves such a step out, and earlier returns bootstrap from its start.
                is_open = tf.reduce_any(of_each_agent(policy, rows, may_join, joining=True) > 0, 1)
                return v_tm1, tf.where(is_open, v_tm1, r_t), tf.where(is_open, 0.0, discounts), v_t

            v_tm1, r_t, discounts, v_t = fragment.map_rows(values)
            ends = fragment["terminateds"] | fragment["truncateds"]
            returns = gae(r_t, discounts, v_tm1, v_t, policy.config.lambda_, ends)[1]
            fragment["value_targets"] = returns
        return fragment

    @hookimpl
    def loss(self, policy: Policy, train_batch: SampleBatch, outputs: Outputs) -> tf.Tensor:
        q_tm1 = self.mix(
            policy, self.mixer, of_each_agent(policy, train_batch, taken_value), train_batch
        )
        if self.has_returns:
            target = policy.hook.td_target(train_batch=train_batch)
        else:
            r_t, discounts, v_t = self.transition(policy, train_batch)
            target = r_t + discounts * v_t
        outputs.update(q_values=q_tm1, td_error=q_tm1 - tf.stop_gradient(target))
        return train_batch.mean(train_batch["weights"] * 0.5 * tf.square(outputs["td_error"]))
