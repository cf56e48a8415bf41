"""Starts or joins Ray, and holds the actor that a runner lives in. Imports no TensorFlow."""

import contextlib
import logging
import os
import socket
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from hookrl.core.base.errors import HookRLError, import_extra
from hookrl.core.base.starting.quiet_import import start_tensorflow

_LOCAL = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_PRIVATE_SETTINGS = {
    # Ray swaps 127.0.0.1 for the machine's public address unless clusters are off.
    "ray._private.ray_constants.ENABLE_RAY_CLUSTER": False,
    # With the dashboard and usage statistics off, this server still asks cloud metadata services.
    "ray._private.node.Node.start_api_server": lambda *arguments, **keywords: None,
}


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

    def _built(self) -> Any:
        if self._runner is None:
            start_tensorflow()
            self._runner = self._recipe.open().build(self._index)
        return self._runner

    def _guarded(self, action: Any) -> Any:
        try:
            return action(self._built())
        except HookRLError as error:
            error.args = (f"Runner {self._index}, on {socket.gethostname()}: {error}",)
            raise

    def num_envs(self) -> int:
        return int(self._guarded(lambda runner: runner.num_envs))

    def ask_envs(self, requests: list[Any]) -> Any:
        return self._guarded(lambda runner: runner.ask_envs(requests))

    def collect(self, order: Any) -> Any:
        return self._guarded(lambda runner: runner.collect(order))

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
