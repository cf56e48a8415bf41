"""Target networks, and how they follow their models."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from hookrl.core.base.errors import HookError
from hookrl.core.ops.weights import update_target_network
from hookrl.core.xla.control_flow import when
from hookrl.core.xla.variables import variables_of


class Targets:
    """The pairs of a model and the slow copy that follows it.

    Attributes:
        pairs: the target networks, which move as the config says.
        averages: those that move by a `tau` of their own, once in so many updates.
    """

    def __init__(self) -> None:
        self.pairs: list[tuple[Any, Any]] = []
        self.averages: list[tuple[Any, Any, float, int]] = []

    def add(self, online: Any, target: Any, tau: float | None = None, every: int = 1) -> None:
        if [each.shape for each in online.weights] != [each.shape for each in target.weights]:
            raise HookError("A target must be built, and have weights like those of its model.")
        update_target_network(online, target)
        if tau is None:
            self.pairs.append((online, target))
        else:
            self.averages.append((online, target, tau, every))

    def _all(self) -> list[tuple[Any, ...]]:
        return [*self.pairs, *self.averages]

    def has(self, model: Any) -> bool:
        return any(model is target for _, target, *_ in self._all())

    def following_variables(self) -> list[Any]:
        """Those of the targets, but for any that a target shares with its model."""
        found = []
        for online, target, *_ in self._all():
            shared = set(map(id, variables_of(online)))
            found += [each for each in variables_of(target) if id(each) not in shared]
        return found

    def update(self, tau: float) -> None:
        for online, target in _followers_first(self.pairs):
            update_target_network(online, target, tau)

    def update_averages(self, updates: tf.Variable) -> None:
        for online, target, tau, every in _followers_first(self.averages):
            move = functools.partial(update_target_network, online, target, tau)
            move() if every == 1 else when(updates % every == 0, move)


def _followers_first(links: Sequence[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """In a chain of targets, each must read the one that it follows before that one moves."""
    followed = {id(target): online for online, target, *_ in links}

    def depth(link: tuple[Any, ...]) -> int:
        model, steps = link[0], 0
        while id(model) in followed and steps < len(links):
            model, steps = followed[id(model)], steps + 1
        return steps

    return sorted(links, key=depth, reverse=True)
