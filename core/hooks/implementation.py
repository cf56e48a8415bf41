"""One plugin's function for one hook, and what the manager needs in order to call it."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol


@dataclasses.dataclass(frozen=True)
class Implementation:
    """One plugin's function for one hook."""

    hook: str
    label: str
    plugin: object
    function: Callable[..., Any]
    arguments: tuple[str, ...]
    wrapper: bool
    traced: bool


class Caller(Protocol):
    """What the graph builder adds to each call of an implementation."""

    def seed(self, name: str) -> Any:
        """A seed that no other call gets."""

    def running(self, implementation: Implementation) -> contextlib.AbstractContextManager[None]:
        """A scope around the implementation's own code."""

    def convert(self, implementation: Implementation) -> Callable[..., Any]:
        """The function to call, which may be an AutoGraph rewrite."""

    def serves(self, implementation: Implementation, objective: str) -> bool:
        """Whether the implementation takes part in an objective."""


class ResultObserver(Protocol):
    """What the graph builder does with the result of each implementation."""

    def editing(
        self, implementation: Implementation, batch: Any, again: Callable[[Any], Any] | None
    ) -> contextlib.AbstractContextManager[None]:
        """A scope around a chained hook's changes. `again` calls it on another batch."""

    def adopt(self, batch: Any, returned: Mapping[str, Any]) -> None:
        """Give the batch of a chained hook the columns that an implementation returned."""

    def returned(self, implementation: Implementation, result: Any, inner: Any) -> None:
        """`inner` is what a wrapper got from the others."""
