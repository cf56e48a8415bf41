"""Turns what a user wrote into a value of an annotated type."""

import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal

from hookrl.core.base.errors import ConfigError, did_you_mean
from hookrl.core.base.numbers import parse_number
from hookrl.core.base.typed_text import TRUTH, has_thousands_dots, typed

Parser = Callable[[Any, str], Any]
_PARSERS: dict[type, Parser] = {}


def parser_of(kind: type) -> Callable[[Parser], Parser]:
    """Mark the function that makes a `kind` from what a user wrote for a key."""

    def register(parser: Parser) -> Parser:
        _PARSERS[kind] = parser
        return parser

    return register


def whole_number(value: object, name: str, minimum: int) -> int:
    """`value` as an int of at least `minimum`."""
    number: int = coerce(value, int, name)
    if number < minimum:
        raise ConfigError(f"{name} must be at least {minimum}, got {value!r}.", name)
    return number


def coerce(value: Any, annotation: Any, key: str) -> Any:
    """`value` as the type `annotation`; lists become tuples, so that configs stay immutable.

    Under `Any`, bare text gets the type that it spells. `object` leaves it to a later call.
    """
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if origin in (types.UnionType, typing.Union):
        return _coerce_union(value, annotation, key)
    if origin is Literal:
        spelt = {str(each).lower(): each for each in arguments}
        if value in arguments:
            return arguments[arguments.index(value)]
        if isinstance(value, str) and value.strip().lower() in spelt:
            return spelt[value.strip().lower()]
        hint = did_you_mean(str(value), map(str, arguments))
        raise ConfigError(f"{key} cannot be {value!r}.{hint}", key)
    if origin is tuple and isinstance(value, list | tuple):
        kinds = [arguments[0]] * len(value) if arguments[-1] is Ellipsis else arguments
        if len(kinds) == len(value):
            return tuple(coerce(item, kind, key) for item, kind in zip(value, kinds, strict=True))
    elif origin is Mapping and isinstance(value, Mapping):
        return types.MappingProxyType(
            {str(name): coerce(item, arguments[1], f"{key}.{name}") for name, item in value.items()}
        )
    elif annotation is bool:
        if isinstance(value, bool | str) and str(value).lower() in TRUTH:
            return TRUTH[str(value).lower()]
    elif annotation is int and has_thousands_dots(value):
        raise ConfigError(
            f"{key} is {value}, in which a dot may group thousands or begin decimals. Write a "
            f"whole number without it, such as {value.replace('.', '')}.",
            key,
        )
    elif annotation in (int, float):
        number = parse_number(value)
        if number is not None and (annotation is float or number == int(number)):
            return annotation(number)
    elif annotation is str and isinstance(value, str):
        return str(value)
    elif annotation in (Any, object):
        return typed(value) if annotation is Any else value
    elif annotation in _PARSERS:
        return _PARSERS[annotation](value, key)
    raise ConfigError(f"{key} must be {describe(annotation)}, got {_shorten(value)}.", key)


def _coerce_union(value: Any, annotation: Any, key: str) -> Any:
    kinds = [kind for kind in typing.get_args(annotation) if kind is not types.NoneType]
    is_none = value is None or (isinstance(value, str) and value.lower() in ("none", "null"))
    if is_none and types.NoneType in typing.get_args(annotation):
        return None
    for kind in kinds[:-1]:
        try:
            return coerce(value, kind, key)
        except ConfigError:
            continue
    return coerce(value, kinds[-1], key)


def describe(annotation: Any) -> str:
    """The type in words."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(map(describe, arguments))
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin is tuple:
        parts = ", ".join("..." if kind is Ellipsis else describe(kind) for kind in arguments)
        return f"a list [{parts}]"
    words = {
        bool: "true or false",
        int: "a whole number",
        float: "a number",
        str: "text",
        types.NoneType: "None",
    }
    if annotation in words:
        return words[annotation]
    return "a mapping" if origin is Mapping else f"a {getattr(annotation, '__name__', annotation)}"


def _shorten(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
