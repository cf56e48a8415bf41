"""The training copies of an environment, as the `on_*` hooks get them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from hookrl.core.base.errors import DataError

# Called with one copy, wherever that lives.
Request = Callable[[Any], Any]


class TrainingEnvs:
    """The argument `envs` of a callback, with the methods of a gymnasium `VectorEnv`.

    Attributes:
        num_envs: how many copies of the environment are being trained on.
    """

    num_envs: int

    def __init__(self, num_envs: int, ask: Callable[[list[Request]], Sequence[Any]]) -> None:
        """`ask(requests)` passes each copy to its own request, and gives the results."""
        self.num_envs, self._ask = num_envs, ask

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each copy, and return the results. A plain attribute is only read."""
        return tuple(self._ask([CallMethod(name, args, kwargs)] * self.num_envs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """The same as `call`, as in gymnasium."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of each copy: to one value, or to its own in a list or a tuple."""
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise DataError(f"set_attr got {len(values)} values for {self.num_envs} environments.")
        self._ask([SetAttribute(name, value) for value in values])


@dataclasses.dataclass(frozen=True)
class CallMethod:
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, env: Any) -> Any:
        found = env.get_wrapper_attr(self.name)
        return found(*self.args, **self.kwargs) if callable(found) else found


@dataclasses.dataclass(frozen=True)
class SetAttribute:
    name: str
    value: Any

    def __call__(self, env: Any) -> None:
        env.set_wrapper_attr(self.name, self.value)
