"""A dict that is handed out as a copy, and so refuses to be changed."""

from collections.abc import Mapping
from typing import Any, NoReturn

from hookrl.core.base.errors import HookRLError


class ReadOnlyError(HookRLError, TypeError):
    """Something that can only be read was changed."""


class ReadOnlyCopy(dict[str, Any]):
    """`name` is what the user calls it, and `advice` says what to do in place of a change."""

    def __init__(self, items: Mapping[str, Any], name: str, advice: str) -> None:
        super().__init__(items)
        self._message = f"{name} cannot be changed. {advice}"

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ReadOnlyError(self._message)

    __setitem__ = __delitem__ = __ior__ = _refuse
    update = setdefault = pop = popitem = clear = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
