"""Decides whether a copy of an environment that has failed is replaced, and says so."""

from collections.abc import Callable, Sequence
from typing import Any

from hookrl.core.base.errors import DataError, PolicyInUseError, warn
from hookrl.core.envs.wrappers import SetAttribute


class Restarts:
    """Each of some copies may be replaced `most` times.

    Attributes:
        counts: how often each has been.
        attributes: for each, the latest `SetAttribute` by name, which a new copy gets too.
        prepare: is given each new copy that is made in this process.
    """

    def __init__(self, copies: int, most: int = 0) -> None:
        self.most, self.counts = most, [0] * copies
        self.attributes: list[dict[str, SetAttribute]] = [{} for _ in range(copies)]
        self.prepare: Callable[[Any], None] = lambda env: None

    def remember(self, requests: Sequence[Any]) -> None:
        for own, request in zip(self.attributes, requests, strict=True):
            if self.most and isinstance(request, SetAttribute):
                own[request.name] = request

    def count(self, copies: Sequence[int], error: Exception) -> None:
        """Raises `error` unless they may be replaced. A new copy would repeat a user's mistake."""
        if not self.most or isinstance(error, DataError | PolicyInUseError):
            raise error
        if max(self.counts[copy] for copy in copies) == self.most:
            error.add_note(f"It has been replaced {self.most:,} times, as max_env_restarts allows.")
            raise error
        for copy in copies:
            self.counts[copy] += 1
        which = f"copies {copies[0]} to {copies[-1]} are" if copies[1:] else f"copy {copies[0]} is"
        count = max(self.counts[copy] for copy in copies)
        warn(f"The environment's {which} replaced ({count:,} of {self.most:,}), after {error!r}")
