"""A group's stored steps: keeps them raw, and reads them back as hooks should see them."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hookrl.core.agent.learner import Update
from hookrl.core.base.errors import ConfigError
from hookrl.core.batch.sample_batch import SampleBatch, as_sequences, contents_of
from hookrl.core.loop.schedule import Step
from hookrl.core.models.batch_normalizer import BatchNormalizer
from hookrl.core.ops.nests import reshape_head, zero_variable
from hookrl.core.ops.values import prefixed
from hookrl.core.replay.batch_reader import BatchReader
from hookrl.core.replay.sources import Replay, Selection, Source, capacity_key
from hookrl.core.replay.store import Store


class Experience:
    """A store, the source that picks from it, and the normalisers that learn from its steps.

    With a `fragment_length` of 0 it is given all its steps beforehand, as from a dataset.
    """

    def __init__(
        self, source: Source, normalizer: BatchNormalizer, gamma: float, fragment_length: int
    ) -> None:
        self.source, self.normalizer, self.fragment_length = source, normalizer, fragment_length
        self._schema, self._gamma = normalizer.schema, gamma
        if source.burn_in and "state_in" not in self._schema.decided:
            raise ConfigError("replay_buffer_config.replay_burn_in needs a recurrent model.")
        history = source.burn_in + max(0, fragment_length - source.capacity)
        replayed = isinstance(source, Replay) and fragment_length > 0
        self.store = Store(
            self._schema, source.num_envs, source.capacity, history, capacity_key(source), replayed
        )
        self._reader = BatchReader(self.store, self._schema, gamma)
        self._discounted_returns = zero_variable([source.num_envs], tf.float32)
        self.variables = {
            **prefixed("store/", self.store.variables),
            **prefixed("source/", source.variables),
            "discounted_returns": self._discounted_returns,
        }

    def keep(self, step: Step) -> None:
        columns, live = step
        self.store.add(columns, live)
        self.source.added(self.store.span(), live)
        if "obs" in columns:
            self.normalizer.observations.observe(columns["obs"], live)
        rewards, returns = self.normalizer.rewards, self._discounted_returns
        if rewards.variables:
            carried = tf.where(columns["t"] == 0, 0.0, self._gamma * returns)
            discounted = carried + rewards.clipped(columns["rewards"])
            rewards.observe(discounted, live)
            returns.assign(tf.where(live, discounted, returns))

    def is_warm(self) -> tf.Tensor:
        """Whether there are enough steps to learn from."""
        return tf.reduce_sum(self.store.count) > self.source.learning_starts

    def postprocess(self, length: int, change: Callable[[SampleBatch], SampleBatch]) -> None:
        """Pass each lane's last steps through `change`, and store the columns that it sets."""
        count = self.source.num_envs
        starts = self.store.count - length
        times = tf.range(length, dtype=tf.int64)[:, None] + starts
        # A lane that lost steps to autoresets is filled up with its earlier ones.
        fresh = times >= self.store.span().fresh
        fragment = self._reader.fragment(self._schema.fragment_reads, starts, length, fresh)
        changed = contents_of(change(self.normalizer(fragment))).columns
        columns = {name: changed[name] for name in self._schema.postprocessed}
        lanes = tf.broadcast_to(tf.range(count, dtype=tf.int64), times.shape)
        rows = reshape_head((times, lanes, columns, fresh), 2, [length * count])
        self.store.add_postprocessed(*rows)

    def sample(
        self, update: tf.Tensor, timestep: Any, seed: tf.Tensor
    ) -> tuple[Selection, dict[str, Any]]:
        """A minibatch's place in the store, and its columns, of which only `rewards` is not raw."""
        source = self.source
        selection = source.select(self.store.span(), update, timestep, seed)
        columns = self._reader.minibatch(
            selection, source.n_step, source.burn_in, self.normalizer.rewards
        )
        return selection, columns

    def as_batch(self, selection: Selection, columns: dict[str, Any]) -> SampleBatch:
        """What `sample` gave, as the hooks get it."""
        batch = as_sequences(columns, selection.valid.shape[1])
        return self.normalizer(batch, done={"rewards", *self._schema.postprocessed})

    def learned(self, selection: Selection, update: Update) -> None:
        """Tell the source, without the errors of rows that `prepare_batch` has appended."""
        outputs, sampled = update.outputs, selection.valid.shape.num_elements()
        errors: Any = outputs.get("td_error")
        if update.rows > sampled and tf.is_tensor(errors) and errors.shape[:1] == [update.rows]:
            outputs = {**outputs, "td_error": errors[:sampled]}
        self.source.learned(self.store.span(), selection, outputs)
