"""Turns a batch of raw steps into the batch that hooks see."""

import dataclasses
from collections.abc import Collection
from typing import Any, Self

from gymnasium import spaces

from hookrl.core.batch.contents import CONTEXTS
from hookrl.core.batch.sample_batch import INSIDE, SampleBatch, contents_of
from hookrl.core.batch.schema import Schema
from hookrl.core.config.engine_keys import AlgorithmConfig
from hookrl.core.models.normalizers import ObservationNormalizer, RewardNormalizer
from hookrl.core.ops.nests import where_rows


@dataclasses.dataclass(frozen=True)
class BatchNormalizer:
    """Applies each normaliser to all the columns that it is for, views included.

    Attributes:
        keeps_zeros: whether the zeros of a view beyond an episode's ends stay zeros.
    """

    schema: Schema
    observations: ObservationNormalizer
    rewards: RewardNormalizer
    keeps_zeros: bool = True

    @classmethod
    def of(cls, schema: Schema, space: spaces.Space[Any], config: AlgorithmConfig) -> Self:
        is_current = config.defaults_version > 1
        standardises = config.observation_filter == "MeanStdFilter"
        observations = ObservationNormalizer(
            space, enabled=standardises, integers=is_current, every_box=config.filter_every_box
        )
        rewards = RewardNormalizer(config.normalize_rewards, config.clip_rewards)
        return cls(schema, observations, rewards, keeps_zeros=is_current)

    @property
    def restores_zeros(self) -> bool:
        """Whether it shifts those zeros, and so has to put them back."""
        return bool(self.observations.variables) and self.keeps_zeros

    def __call__(self, batch: SampleBatch, done: Collection[str] = ()) -> SampleBatch:
        """A copy of the batch. Columns in `done`, with their views, are not raw and stay."""
        copy = batch.replace()
        contents_of(copy).columns = self._columns(contents_of(batch).columns, done)
        return copy

    def _columns(self, columns: dict[str, Any], done: Collection[str]) -> dict[str, Any]:
        def normalized(name: str, column: Any) -> Any:
            if name in done:
                return column
            if self.schema.shows_observations(name):
                column = self.observations(column)
                inside = columns.get(name + INSIDE) if self.restores_zeros else None
                return column if inside is None else where_rows(inside, column)
            if name in CONTEXTS:
                return self._columns(column, done)
            is_raw = self.schema.shows_rewards(name) and "rewards" not in done
            return self.rewards(column) if is_raw else column

        return {name: normalized(name, column) for name, column in columns.items()}
