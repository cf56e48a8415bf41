"""The base of every config class: typed, documented, validated and immutable."""

import dataclasses
import inspect
import typing
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from hookrl.core.base.errors import ConfigError, did_you_mean
from hookrl.core.config.coerce import coerce
from hookrl.core.config.foreign_keys import advice_for
from hookrl.core.config.schedules import Schedule


@dataclasses.dataclass(frozen=True)
class Option:
    """One config key."""

    default: Any
    doc: str = ""
    minimum: float | None = None
    maximum: float | None = None
    above: float | None = None
    needs: str | None = None
    annotation: Any = Any

    def parse(self, value: Any, key: str) -> Any:
        if isinstance(self.default, Config):
            return self.default._updated(value, key)
        value = coerce(value, self.annotation, key)
        self._check_range(value, key)
        return value

    def _check_range(self, value: Any, key: str) -> None:
        if isinstance(value, tuple):
            for item in value:
                self._check_range(item, key)
        elif isinstance(value, int | float):
            if self.minimum is not None and value < self.minimum:
                raise ConfigError(f"{key} must be at least {self.minimum}, got {value}.", key)
            if self.maximum is not None and value > self.maximum:
                raise ConfigError(f"{key} must be at most {self.maximum}, got {value}.", key)
            if self.above is not None and value <= self.above:
                raise ConfigError(f"{key} must be above {self.above}, got {value}.", key)


def option(
    default: Any,
    doc: str,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    above: float | None = None,
    needs: str | None = None,
) -> Any:
    """Declare a key of a `Config` with its default, its documentation and its range.

    `needs` names the switch beside it without which it does nothing. Changing the key while that
    switch has its default gives a warning.
    """
    return Option(default, doc, minimum, maximum, above, needs)


class Config(Mapping[str, Any]):
    """An immutable set of typed keys, read as `config.lr` or `config["lr"]`.

    Declare a key as `coef: float = option(0.5, "What it does.", minimum=0)`. A subclass changes a
    default with `lr = 1e-3`, and that of a nested config with a dict of the keys that differ.
    """

    _options: ClassVar[dict[str, Option]] = {}
    _values: dict[str, Any]

    def __init_subclass__(cls) -> None:
        options: dict[str, Option] = {}
        for base in reversed(cls.__mro__[1:]):
            options.update(vars(base).get("_declared", {}))
        annotations = inspect.get_annotations(cls, eval_str=True)
        declared = {}
        for name in {**annotations, **vars(cls)}:
            if name.startswith("_") or typing.get_origin(annotations.get(name)) is ClassVar:
                continue
            value = vars(cls).get(name, dataclasses.MISSING)
            if callable(value) or hasattr(value, "__get__"):
                continue
            declared[name] = _declare(cls, name, value, annotations, options.get(name))
            delattr(cls, name)
        cls._declared = declared  # type: ignore[attr-defined]
        cls._options = {**options, **declared}

    def __init__(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        self._fill({name: item.default for name, item in self._options.items()})
        self._fill(self._updated(values or {}, "", validate=False)._updated(more, "")._values)

    def validate(self) -> None:
        """Override to check keys against each other; raise `hookrl.HookRLError` on a mistake."""

    def replace(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> Self:
        """A copy with some keys changed. Keys may be dotted: `{"model.use_lstm": True}`."""
        return self._updated({**(values or {}), **more}, "")

    def to_dict(self) -> dict[str, Any]:
        """The keys as plain dicts, lists, numbers and text."""
        return {name: _plain(value) for name, value in self._values.items()}

    def _fill(self, values: dict[str, Any]) -> None:
        object.__setattr__(self, "_values", values)

    def _updated(self, changes: Any, path: str, validate: bool = True) -> Self:
        if not isinstance(changes, Mapping):
            raise ConfigError(f"{path or 'A config'} must be a mapping, got {changes!r}.", path)
        values = dict(self._values)
        for name, value in nest_dotted(changes).items():
            key = f"{path}.{name}" if path else name
            if name not in self._options:
                raise ConfigError(f"There is no config key {key}.{self._hint(name, key)}", key)
            if isinstance(values[name], Config):
                values[name] = values[name]._updated(value, key)
            else:
                values[name] = self._options[name].parse(value, key)
        updated = object.__new__(type(self))
        updated._fill(values)
        if validate:
            updated.validate()
        return updated

    def _hint(self, name: str, key: str) -> str:
        for outer, value in self._values.items():
            if isinstance(value, Config) and name in value:
                return f" Did you mean {outer}.{name}?"
        return advice_for(key) or did_you_mean(name, self._options)

    def _walk(self, prefix: str = "") -> Iterator[tuple[str, Any, Option]]:
        """Every leaf key, dotted, with its value and its declaration."""
        for name, value in self._values.items():
            if isinstance(value, Config):
                yield from value._walk(f"{prefix}{name}.")
            else:
                yield prefix + name, _plain(value), self._options[name]

    def _idle_keys(self, prefix: str = "") -> Iterator[str]:
        """A sentence for each key that was changed while the switch that it needs was not."""
        changed = {name for name, item in self._options.items() if self[name] != item.default}
        for name, item in self._options.items():
            if isinstance(self[name], Config):
                yield from self[name]._idle_keys(f"{prefix}{name}.")
            elif name in changed and item.needs and item.needs not in changed:
                yield f"{prefix}{name} has no effect without {prefix}{item.needs}."

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name in self._values:
            return self._values[name]
        raise AttributeError(f"{type(self).__name__} has no key {name}.")

    def __setattr__(self, name: str, value: Any) -> None:
        raise ConfigError(f"A config is immutable. Use config.replace({name}=...) for a copy.")

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and self.to_dict() == _plain(other)

    def __hash__(self) -> int:
        return hash(frozenset(self._values))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.to_dict(),)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.to_dict()})"


def _declare(
    cls: type, name: str, value: Any, annotations: dict[str, Any], inherited: Option | None
) -> Option:
    key = f"{cls.__name__}.{name}"
    if value is dataclasses.MISSING:
        raise ConfigError(f"{key} needs a default.")
    if inherited is not None and not isinstance(value, Option):
        return dataclasses.replace(inherited, default=inherited.parse(value, key))
    if name not in annotations:
        raise ConfigError(f"{key} is a new key, so it needs a type annotation.")
    declared = value if isinstance(value, Option) else Option(value)
    declared = dataclasses.replace(declared, annotation=annotations[name])
    return dataclasses.replace(declared, default=declared.parse(declared.default, key))


def nest_dotted(values: Mapping[str, Any]) -> dict[str, Any]:
    """`{"a.b": 1}` as `{"a": {"b": 1}}`. A later key wins over an earlier one."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        head, dot, rest = str(key).partition(".")
        if dot:
            value = {rest: value}
        if isinstance(value, Mapping) and not isinstance(value, Config):
            value = nest_dotted(value)
        nested = merge(nested, {head: value})
    return nested


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` laid over it, mapping by mapping."""
    merged = dict(base)
    for key, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if both else value
    return merged


def _plain(value: Any) -> Any:
    if isinstance(value, Config):
        return value.to_dict()
    if isinstance(value, Schedule):
        return value._to_plain()
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple | list) else value
