"""Gives observations of varying size a fixed shape: they are padded with zeros, and have a mask."""

import dataclasses
import functools
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tree
from gymnasium import spaces

from hookrl.core.base.errors import ConfigError, DataError, did_you_mean
from hookrl.core.ops.nests import path_name
from hookrl.core.ops.transforms import index_counts, space_structure
from hookrl.core.spaces.reader import LEAVES, Encoding, SpaceReader, check_cast, observation_spec

VARYING = (spaces.Sequence, spaces.Graph, spaces.Text, spaces.OneOf)
_FLAG = spaces.Discrete(2)


class Limits(NamedTuple):
    """The most elements of a `Sequence` or nodes of a `Graph`, and the most edges."""

    items: int = 32
    edges: int = 128

    @classmethod
    def of(cls, model: Any, action_space: Any) -> "Limits":
        """From the `model` keys."""
        points = model.points_at is not None and isinstance(action_space, spaces.Discrete)
        items = model.max_items or (int(action_space.n) if points else cls().items)
        return cls(items, model.max_edges or 4 * items)


class TooLargeError(DataError):
    """A value has `count` elements, which is more than the field `limit` of `Limits` allows."""

    limit: str | None = None
    count = 0


def _too_large(name: str, count: int, unit: str, most: int) -> TooLargeError:
    limit = {"characters": None, "edges": "edges"}.get(unit, "items")
    key = f"model.max_{limit}" if limit else "the max_length of its space"
    error = TooLargeError(f"{name} has {count} {unit}, and {key} is {most}. Raise that.")
    error.limit, error.count = limit, count
    return error


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    """One array of a padded observation.

    Attributes:
        element: the space of one of its elements.
        axes: the padded lengths, which come before an element's own axes.
        mask: says which of its elements are there. In a `OneOf`, its column `choice` does.
    """

    element: Any
    axes: tuple[int, ...] = ()
    mask: "Slot | None" = None
    choice: int | None = None

    @property
    def is_mask(self) -> bool:
        return self.element is _FLAG

    def space(self) -> Any:
        """That of the whole array, which also holds the zeros."""
        element = self.element
        if self.is_mask:
            return spaces.MultiBinary(self.axes)
        if self.mask is None or not isinstance(element, LEAVES):
            return element
        shape = (*self.axes, *(element.shape or ()))
        if isinstance(element, spaces.MultiBinary):
            return spaces.MultiBinary(shape)
        if isinstance(element, spaces.Box):
            low, high = element.low, element.high
        else:
            low, high = element.start, element.start + index_counts(element) - 1
        low, high = (np.broadcast_to(x, shape) for x in (np.minimum(low, 0), np.maximum(high, 0)))
        if isinstance(element, spaces.Box):
            return spaces.Box(low, high, shape, element.dtype.type)
        return spaces.MultiDiscrete(high - low + 1, start=low)


def slots_of(space: Any, limits: Limits | None = None) -> Any:
    """A nest of `Slot`s in the structure in which hooks see an observation."""
    return _slots(Slot(space), limits or Limits())


def _slots(outer: Slot, limits: Limits) -> Any:
    space = outer.element

    def inside(part: Any) -> Any:
        return _slots(dataclasses.replace(outer, element=part), limits)

    def mask_of(length: int) -> Slot:
        return Slot(_FLAG, (*outer.axes, length))

    def elements(element: Any, mask: Slot) -> Any:
        return _slots(Slot(element, mask.axes, mask), limits)

    match space:
        case spaces.Dict():
            return {key: inside(part) for key, part in space.items()}
        case spaces.Tuple():
            return tuple(map(inside, space))
        case spaces.Sequence():
            mask = mask_of(limits.items)
            return {"items": elements(space.feature_space, mask), "mask": mask}
        case spaces.Text():
            mask, character = mask_of(space.max_length), spaces.Discrete(len(space.characters))
            return {"items": elements(character, mask), "mask": mask}
        case spaces.OneOf():
            mask = mask_of(len(space.spaces))
            options = (Slot(x, outer.axes, mask, i) for i, x in enumerate(space.spaces))
            return {"items": tuple(_slots(each, limits) for each in options), "mask": mask}
        case spaces.Graph():
            mask, edge_mask = mask_of(limits.items), mask_of(limits.edges)
            found = {
                "nodes": elements(space.node_space, mask),
                "mask": mask,
                "edge_mask": edge_mask,
            }
            found["edge_links"] = elements(spaces.MultiDiscrete([limits.items] * 2), edge_mask)
            if space.edge_space is not None:
                found["edges"] = elements(space.edge_space, edge_mask)
            return found
    return outer


def is_varying(space: Any) -> bool:
    return any(isinstance(part, VARYING) for part in tree.flatten(space_structure(space)))


def padded_space(space: Any, limits: Limits | None = None) -> Any:
    """The space of fixed shapes in which hooks see an observation."""

    def joined(slots: Any) -> Any:
        if isinstance(slots, dict):
            return spaces.Dict({key: joined(part) for key, part in slots.items()})
        return spaces.Tuple(map(joined, slots)) if isinstance(slots, tuple) else slots.space()

    return joined(slots_of(space, limits)) if is_varying(space) else space


def pointed_part(space: Any, key: str) -> tuple[int, tuple[Any, ...]]:
    """The place and the path of the part that `model.points_at` names."""
    found = {
        "/".join(map(str, path)) or "obs": (place, path)
        for place, (path, part) in enumerate(tree.flatten_with_path(space_structure(space)))
        if isinstance(part, spaces.Sequence | spaces.Graph)
    }
    if key not in found:
        has = f"These have: {', '.join(found)}." if found else f"{space} has none."
        raise ConfigError(
            f"model.points_at is {key!r}, and must be the key of a Sequence or a Graph in the "
            f"observations. {has}{did_you_mean(key, found)}",
            "model.points_at",
        )
    return found[key]


def joined_rows(parts: Sequence[Any]) -> Any:
    """`np.concatenate`, for arrays that may have been padded to different limits."""
    if len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    shape = np.max([part.shape for part in parts], 0)
    gaps = ([(0, 0), *((0, n) for n in (shape - part.shape)[1:])] for part in parts)
    pairs = zip(parts, gaps, strict=True)
    return np.concatenate([np.pad(part, gap) for part, gap in pairs])


class ObservationReader(SpaceReader):
    """Takes observations as the environment gives them, or as they were padded to any limits.

    Attributes:
        declared: the environment's space, whose padded form is `space`.
        varies: whether the two differ.
    """

    def __init__(
        self, declared: Any, limits: Limits | None = None, spec: Any = observation_spec
    ) -> None:
        self.declared, self.limits, self.varies = declared, limits or Limits(), is_varying(declared)
        super().__init__(padded_space(declared, limits), "obs", spec, checks_encoding=True)
        self.slots = slots_of(declared, limits)

    def padded(self, value: Any, batched: bool, name: str) -> Any:
        if not self.varies:
            return value
        try:
            return _padded(self.declared, self.slots, value, batched, name)
        except DataError:
            raise
        except (LookupError, TypeError, ValueError):
            shown = "a batch of values" if batched else "a value"
            raise DataError(
                f"{name} is not {shown} of {self.declared}: {reprlib.repr(value)}."
            ) from None


def _keys(space: Any) -> Any:
    return space.keys() if isinstance(space, spaces.Dict) else range(len(space))


def _padded(space: Any, slots: Any, value: Any, batched: bool, name: str) -> Any:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return {
            key: _padded(space[key], slots[key], value[key], batched, f"{name}[{key!r}]")
            for key in _keys(space)
        }
    if not isinstance(space, VARYING):
        return value
    if not batched:
        _write(space, target := _blank(slots, ()), value, (), name)
    else:
        rows = len(value["mask"] if _is_padded(space, value) else value)
        _write_each(space, target := _blank(slots, (rows,)), value, True, (), name)
    return _arrays(target)


class _Target:
    """The array of a slot, while it is filled."""

    def __init__(self, slot: Slot, rows: tuple[int, ...]) -> None:
        self.slot, dtype = slot, np.int8 if slot.is_mask else slot.element.dtype
        self.array = np.zeros((*rows, *slot.axes, *slot.element.shape), dtype)

    def put(self, at: tuple[Any, ...], value: Any, name: str) -> None:
        given, element, needed = np.asarray(value), self.slot.element, self.array[at].shape
        if given.dtype.kind not in "biuf" or given.shape != needed:
            raise DataError(
                f"{name} must hold numbers in the shape {needed}, as {element} says, and has "
                f"{given.dtype} in {given.shape}."
            )
        if given.dtype not in (encoding := _encoding(self.slot)).exact:
            encoding.check(given, name)
        self.array[at] = given


@functools.lru_cache(maxsize=1024)
def _encoding(slot: Slot) -> Encoding:
    return Encoding(slot.element, slot.element.dtype)


# dm-tree would take several times as long, and these run at every step.
def _blank(slots: Any, rows: tuple[int, ...]) -> Any:
    if isinstance(slots, Slot):
        return _Target(slots, rows)
    parts = slots.items() if isinstance(slots, dict) else enumerate(slots)
    return {key: _blank(part, rows) for key, part in parts}


def _arrays(target: Any) -> Any:
    if isinstance(target, _Target):
        return target.array
    return {key: _arrays(part) for key, part in target.items()}


def _is_padded(space: Any, value: Any) -> bool:
    if not (isinstance(value, Mapping) and "mask" in value):
        return False
    element = getattr(space, "feature_space", None)
    return not (isinstance(element, spaces.Dict) and set(element) == set(value))


def _write(space: Any, target: Any, value: Any, at: tuple[int, ...], name: str) -> None:
    """One value, at the place `at` of the arrays' first axes."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key in _keys(space):
            _write(space[key], target[key], value[key], at, f"{name}[{key!r}]")
    elif not isinstance(space, VARYING):
        target.put(at, value, name)
    elif _is_padded(space, value):
        _copy(target, value, at, name, space)
    elif isinstance(space, spaces.OneOf):
        choice, inner = value
        if choice not in range(len(space.spaces)):
            raise DataError(f"{name} has the index {choice}, and its OneOf has no such space.")
        target["mask"].array[(*at, int(choice))] = 1
        _write(space.spaces[int(choice)], target["items"][int(choice)], inner, at, f"{name}[1]")
    elif isinstance(space, spaces.Graph):
        _write_graph(space, target, value, at, name)
    elif isinstance(space, spaces.Text):
        _mark(target["mask"], len(value), at, name, "characters")
        target["items"].array[(*at, slice(len(value)))] = _indices(space, value, name)
    else:
        element = space.feature_space
        count = _count(element, value) if space.stack else len(value)
        _mark(target["mask"], count, at, name, "elements")
        _write_each(element, target["items"], value, space.stack, at, name, count)


def _write_graph(space: Any, target: Any, graph: Any, at: tuple[int, ...], name: str) -> None:
    if isinstance(graph, Mapping):  # As JSON has it.
        graph = graph["nodes"], graph.get("edges"), graph.get("edge_links")
    nodes, edges, links = graph
    count, links = _count(space.node_space, nodes), np.asarray([] if links is None else links)
    _mark(target["mask"], count, at, name, "nodes")
    _mark(target["edge_mask"], len(links), at, name, "edges")
    _write_each(space.node_space, target["nodes"], nodes, True, at, f"{name}.nodes", count)
    if len(links):
        if links.min() < 0 or links.max() >= count:
            raise DataError(f"{name}.edge_links must be places among its {count} nodes.")
        target["edge_links"].put((*at, slice(len(links))), links, f"{name}.edge_links")
    if space.edge_space is not None and (len(links) or edges is not None):
        where = at, f"{name}.edges", len(links)
        _write_each(space.edge_space, target["edges"], edges, True, *where)


def _count(space: Any, stacked: Any) -> int:
    """How many values there are, where a `Dict` or a `Tuple` has a column for each part."""
    while isinstance(space, spaces.Dict | spaces.Tuple):
        key = next(iter(_keys(space)))
        space, stacked = space[key], stacked[key]
    return len(stacked)


def _write_each(
    space: Any,
    target: Any,
    values: Any,
    is_stacked: bool,
    at: tuple[int, ...],
    name: str,
    count: int | None = None,
) -> None:
    """Several values, along the axis that follows `at`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key in _keys(space):
            column = values[key] if is_stacked else [each[key] for each in values]
            _write_each(space[key], target[key], column, is_stacked, at, f"{name}[{key!r}]", count)
    elif count is None and _is_padded(space, values):
        _copy(target, values, at, name, space)
    elif count not in (None, len(values)):
        raise DataError(f"{name} has {len(values)} entries, where {count} belong.")
    elif isinstance(space, VARYING):
        for place, value in enumerate(values):
            _write(space, target, value, (*at, place), f"{name}[{place}]")
    elif count:
        target.put((*at, slice(count)), values, name)


def _mark(mask: _Target, count: int, at: tuple[int, ...], name: str, unit: str) -> None:
    if count > (limit := mask.slot.axes[-1]):
        raise _too_large(name, count, unit, limit)
    mask.array[at][:count] = 1


def _indices(space: spaces.Text, text: Any, name: str) -> list[int]:
    if not isinstance(text, str):
        raise TypeError
    places = [space.characters.find(character) for character in text]
    if -1 in places:
        raise DataError(f"{name} has {text[places.index(-1)]!r}, which is not in {space}.")
    return places


def _copy(target: Any, value: Any, at: tuple[int, ...], name: str, space: Any) -> None:
    """What has been padded before, perhaps to other limits."""
    for path, leaf in tree.flatten_with_path(target):
        given = np.asarray(functools.reduce(lambda part, key: part[key], path, value))
        own, label = leaf.array[(*at, ...)], path_name(name, path)
        padded = own.ndim - len(leaf.slot.element.shape)
        fits = given.ndim == own.ndim and given.shape[padded:] == own.shape[padded:]
        if not fits or given.dtype.kind not in "biuf":
            raise DataError(f"{label} must hold numbers in a shape like {own.shape}.")
        shared = tuple(slice(min(pair)) for pair in zip(given.shape, own.shape, strict=True))
        if leaf.slot.is_mask and np.count_nonzero(given) > np.count_nonzero(given[shared]):
            unit = "edges" if path[-1] == "edge_mask" else "elements"
            unit = "characters" if isinstance(space, spaces.Text) else unit
            raise _too_large(name, np.argwhere(given)[:, -1].max() + 1, unit, own.shape[-1])
        check_cast(given[shared], own.dtype, label, remedy="Declare a space that holds it.")
        own[shared] = given[shared]
