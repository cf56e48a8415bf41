"""The training copies of an environment, as the `on_*` hooks get them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from hookrl.core.base.errors import DataError

# Called with one copy, wherever that lives.
Request = Callable[[Any], Any]


class TrainingEnvs:
    """`ask(requests)` passes each copy to its own request, and gives the results."""

    def __init__(self, num_envs: int, ask: Callable[[list[Request]], Sequence[Any]]) -> None:
        self.num_envs, self._ask = num_envs, ask

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each copy's result of a method, or its value of an attribute that is none."""
        return tuple(self._ask([Call(name, args, kwargs)] * self.num_envs))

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
class Call:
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
