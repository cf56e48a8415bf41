"""Tells which variable of a Keras optimizer belongs to which weight.

Keras says so only in their names: a slot's is its weight's path, and then its own role.
"""

import collections
import itertools
from collections.abc import Mapping
from typing import Any

import keras

from hookrl.core.xla.variables import role_of


def name_slots(optimizer: Any, trained: Mapping[str, Any]) -> dict[str, Any]:
    """An optimizer's variables in its order, under names such as `momentum/model/0/kernel`.

    `trained` has its weights in the order that it was built with, under the names to use for them.
    """
    owners = collections.defaultdict(list)
    for name, weight in trained.items():
        path = weight.path if isinstance(weight, keras.Variable) else weight.name.replace(":", "_")
        owners[path.replace("/", "_") + "_"].append(name)
    named: dict[str, Any] = {}
    for variable in optimizer.variables:
        prefixes = [prefix for prefix in owners if variable.name.startswith(prefix)]
        candidates = [role_of(variable)]
        if prefixes:
            prefix = max(prefixes, key=len)
            candidates = [f"{variable.name.removeprefix(prefix)}/{x}" for x in owners[prefix]]
        # Weights may share a path, and an optimizer that wraps another has two `iteration`s.
        numbered = (f"{candidates[0]}/{number}" for number in itertools.count(2))
        name = next(x for x in itertools.chain(candidates, numbered) if x not in named)
        named[name] = variable
    return named
