"""Self-play against a pool of the policy's own earlier weights (Bansal et al. 2018)."""

from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from hookrl import (
    Config,
    Extension,
    Policy,
    Rollouts,
    SampleBatch,
    Seed,
    hookimpl,
    option,
)
from hookrl.ops import random_uniform, when
from hookrl.plugins.agent_id import agents_of


class SelfPlayConfig(Config):
    """The config of `self_play`."""

    pool_size: int = option(20, "How many earlier weights are kept.", minimum=1, maximum=1000)
    save_every: int = option(1000, "Updates between two entries of the pool.", minimum=1)
    swap_every: int = option(100, "Updates after which another opponent is drawn.", minimum=1)
    pool_fraction: float = option(
        0.5,
        "The fraction of episodes against the pool. In the rest, the policy plays every agent.",
        above=0,
        maximum=1,
    )


class SelfPlay(Extension):
    """In an episode against the pool, the policy takes one seat, and earlier weights the others."""

    name = "self_play"
    algorithm_defaults: ClassVar = {"n_step": 1}  # The opponent plays otherwise by now.
    Config = SelfPlayConfig
    hook_api_version = 2

    @hookimpl
    def setup(self, policy: Policy) -> None:
        self.seats = len(agents_of(policy, self.name))
        spaces = {
            "observation_space": policy.observation_space,
            "action_space": policy.action_space,
        }
        self.opponent = policy.hook.make_model(config=policy.config, **spaces)
        policy.track("self_play/opponent", self.opponent)
        self.opponent.trainable = False
        self.opponent.set_weights(policy.model.get_weights())
        size = self.config.pool_size
        first = policy.model.get_weights()
        pool = [tf.Variable(np.stack([x] * size), trainable=False) for x in first]
        self.pool = policy.track("self_play/pool", pool)
        self.record = policy.track("self_play/record", tf.Variable([0.0] * 3, trainable=False))
        # Outside training no episode is against the pool, and so the seat doesn't matter.
        if "agent_id" not in policy.config.extensions:
            policy.add_info_column("agent_index", (), "int32", default=0)

    def roles(self, batch: SampleBatch) -> tuple[tf.Tensor, tf.Tensor]:
        """Which rows are the policy's in an episode against the pool, and which the pool's."""
        episode = batch["env_eps_id"]
        # Multiples of the golden ratio spread evenly, and all seats of a copy get the same.
        draw = tf.cast(episode // self.seats, tf.float64) * 0.6180339887498949 % 1
        against_pool = (episode >= 0) & (draw < self.config.pool_fraction)
        is_own = batch["agent_index"] == episode % self.seats
        return against_pool & is_own, against_pool & ~is_own

    @hookimpl(wrapper=True)
    def action_distribution_fn(self, policy: Policy, input_dict: SampleBatch, explore: bool) -> Any:
        inputs, dist_class, state_out = yield
        if not explore:
            return inputs, dist_class, state_out
        earlier, is_pool = policy.forward(input_dict, self.opponent), self.roles(input_dict)[1]

        def pick(theirs: tf.Tensor, own: tf.Tensor) -> tf.Tensor:
            return tf.where(tf.reshape(is_pool, [-1, *[1] * (own.shape.rank - 1)]), theirs, own)

        state_out = list(map(pick, earlier["state_out"], state_out))
        return pick(earlier["action_dist_inputs"], inputs), dist_class, state_out

    @hookimpl
    def postprocess_trajectory(self, policy: Policy, sample_batch: SampleBatch) -> None:
        is_own, is_pool = self.roles(sample_batch)
        ends = sample_batch["terminateds"] | sample_batch["truncateds"]
        ends &= sample_batch["valid"] & is_own
        rewards = sample_batch["rewards"]
        outcomes = tf.stack([rewards > 0, rewards == 0, rewards < 0]) & ends
        counts = tf.reduce_sum(tf.cast(outcomes, tf.float32), [1, 2])
        # About the last hundred episodes count.
        self.record.assign(self.record * 0.99 ** tf.reduce_sum(counts) + counts)
        if issubclass(policy.algorithm.source, Rollouts):  # Replay can learn from anyone's steps.
            sample_batch["valid"] &= ~is_pool

    @hookimpl
    def after_update(self, policy: Policy, seed: Seed) -> None:
        config, updates = self.config, policy.num_grad_updates
        saved = updates // config.save_every
        filled = tf.cast(tf.minimum(saved + 1, config.pool_size), tf.float32)
        drawn = tf.cast(random_uniform([], seed) * filled, tf.int32)

        def save() -> None:
            for entries, weight in zip(self.pool, policy.model.weights, strict=True):
                entries.scatter_nd_update([[saved % config.pool_size]], weight[None])

        def swap() -> None:
            for entries, weight in zip(self.pool, self.opponent.weights, strict=True):
                weight.assign(tf.gather(entries, drawn))

        when(updates % config.save_every == 0, save)
        when(updates % config.swap_every == 0, swap)

    @hookimpl
    def stats_fn(self) -> dict[str, Any]:
        wins, draws, _ = tf.unstack(tf.math.divide_no_nan(self.record, tf.reduce_sum(self.record)))
        return {"win_rate": wins, "draw_rate": draws}
