"""Notes which keys of a config are read."""

import contextlib
from collections.abc import Iterator
from typing import Any

from hookrl.core.config.options import Config


class KeyReads:
    """`keys` has the dotted name of each key that was read while its config was watched."""

    def __init__(self) -> None:
        self.keys: set[str] = set()

    @contextlib.contextmanager
    def watching(self, config: Config, prefix: str = "") -> Iterator[None]:
        values = vars(config)["_values"]
        with contextlib.ExitStack() as stack:
            for name, value in dict.items(values):  # Not as a read, if it is watched already.
                if isinstance(value, Config):
                    stack.enter_context(self.watching(value, f"{prefix}{name}."))
            stack.callback(vars(config).update, _values=values)
            vars(config)["_values"] = _Noting(values, self.keys, prefix)
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For making a changed copy of a config, which reads all its keys."""
        before = set(self.keys)
        yield
        self.keys &= before


class _Noting(dict[str, Any]):
    def __init__(self, values: dict[str, Any], reads: set[str], prefix: str) -> None:
        super().__init__(values)
        self._reads, self._prefix = reads, prefix

    def __getitem__(self, name: str) -> Any:
        self._reads.add(self._prefix + name)
        return super().__getitem__(name)

    def items(self) -> Any:
        return [(name, self[name]) for name in self]
