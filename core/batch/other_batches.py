"""The rows of other agents that go with a batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any


class OtherBatches(Mapping[Any, Any]):
    """Each agent's batch is made by `make(agent)`, when a hook first asks for it."""

    def __init__(self, agents: Sequence[Any], make: Callable[[Any], Any]) -> None:
        self._agents, self._make = agents, make
        self._made: dict[Any, Any] = {}

    def each(self, change: Callable[[Any], Any]) -> "OtherBatches":
        """The same agents, with each batch passed through a function."""
        return OtherBatches(self._agents, lambda agent: change(self[agent]))

    def __getitem__(self, agent: Any) -> Any:
        if agent not in self._made:
            self._made[agent] = self._make(agent)
        return self._made[agent]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._agents)

    def __len__(self) -> int:
        return len(self._agents)


def given_batches(batches: Mapping[Any, Any]) -> OtherBatches:
    return OtherBatches(list(batches), batches.__getitem__)
