"""Spaces as JSON."""

from typing import Any

import numpy as np
from gymnasium import spaces


def _numbers(array: Any) -> Any:
    """One number if all are the same, else nested lists. JSON has no infinity, so that is text."""
    array = np.asarray(array)
    if array.size and (array == array.flat[0]).all():
        array = np.asarray(array.flat[0])
    return np.where(np.isfinite(array), array.astype(object), array.astype(str)).tolist()


def space_to_json(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": [[k, space_to_json(part)] for k, part in space.items()]}
    if isinstance(space, spaces.Tuple | spaces.OneOf):
        name = "Tuple" if isinstance(space, spaces.Tuple) else "OneOf"
        return {"type": name, "spaces": [space_to_json(part) for part in space.spaces]}
    if isinstance(space, spaces.Sequence):
        parts = [space_to_json(space.feature_space)]
        return {"type": "Sequence", "spaces": parts, "stack": bool(space.stack)}
    if isinstance(space, spaces.Graph):
        both = space.node_space, space.edge_space
        return {"type": "Graph", "spaces": [space_to_json(x) for x in both if x is not None]}
    if isinstance(space, spaces.Text):
        lengths = {"min_length": space.min_length, "max_length": space.max_length}
        return {"type": "Text", **lengths, "charset": space.characters}
    fields = {
        spaces.Box: ("low", "high"),
        spaces.Discrete: ("n", "start"),
        spaces.MultiDiscrete: ("nvec", "start"),
        spaces.MultiBinary: (),
    }
    kind = next(kind for kind in fields if isinstance(space, kind))
    values = {name: _numbers(getattr(space, name)) for name in fields[kind]}
    return {"type": kind.__name__, "shape": list(space.shape), "dtype": space.dtype.name, **values}


def space_from_json(data: dict[str, Any]) -> spaces.Space[Any]:
    def array(name: str) -> Any:
        values = np.array(data[name], object).astype(data["dtype"])
        return np.broadcast_to(values, data["shape"]).copy()

    match data["type"]:
        case "Dict":
            return spaces.Dict([(key, space_from_json(part)) for key, part in data["spaces"]])
        case "Tuple":
            return spaces.Tuple([space_from_json(part) for part in data["spaces"]])
        case "OneOf":
            return spaces.OneOf([space_from_json(part) for part in data["spaces"]])
        case "Sequence":
            return spaces.Sequence(space_from_json(data["spaces"][0]), stack=data["stack"])
        case "Graph":
            nodes, *edges = map(space_from_json, data["spaces"])
            return spaces.Graph(nodes, edges[0] if edges else None)
        case "Text":
            limit, charset = data["max_length"], data["charset"]
            return spaces.Text(limit, min_length=data["min_length"], charset=charset)
        case "Box":
            return spaces.Box(array("low"), array("high"), data["shape"], data["dtype"])
        case "Discrete":
            dtype = {} if data["dtype"] == "int64" else {"dtype": np.dtype(data["dtype"])}
            return spaces.Discrete(data["n"], start=data["start"], **dtype)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(array("nvec"), data["dtype"], start=array("start"))
        case "MultiBinary":
            shape = data["shape"]
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    raise ValueError(f"unknown space {data['type']!r}")


def same_space(one: Any, other: Any) -> bool:
    """Whether two spaces hold the same values, whatever the order of their keys."""

    def comparable(data: Any) -> Any:
        if data["type"] == "Dict":
            return {key: comparable(part) for key, part in data["spaces"]}
        return {**data, "spaces": [comparable(part) for part in data.get("spaces", ())]}

    try:
        return bool(comparable(space_to_json(one)) == comparable(space_to_json(other)))
    except StopIteration:
        return False
