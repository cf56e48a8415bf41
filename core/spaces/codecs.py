"""What stands between a policy and an environment."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces
from gymnasium.wrappers.utils import RunningMeanStd

from hookrl.core.spaces.action_codec import ActionCodec
from hookrl.core.spaces.reader import SpaceReader, observation_spec


class Codecs(NamedTuple):
    """Reads a policy's observations, and codes its actions.

    Attributes:
        statistics: those of the normalising wrappers that it was last trained under, by name.
    """

    observations: SpaceReader
    actions: ActionCodec
    statistics: dict[str, RunningMeanStd]

    @classmethod
    def of(cls, observation_space: Any, action_space: Any, normalize_actions: bool = True) -> Self:
        observations = SpaceReader(observation_space, "obs", observation_spec, checks_encoding=True)
        return cls(observations, ActionCodec(action_space, normalize_actions), {})

    @property
    def observation_space(self) -> spaces.Space[Any]:
        return self.observations.space

    @property
    def action_space(self) -> spaces.Space[Any]:
        return self.actions.reader.space

    def statistics_to_json(self) -> dict[str, Any]:
        return {
            name: {
                "mean": np.asarray(each.mean).tolist(),
                "var": np.asarray(each.var).tolist(),
                "count": float(each.count),
                "dtype": str(each.mean.dtype),
            }
            for name, each in self.statistics.items()
        }

    def restore_statistics(self, saved: Mapping[str, Any]) -> None:
        for name, data in saved.items():
            each = RunningMeanStd(data["count"])  # type: ignore[no-untyped-call]
            each.mean, each.var = (np.array(data[key], data["dtype"]) for key in ("mean", "var"))
            self.statistics[name] = each
