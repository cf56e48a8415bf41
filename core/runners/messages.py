"""What passes between the learner and a runner."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Order(NamedTuple):
    """What the learner sends: act with these weights, from the time `first` of a fragment on."""

    weights: Mapping[str, Any]
    timestep: int
    num_grad_updates: int
    first: int


class Fragment(NamedTuple):
    """What comes back. `restarted` says that it doesn't go on from the one before."""

    matrices: list[Any]
    restarted: bool
    warnings: list[str]
    doubts: dict[Any, str]
    final_infos: list[tuple[int, dict[Any, Any]]]
