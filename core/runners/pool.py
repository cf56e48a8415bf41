"""Keeps runners alive in Ray actors, and gathers their fragments."""

import contextlib
import gc
import os
import sys
from collections.abc import Callable
from typing import Any

from hookrl.core.base.errors import HookRLError, warn
from hookrl.core.base.pickling import Pickled
from hookrl.core.runners.cluster import RunnerActor, connect
from hookrl.core.runners.messages import Order

_POLL_SECONDS = 0.1
_CLOSE_SECONDS = 2.0
# A runner that dies this often without delivering anything will go on dying.
_MOST_DEATHS = 3


class RunnerPool:
    """Each runner has at most one order at a time. A replacement gets the order again."""

    def __init__(self, recipe: Any, count: int) -> None:
        self._recipe = Pickled.of("The policy", recipe).checked()
        self._ray = connect()
        gc.collect()  # Ends the runners of policies that have been dropped.
        # No CPU is reserved: more runners than cores would wait for one for ever.
        self._actor_class = self._ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(RunnerActor)
        self.count = count
        self.actors = [self._start(index) for index in range(count)]
        self._deaths = [0] * count
        self._calls: dict[int, tuple[Any, Callable[[Any], Any]]] = {}

    def _start(self, index: int) -> Any:
        return self._actor_class.remote(self._recipe, index, [*map(os.path.abspath, sys.path)])

    def _call(self, index: int, method: Callable[[Any], Any]) -> None:
        self._calls[index] = method(self.actors[index]), method

    def num_envs(self) -> int:
        """Wait until all have started, and return how many environments each has."""
        for index in range(self.count):
            self._call(index, lambda actor: actor.num_envs.remote())
        return int(self.gather(self.count, lambda: False)[0])

    def ask_envs(self, requests: list[Any]) -> list[Any]:
        """Pass each runner's environments their requests, once it has done its order."""
        width = len(requests) // self.count
        shares = [requests[index * width : (index + 1) * width] for index in range(self.count)]
        calls = [actor.ask_envs.remote(x) for actor, x in zip(self.actors, shares, strict=True)]
        try:
            return [answer for answers in self._ray.get(calls) for answer in answers]
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from error

    def order(self, make_order: Callable[[], Order]) -> None:
        """Set every runner to work that is idle."""
        if idle := [index for index in range(self.count) if index not in self._calls]:
            shared = self._ray.put(make_order())
            for index in idle:
                self._call(index, lambda actor: actor.collect.remote(shared))

    def gather(self, at_least: int, should_stop: Callable[[], bool]) -> dict[int, Any]:
        """The answers that are ready, by runner, once there are enough; none if stopped first."""
        ray = self._ray
        results: dict[int, Any] = {}
        while len(results) < at_least:
            if should_stop():
                return {}
            waiting = {call: i for i, (call, _) in self._calls.items() if i not in results}
            ray.wait(list(waiting), num_returns=1, timeout=_POLL_SECONDS)
            for call in ray.wait(list(waiting), num_returns=len(waiting), timeout=0)[0]:
                index = waiting[call]
                try:
                    results[index], self._deaths[index] = ray.get(call), 0
                except ray.exceptions.RayTaskError as error:
                    del self._calls[index]
                    raise error.cause from (None if isinstance(error.cause, HookRLError) else error)
                except ray.exceptions.RayError as error:
                    self._replace(index, error)
        for index in results:
            del self._calls[index]
        return results

    def _replace(self, index: int, error: Exception) -> None:
        _, method = self._calls.pop(index)
        self._deaths[index] += 1
        if self._deaths[index] >= _MOST_DEATHS:
            self._deaths[index] = 0
            raise HookRLError(f"Runner {index} died {_MOST_DEATHS} times in a row. {error}")
        message = f"Runner {index} died. Another takes its place, in new episodes."
        warn(message)
        self._ray.kill(self.actors[index])
        self.actors[index] = self._start(index)
        self._call(index, method)

    def close(self) -> None:
        # Any call would start Ray again if it has been shut down.
        if self._ray.is_initialized():
            with contextlib.suppress(Exception):
                closing = [actor.close.remote() for actor in self.actors]
                self._ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
                for actor in self.actors:
                    self._ray.kill(actor)
        self.actors = []
