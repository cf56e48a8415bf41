"""What a policy has done so far: its counters, and every variable under a lasting name."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from hookrl.core.base.errors import HookError
from hookrl.core.ops.random import make_seed, stream_of
from hookrl.core.ops.run_time import AS_INPUT
from hookrl.core.ops.variables import read_values, under, zero_variable
from hookrl.core.xla.variables import is_seed_state, role_of, variables_of


class Counters:
    """The steps that a policy has acted, and the minibatches that it has learnt from.

    Attributes:
        planned: the length of its run, which is where the first call of `train` was to end.
    """

    def __init__(self) -> None:
        self.timestep = zero_variable([], tf.int64)
        self.num_grad_updates = zero_variable([], tf.int64)
        self.planned = zero_variable([], tf.int64)


class RandomStreams:
    """A seed is a hash of a stream's name and a counter, so there is no state to save.

    Attributes:
        identity: the config's seed. A runner adds its number, to draw other numbers than the rest.
            It is empty in the dummy pass, whose graph is then the same for every seed.
        are_inputs: whether every graph that has been traced since then can follow `change`.
    """

    def __init__(self) -> None:
        self.identity: tuple[int, ...] = ()
        self.are_inputs = True
        self._inputs: list[tuple[str, Callable[[float], None]]] = []

    def _stream(self, name: str) -> int:
        return stream_of("/".join([*map(str, self.identity), name]))

    def seed(self, name: str, counter: Any) -> tf.Tensor:
        if given := AS_INPUT.get()(self._stream(name)):
            self._inputs.append((name, given[1]))
        elif self.identity and not tf.executing_eagerly():
            self.are_inputs = False
        return make_seed(given[0] if given else tf.constant(self._stream(name)), counter)

    def change(self, *identity: int) -> None:
        self.identity = identity
        for name, assign in self._inputs:
            assign(self._stream(name))


def attribute_variables(plugin: object) -> dict[str, list[Any]]:
    """The variables in each attribute of a plugin, whether they are tracked or not."""
    attributes = getattr(plugin, "__dict__", {}).items()
    holders = (tf.Variable, keras.Variable, keras.Layer, tf.Module, dict, list, tuple)
    return {
        name: variables_of(value)
        for name, value in attributes
        if isinstance(value, holders) and not name.startswith("__")
    }


class State:
    """The weights, which are models and what hooks track; and the optimizers and counters.

    Attributes:
        things: whatever holds weights, by name.
        in_setup: whether hooks may add to it now.
        optional: the names of the things and groups that saved values may lack.
    """

    def __init__(self) -> None:
        self.things: dict[str, Any] = {}
        self._others: dict[str, Mapping[str, Any]] = {}
        self.in_setup = False
        self.optional: set[str] = set()

    def add(self, name: str, thing: Any) -> None:
        if name in self.things:
            raise HookError(f"Something is already tracked as {name!r}. Choose another name.")
        self.things[name] = thing

    def adopt(self, name: str, variables: list[Any]) -> None:
        """Save a plugin's variables that it has not tracked, under a name that is free."""
        names = (f"attributes/{name}{number or ''}" for number in itertools.count())
        name = next(each for each in names if each not in self.things)
        self.add(name, variables)
        self.optional.add(name)

    def add_others(self, group: str, variables: Mapping[str, Any]) -> None:
        """Variables that are saved, but are not weights."""
        self._others[group] = variables

    def tracked(self) -> dict[str, Any]:
        """What hooks have handed to `policy.track`, by the names that they gave."""
        return under("tracked/", self.things)

    def _of_things(self) -> dict[str, Any]:
        named: dict[str, Any] = {}
        seen: set[int] = set()
        for group, thing in self.things.items():
            for index, variable in enumerate(variables_of(thing, seen)):
                name, role = f"{group}/{index}", role_of(variable)
                if role.lower() != "variable" and not isinstance(thing, keras.Optimizer):
                    name += f"/{role}"
                named[name] = variable
        return named

    def others(self) -> dict[str, dict[str, Any]]:
        """By group and full name, the variables that are not weights, unless a hook tracks them."""
        tracked = set(map(id, self._of_things().values()))
        return {
            group: {f"{group}/{n}": v for n, v in variables.items() if id(v) not in tracked}
            for group, variables in self._others.items()
        }

    def variables(self) -> dict[str, Any]:
        """All that a checkpoint holds."""
        named = self._of_things()
        for group in self.others().values():
            named |= group
        return named

    def completed(self, values: Mapping[str, Any], variables: Mapping[str, Any]) -> dict[str, Any]:
        """Saved values, and the present ones of the optional `variables` that they lack."""
        prefixes = tuple(f"{name}/" for name in self.optional)
        lacking = {n: x for n, x in variables.items() if n.startswith(prefixes) and n not in values}
        return {**values, **read_values(lacking)}

    def weights(self) -> dict[str, Any]:
        """`variables`, less optimizers, counters and random-seed state."""
        others = {id(each) for group in self._others.values() for each in group.values()}
        return {
            name: variable
            for name, variable in self._of_things().items()
            if id(variable) not in others and not is_seed_state(variable)
        }
