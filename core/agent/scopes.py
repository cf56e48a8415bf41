"""The call of the graph that a traced hook is part of."""

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

from hookrl.core.base.errors import HookError
from hookrl.core.xla.model_losses import ModelLosses
from hookrl.core.xla.shared_passes import SharedPasses


@dataclasses.dataclass
class Scope:
    """One call of the graph: one batch of actions, one fragment, or one objective's loss."""

    name: str
    counter: Any
    timestep: Any
    explore: bool = False
    is_training: bool = False
    calls: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    passes: SharedPasses = dataclasses.field(default_factory=SharedPasses)
    model_losses: ModelLosses | None = None
    # The scopes that its hooks have opened in teammates.
    guests: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)


class Scopes:
    """Knows the scope that each thread is in."""

    def __init__(self) -> None:
        self._local = threading.local()

    @property
    def is_active(self) -> bool:
        return getattr(self._local, "scope", None) is not None

    @property
    def current(self) -> Scope:
        if not self.is_active:
            raise HookError(
                "This works only inside a traced hook. Outside one, use compute_actions or "
                "compute_log_likelihoods."
            )
        scope: Scope = self._local.scope
        return scope

    @contextlib.contextmanager
    def entered(self, scope: Scope) -> Iterator[None]:
        outer = getattr(self._local, "scope", None)
        self._local.scope = scope
        try:
            with scope.guests:
                yield
        finally:
            self._local.scope = outer
