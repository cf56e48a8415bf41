"""Sources: the rules for which stored steps each update learns from."""

import math
from typing import Any, ClassVar, NamedTuple

import tensorflow as tf

from hookrl.core.base.errors import HookError
from hookrl.core.config.engine_keys import AlgorithmConfig, ReplayConfig, RolloutConfig
from hookrl.core.ops.random import fold_seed, random_index, random_permutations, random_uniform
from hookrl.core.ops.transforms import schedule_value, select
from hookrl.core.replay.store import Span, refuse_if_too_large

# A wide tree has few levels, and a node's children share a cache line.
_WIDTH = 16


class Selection(NamedTuple):
    """The sequences of one minibatch; without a recurrent model each is one step long.

    `times` and `envs` (int64) say where each starts, `weights` (float32) is its importance weight,
    and `valid` (bool, `[sequences, length]`) is false for padding.
    """

    times: tf.Tensor
    envs: tf.Tensor
    weights: tf.Tensor
    valid: tf.Tensor


class Source:
    """Picks the steps of each update. The engine stores the steps and reads those picked.

    The methods are traced, so a source keeps its state in `variables`, which are saved with a run.

    Attributes:
        Config: the config class whose keys it reads.
        capacity: steps to keep of each environment.
        batch_size: steps in each minibatch, padding included.
        updates: updates in each iteration.
        learning_starts: updates begin once more steps than this have been stored.
        n_step: rewards summed before bootstrapping.
        burn_in: steps that refresh a recurrent state before each sequence.
        config: the policy's config.
        num_envs: how many environments there are.
        sequence_length: steps in each sequence; 1 without a recurrent model.
        variables: its `tf.Variable`s, by name.
    """

    Config: ClassVar[type[AlgorithmConfig]] = AlgorithmConfig
    capacity: int
    batch_size: int
    updates: int = 1
    learning_starts: int = 0
    n_step: int = 1
    burn_in: int = 0
    config: Any
    num_envs: int
    sequence_length: int
    variables: dict[str, tf.Variable]

    def __init__(self, config: Any, num_envs: int, sequence_length: int) -> None:
        self.config = config
        self.num_envs = num_envs
        self.sequence_length = sequence_length
        self.variables = {}

    def added(self, span: Span, live: tf.Tensor) -> None:
        """Called after each step; the environments that are `live` stored one, at `end - 1`."""

    def begin(self, seed: tf.Tensor) -> None:
        """Called before an iteration's updates."""

    def select(self, span: Span, update: tf.Tensor, timestep: Any, seed: tf.Tensor) -> Selection:
        """The minibatch of an iteration's update number `update`."""
        raise NotImplementedError

    def learned(self, span: Span, selection: Selection, outputs: dict[str, Any]) -> None:
        """Called after each update with its `outputs`, whose `td_error` is in return scales."""

    def _inside(self, span: Span, times: tf.Tensor, envs: tf.Tensor) -> tf.Tensor:
        steps = times[:, None] + list(range(self.sequence_length))
        first, end = tf.gather(span.first, envs)[:, None], tf.gather(span.end, envs)[:, None]
        return (first <= steps) & (steps < end)


class Replay(Source):
    """Uniform or prioritised replay (Schaul et al. 2016), with n-step returns.

    Priorities come from `outputs["td_error"]`; a new step gets the highest so far. Importance
    weights, in the column `weights`, are divided by the largest in their minibatch.
    """

    Config = ReplayConfig

    def __init__(self, config: Any, num_envs: int, sequence_length: int) -> None:
        super().__init__(config, num_envs, sequence_length)
        self._buffer = config.replay_buffer_config
        self._sequences = math.ceil(config.train_batch_size / sequence_length)
        self.batch_size = self._sequences * sequence_length
        self.capacity = math.ceil(self._buffer.capacity / num_envs)
        self.updates = config.updates_per_iteration
        self.learning_starts = config.num_steps_sampled_before_learning_starts
        self.n_step, self.burn_in = config.n_step, self._buffer.replay_burn_in
        self._tree: SumTree | None = None
        if self._buffer.prioritized_replay:
            refuse_if_too_large(5 * self.capacity * num_envs, capacity_key(self))
            self._tree = SumTree(self.capacity * num_envs)
            self._highest = tf.Variable(1.0, trainable=False)
            self.variables = {f"tree/{i}": level for i, level in enumerate(self._tree.levels)}
            self.variables["highest"] = self._highest

    def _leaves(self, times: tf.Tensor, envs: tf.Tensor) -> tf.Tensor:
        return times % self.capacity * self.num_envs + envs

    def added(self, span: Span, live: tf.Tensor) -> None:
        if self._tree is not None:
            leaves = self._leaves(span.end - 1, tf.range(self.num_envs, dtype=tf.int64))
            self._tree.set(leaves, tf.where(live, self._highest, self._tree.get(leaves)))

    def select(self, span: Span, update: tf.Tensor, timestep: Any, seed: tf.Tensor) -> Selection:
        shape = [self._sequences]
        if self._tree is None:
            envs = tf.zeros(shape, tf.int64)
            if self.num_envs > 1:
                # Each lane as often as it has steps: an agent may have few, or none.
                bounds = tf.cumsum(span.end - span.first)
                places = random_index(shape, fold_seed(seed, 0), bounds[-1])
                envs = tf.searchsorted(bounds, places, side="right", out_type=tf.int64)
            first = tf.gather(span.first, envs)
            times = first + random_index(shape, seed, tf.gather(span.end, envs) - first)
            weights = tf.ones(shape)
        else:
            leaves = self._tree.sample(self._sequences, seed)
            envs = leaves % self.num_envs
            latest = tf.gather(span.end, envs) - 1
            times = latest - (latest - leaves // self.num_envs) % self.capacity
            priorities = self._tree.get(leaves)
            beta = schedule_value(self._buffer.prioritized_replay_beta, timestep)
            weights = (tf.reduce_min(priorities) / priorities) ** beta
        return Selection(times, envs, weights, self._inside(span, times, envs))

    def learned(self, span: Span, selection: Selection, outputs: dict[str, Any]) -> None:
        if self._tree is None:
            return
        if "td_error" not in outputs:
            raise HookError('Prioritised replay needs the loss to set outputs["td_error"].')
        errors = tf.reshape(tf.abs(outputs["td_error"]), [*selection.valid.shape, -1])
        errors = tf.where(selection.valid, tf.reduce_mean(errors, 2), 0.0)
        counted = tf.reduce_sum(tf.cast(selection.valid, tf.float32), 1)
        errors = tf.math.divide_no_nan(tf.reduce_sum(errors, 1), counted)
        priorities = (errors + self._buffer.prioritized_replay_eps) ** (
            self._buffer.prioritized_replay_alpha
        )
        priorities = tf.where(tf.math.is_finite(priorities), priorities, self._highest)
        self._highest.assign(tf.maximum(self._highest, tf.reduce_max(priorities)))
        # A step that the store dropped early is not drawn again. No weight is negative, but asking
        # orders this write after the weights' read of the tree, which XLA would otherwise copy.
        priorities = tf.where(selection.valid[:, 0] & ~(selection.weights < 0), priorities, 0.0)
        self._tree.set(self._leaves(selection.times, selection.envs), priorities)


class Rollouts(Source):
    """Learns on exactly the steps of this iteration, in shuffled minibatches, for some epochs."""

    Config = RolloutConfig

    def __init__(self, config: Any, num_envs: int, sequence_length: int) -> None:
        self.capacity = config.rollout_fragment_length
        super().__init__(config, num_envs, min(sequence_length, self.capacity))
        self._total = num_envs * math.ceil(self.capacity / self.sequence_length)
        self._sequences = self._total
        if config.minibatch_size is not None:
            wanted = math.ceil(config.minibatch_size / self.sequence_length)
            self._sequences = min(self._total, wanted)
        self.batch_size = self._sequences * self.sequence_length
        self._per_epoch = math.ceil(self._total / self._sequences)
        self.updates = self._per_epoch * config.num_epochs
        if self._per_epoch > 1:
            refuse_if_too_large(
                8 * config.num_epochs * self._total, f"num_epochs, {capacity_key(self)}"
            )
            order = tf.zeros([config.num_epochs * self._total], tf.int64)
            self.variables["order"] = tf.Variable(order, trainable=False)

    def begin(self, seed: tf.Tensor) -> None:
        if self._per_epoch > 1:
            order = random_permutations(self.config.num_epochs, self._total, seed)
            self.variables["order"].assign(tf.reshape(order, [-1]))

    def select(self, span: Span, update: tf.Tensor, timestep: Any, seed: tf.Tensor) -> Selection:
        chosen = places = tf.range(self._sequences, dtype=tf.int64)
        if self._per_epoch > 1:
            places += update % self._per_epoch * self._sequences
            # The padding of an epoch's last minibatch repeats its first rows.
            index = update // self._per_epoch * self._total + places % self._total
            chosen = tf.gather(self.variables["order"], index)
        envs = chosen % self.num_envs
        times = tf.gather(span.fresh, envs) + chosen // self.num_envs * self.sequence_length
        valid = self._inside(span, times, envs) & (places < self._total)[:, None]
        return Selection(times, envs, tf.ones([self._sequences]), valid)


def capacity_key(source: Source) -> str:
    """The config keys that set a source's capacity, for errors."""
    if isinstance(source, Replay):
        return "replay_buffer_config.capacity"
    return "num_envs or rollout_fragment_length"


def batch_size_key(source: Source) -> str:
    """The config key that sets a source's batch size, for errors."""
    if isinstance(source, Replay):
        return "train_batch_size"
    return "minibatch_size" if isinstance(source, Rollouts) else "the batch size"


class SumTree:
    """Priorities and their sums. Parents are recomputed, as adding float32 deltas would drift."""

    def __init__(self, size: int) -> None:
        self.levels: list[tf.Variable] = []
        while not self.levels or size > 1:
            size = math.ceil(size / _WIDTH)
            self.levels.append(tf.Variable(tf.zeros([size, _WIDTH]), trainable=False))

    def set(self, leaves: tf.Tensor, priorities: tf.Tensor) -> None:
        for level in self.levels:
            leaves, child = leaves // _WIDTH, leaves % _WIDTH
            level.scatter_nd_update(tf.stack([leaves, child], 1), priorities)
            priorities = tf.reduce_sum(tf.gather(level, leaves), 1)

    def get(self, leaves: tf.Tensor) -> tf.Tensor:
        return select(tf.gather(self.levels[0], leaves // _WIDTH), leaves % _WIDTH)

    def sample(self, count: int, seed: tf.Tensor) -> tf.Tensor:
        """Independent draws of leaves. One whose priority is 0 is never drawn."""
        # Exponential clocks: the child whose clock rings first wins with odds of its share.
        clocks = -tf.math.log(random_uniform([len(self.levels), count, _WIDTH], seed))
        nodes = tf.zeros([count], tf.int64)
        for level, clock in zip(reversed(self.levels), tf.unstack(clocks), strict=True):
            nodes = nodes * _WIDTH + tf.argmax(tf.gather(level, nodes) / clock, 1)
        return nodes
