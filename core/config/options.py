"""The base of every config class, the declaration of its keys, and changes to them."""

import dataclasses
import inspect
import typing
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self, TypeVar

from hookrl.core.base.errors import ConfigError, did_you_mean
from hookrl.core.config.foreign_keys import advice_for
from hookrl.core.config.values import Schedule, coerce, plain_schedule


@dataclasses.dataclass(frozen=True)
class Option:
    """One config key."""

    default: Any
    doc: str = ""
    minimum: float | None = None
    maximum: float | None = None
    above: float | None = None
    needs: str | None = None
    formerly: Any = ...
    annotation: Any = Any

    def parse(self, value: Any, key: str) -> Any:
        if isinstance(self.default, Config):
            return updated(self.default, value, key)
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
    formerly: Any = ...,
) -> Any:
    """Declare a key of a `Config` with its default, its documentation and its range.

    `needs` names the switch beside it without which it does nothing. Changing the key while that
    switch has its default gives a warning. `formerly` is its value in a checkpoint from before the
    key existed, where that is not the default.
    """
    return Option(default, doc, minimum, maximum, above, needs, formerly)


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
        defaults = {name: item.default for name, item in self._options.items()}
        vars(self)["_values"] = defaults
        given = updated(self, values or {}, "", validate=False)
        vars(self)["_values"] = _values_of(updated(given, more, ""))

    def validate(self) -> None:
        """Override to check keys against each other; raise `hookrl.HookRLError` on a mistake."""

    def replace(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> Self:
        """A copy with some keys changed. Keys may be dotted: `{"model.use_lstm": True}`."""
        return updated(self, {**(values or {}), **more}, "")

    def to_dict(self) -> dict[str, Any]:
        """The keys as plain dicts, lists, numbers and text."""
        return {name: _plain(value) for name, value in self._values.items()}

    def _check_changes(self, earlier: Self, path: str) -> None:
        """Override to refuse a change, given the config before it."""

    def _overridden_keys(self) -> Iterator[str]:
        """Override to give a sentence for each key that another one leaves without effect."""
        yield from ()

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


_Config = TypeVar("_Config", bound=Config)


def options_of(config: Config) -> dict[str, Option]:
    """The declaration of each key."""
    return config._options  # noqa: SLF001


def updated(config: _Config, changes: Any, path: str, validate: bool = True) -> _Config:
    """A copy with some keys changed. Errors name a key under `path`, the config's own."""
    if not isinstance(changes, Mapping):
        raise ConfigError(f"{path or 'A config'} must be a mapping, got {changes!r}.", path)
    options = options_of(config)
    values = _values_of(config)
    for name, value in nest_dotted(changes).items():
        key = f"{path}.{name}" if path else name
        if name not in options:
            raise ConfigError(f"There is no config key {key}.{_hint(config, name, key)}", key)
        if isinstance(values[name], Config):
            values[name] = updated(values[name], value, key)
        else:
            values[name] = options[name].parse(value, key)
    copy = object.__new__(type(config))
    vars(copy)["_values"] = values
    if validate:
        copy.validate()
    copy._check_changes(config, path)
    return copy


def _values_of(config: Config) -> dict[str, Any]:
    return {name: config[name] for name in config}


def _hint(config: Config, name: str, key: str) -> str:
    for outer in config:
        if isinstance(config[outer], Config) and name in config[outer]:
            return f" Did you mean {outer}.{name}?"
    return advice_for(key) or did_you_mean(name, options_of(config))


def leaf_keys(config: Config, prefix: str = "") -> Iterator[tuple[str, Any, Option]]:
    """Every key that is no nested config, dotted, with its value and its declaration."""
    for name, item in options_of(config).items():
        if isinstance(config[name], Config):
            yield from leaf_keys(config[name], f"{prefix}{name}.")
        else:
            yield prefix + name, _plain(config[name]), item


def former_values(config_class: type[Config]) -> dict[str, Any]:
    """What the keys that an older checkpoint may lack were then."""
    options = config_class._options.items()  # noqa: SLF001
    return {name: item.formerly for name, item in options if item.formerly is not ...}


def idle_keys(config: Config, prefix: str = "") -> Iterator[str]:
    """A sentence for each key that was changed, and has no effect beside the others."""
    options = options_of(config)
    changed = {name for name, item in options.items() if config[name] != item.default}
    for name, item in options.items():
        if isinstance(config[name], Config):
            yield from idle_keys(config[name], f"{prefix}{name}.")
        elif name in changed and item.needs and item.needs not in changed:
            yield f"{prefix}{name} has no effect without {prefix}{item.needs}."
    yield from config._overridden_keys()  # noqa: SLF001


def _declare(
    cls: type, name: str, value: Any, annotations: dict[str, Any], inherited: Option | None
) -> Option:
    key = f"{cls.__name__}.{name}"
    if value is dataclasses.MISSING:
        raise ConfigError(f"{key} needs a default.")
    if inherited is not None and not isinstance(value, Option):
        return dataclasses.replace(inherited, default=inherited.parse(value, key))
    if name not in annotations:
        raise ConfigError(f"{key} is a new key, so it needs a type annotation.{advice_for(name)}")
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


def dotted(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The opposite of `nest_dotted`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            flat |= dotted(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def laid_over(base: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`merge`, less the keys of `base` that would mask a given one or clash with it."""
    base, given = nest_dotted(base), nest_dotted(given)
    if "lr" in given:
        base.pop("lr_schedule", None)
    elif given.get("lr_schedule") is not None:
        base.pop("lr", None)
    if "n_step" in given and "dataset_n_step" in base:
        base["dataset_n_step"] = None
    old, new = (each.get("exploration_config") for each in (base, given))
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        if new.keys() & {"initial_epsilon", "final_epsilon", "epsilon_timesteps"}:
            base["exploration_config"] = {key: old[key] for key in old if key != "epsilon_schedule"}
        if str(new.get("type") or old.get("type")).lower() != str(old.get("type")).lower():
            del base["exploration_config"]
    return merge(base, given)


def _plain(value: Any) -> Any:
    if isinstance(value, Config):
        return value.to_dict()
    if isinstance(value, Schedule):
        return plain_schedule(value)
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple | list) else value
