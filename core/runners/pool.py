"""Starts or joins Ray, keeps runners alive in its actors, and gathers their fragments.

It imports no TensorFlow, which a runner must first set up.
"""

import contextlib
import gc
import logging
import os
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from hookrl.core.base.errors import HookRLError, import_extra, warn
from hookrl.core.base.pickling import Pickled
from hookrl.core.base.startup import start_tensorflow

_LOCAL = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_PRIVATE_SETTINGS = {
    # Ray swaps 127.0.0.1 for the machine's public address unless clusters are off.
    "ray._private.ray_constants.ENABLE_RAY_CLUSTER": False,
    # With the dashboard and usage statistics off, this server still asks cloud metadata services.
    "ray._private.node.Node.start_api_server": lambda *arguments, **keywords: None,
}
_POLL_SECONDS = 0.1
_CLOSE_SECONDS = 2.0
# A runner that dies this often without delivering anything will go on dying.
_MOST_DEATHS = 3


def connect(address: str | None = None) -> Any:
    """The module `ray`, connected: as it already is, to `address`, or to a new local Ray."""
    ray = import_extra("ray", "ray", "num_env_runners")
    if ray.is_initialized():
        return ray
    if address is not None:
        try:
            ray.init(address, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise HookRLError(f"Cannot join Ray at {address}: {error}") from error
        return ray
    os.environ.update(_LOCAL)
    with _kept_on_this_machine():
        ray.init(
            "local",
            include_dashboard=False,
            logging_level=logging.ERROR,
            _node_ip_address="127.0.0.1",
        )
    return ray


@contextlib.contextmanager
def _kept_on_this_machine() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, value in _PRIVATE_SETTINGS.items():
            try:
                stack.enter_context(mock.patch(name, value))
            except (ImportError, AttributeError) as error:
                raise HookRLError(
                    f"This Ray has no {name}, so hookrl cannot keep it from opening ports to other "
                    "machines, or from contacting them. Install ray==2.61.0, or start Ray yourself "
                    "with ray.init before you train."
                ) from error
        yield


class RunnerActor:
    """Builds its runner at the first call, whose error then reaches the learner as itself."""

    def __init__(self, recipe: Any, index: int, path: list[str]) -> None:
        self._recipe, self._index = recipe, index
        self._runner: Any = None
        sys.path += [folder for folder in path if folder not in sys.path and os.path.isdir(folder)]
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            if self._runner is None:
                start_tensorflow()
                self._runner = self._recipe.open().build(self._index)
            return getattr(self._runner, method)(*arguments)
        except HookRLError as error:
            error.args = (f"Runner {self._index}, on {socket.gethostname()}: {error}",)
            raise

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()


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
        self._calls: dict[int, tuple[Any, tuple[Any, ...]]] = {}

    def _start(self, index: int) -> Any:
        return self._actor_class.remote(self._recipe, index, [*map(os.path.abspath, sys.path)])

    def _call(self, index: int, *call: Any) -> None:
        self._calls[index] = self.actors[index].call.remote(*call), call

    def ask_all(self, *call: Any) -> Any:
        """Call a method of every runner, wait for them all, and return the first one's answer."""
        for index in range(self.count):
            self._call(index, *call)
        return self.gather(self.count, lambda: False)[0]

    def ask_envs(self, requests: list[Any]) -> list[Any]:
        """Pass each runner's environments their requests, once it has done its order."""
        width = len(requests) // self.count
        shares = [requests[index * width : (index + 1) * width] for index in range(self.count)]
        calls = [
            each.call.remote("ask_envs", x) for each, x in zip(self.actors, shares, strict=True)
        ]
        try:
            return [answer for answers in self._ray.get(calls) for answer in answers]
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from error

    def order(self, make_order: Callable[[], Any]) -> None:
        """Set every runner to work that is idle."""
        if idle := [index for index in range(self.count) if index not in self._calls]:
            shared = self._ray.put(make_order())
            for index in idle:
                self._call(index, "collect", shared)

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
        _, call = self._calls.pop(index)
        self._deaths[index] += 1
        if self._deaths[index] >= _MOST_DEATHS:
            self._deaths[index] = 0
            raise HookRLError(f"Runner {index} died {_MOST_DEATHS} times in a row. {error}")
        message = f"Runner {index} died. Another takes its place, in new episodes."
        warn(message)
        self._ray.kill(self.actors[index])
        self.actors[index] = self._start(index)
        self._call(index, *call)

    def close(self) -> None:
        # Any call would start Ray again if it has been shut down.
        if self._ray.is_initialized():
            with contextlib.suppress(Exception):
                closing = [actor.close.remote() for actor in self.actors]
                self._ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
                for actor in self.actors:
                    self._ray.kill(actor)
        self.actors = []
