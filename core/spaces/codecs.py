"""The pair through which a policy meets an environment."""

from typing import Any, NamedTuple, Self

from gymnasium import spaces

from hookrl.core.spaces.action_codec import ActionCodec
from hookrl.core.spaces.reader import SpaceReader, observation_spec


class Codecs(NamedTuple):
    """Reads a policy's observations, and codes its actions."""

    observations: SpaceReader
    actions: ActionCodec

    @classmethod
    def of(cls, observation_space: Any, action_space: Any, normalize_actions: bool = True) -> Self:
        observations = SpaceReader(observation_space, "obs", observation_spec, checks_encoding=True)
        return cls(observations, ActionCodec(action_space, normalize_actions))

    @property
    def observation_space(self) -> spaces.Space[Any]:
        return self.observations.space

    @property
    def action_space(self) -> spaces.Space[Any]:
        return self.actions.reader.space
