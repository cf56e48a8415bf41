"""What `evaluate` gives."""

import dataclasses
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class EvalResult:
    """The episodes that were played.

    Attributes:
        returns: each one's sum of the environment's own rewards. With several agents, it is the
            mean over those that took part.
        lengths: each one's steps.
        agent_returns: each agent's mean return, in a PettingZoo environment.
        outcomes: against an opponent, the numbers of `"wins"`, `"draws"` and `"losses"`.
        infos: the `info` of each one's last step. In a PettingZoo environment, each is a dict of
            those by agent.
    """

    returns: list[float]
    lengths: list[int]
    agent_returns: dict[Any, float] = dataclasses.field(default_factory=dict)
    outcomes: dict[str, int] = dataclasses.field(default_factory=dict)
    infos: list[dict[Any, Any]] = dataclasses.field(default_factory=list, compare=False, repr=False)

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return float(np.mean(self.returns))
