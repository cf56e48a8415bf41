"""`clip_rewards`, on every column that shows rewards."""

import dataclasses
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from hookrl.core.batch.contents import CONTEXTS
from hookrl.core.batch.sample_batch import SampleBatch, contents_of
from hookrl.core.batch.schema import Schema


@dataclasses.dataclass(frozen=True)
class RewardClipper:
    """Steps are stored as they came, and clipped as they are read. `limit` is the config's key."""

    schema: Schema
    limit: bool | float = False

    def rewards(self, rewards: tf.Tensor) -> tf.Tensor:
        if self.limit is True:
            return tf.sign(rewards)
        return tf.clip_by_value(rewards, -self.limit, self.limit) if self.limit else rewards

    def __call__(self, batch: SampleBatch, done: Collection[str] = ()) -> SampleBatch:
        """A copy of the batch. Columns in `done`, with their views, are not raw and stay."""
        copy = batch.replace()
        if "rewards" not in done:
            contents_of(copy).columns = self._columns(contents_of(batch).columns, done)
        return copy

    def _columns(self, columns: dict[str, Any], done: Collection[str]) -> dict[str, Any]:
        def clipped(name: str, column: Any) -> Any:
            if name in CONTEXTS:
                return self._columns(column, done)
            is_raw = self.schema.shows_rewards(name) and name not in done
            return self.rewards(column) if is_raw else column

        return {name: clipped(name, column) for name, column in columns.items()}
