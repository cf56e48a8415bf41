"""One copy of an environment in a process of its own. Imports no TensorFlow."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import threading
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle
import gymnasium as gym

from hookrl.core.base.errors import HookRLError

_POLL_SECONDS, _CLOSE_SECONDS = 0.1, 2.0


def call_method(env: gym.Env[Any, Any], name: str) -> Any:
    """The result of a method of the environment or its wrappers; `None` if they have none."""
    return env.get_wrapper_attr(name)() if env.has_wrapper_attr(name) else None


def copy_failed(index: int, error: BaseException) -> Exception:
    """A `HookRLError` that names the copy, and that is caught wherever `error` would be."""
    kind = type(error)
    message = f"The environment's copy {index} failed, with {kind.__name__}: {error}"
    members = {"__init__": Exception.__init__, "__str__": Exception.__str__}
    bases = (kind,) if issubclass(kind, HookRLError) else (HookRLError, kind)
    try:
        failure: Exception = type(kind.__name__, bases, members)(message)
    except TypeError:  # Not every exception can be inherited from.
        return HookRLError(message)
    vars(failure).update(vars(error))
    return failure


def pack_factory(factory: Callable[[], Any]) -> bytes:
    """With the ids that are registered here, which a new process may not know."""
    specs = {}
    for env_id, spec in gym.registry.items():
        with contextlib.suppress(Exception):  # Most likely the factory needs another one.
            specs[env_id] = cloudpickle.dumps(spec)
    return bytes(cloudpickle.dumps((specs, cloudpickle.dumps(factory))))


class EnvWorker:
    """The learner's end. Each `send` is followed by one `receive`."""

    def __init__(self, index: int, packed_factory: bytes) -> None:
        self._index = index
        # A forked worker hangs if the environment uses TensorFlow.
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, packed_factory), daemon=True)
        self._process.start()
        theirs.close()
        self._is_waiting = self._has_failed = self._has_answered = False

    @property
    def is_sound(self) -> bool:
        return self._process.is_alive() and not (self._is_waiting or self._has_failed)

    def send(self, command: str, argument: Any = None) -> None:
        self._is_waiting = True
        with contextlib.suppress(OSError):  # `receive` finds that it has died.
            self._pipe.send((command, argument))

    def receive(self) -> Any:
        try:
            # In short waits, between which an interruption can arrive.
            while not self._pipe.poll(_POLL_SECONDS):
                continue
            result, failure = self._pipe.recv()
        except (EOFError, OSError) as error:
            raise self._died(error) from None
        self._is_waiting, self._has_answered = False, True
        if failure is not None:
            self._has_failed = True
            named = copy_failed(self._index, result)
            named.add_note(f"In its process:\n{failure}")
            raise named
        return result

    def _died(self, error: Exception) -> Exception:
        self._process.join(_CLOSE_SECONDS)
        died = copy_failed(self._index, error)
        advice = ""
        if not self._has_answered:
            advice = ' A script that starts async copies needs `if __name__ == "__main__":`.'
        how = f"died, with the exit code {self._process.exitcode}"
        died.args = (f"The process of copy {self._index} of the environment {how}.{advice}",)
        return died

    def start_closing(self) -> None:
        """The process closes its environment once the pipe is closed."""
        self._pipe.close()

    def close(self) -> None:
        self.start_closing()
        self._process.join(0 if self._is_waiting and self._has_answered else _CLOSE_SECONDS)
        self._process.kill()
        self._process.join()


def _serve(pipe: Any, packed_factory: bytes) -> None:
    # A signal to the whole group is the learner's to handle: it ends the step, and saves.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    threading.Thread(target=_exit_after_parent, daemon=True).start()
    env = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            command, argument = pipe.recv()
            try:
                env = _make(packed_factory) if env is None else env
                answer = pickle.dumps((_obey(env, command, argument), None))
            except Exception as error:
                answer = pickle.dumps((_sendable(error), traceback.format_exc()))
            pipe.send_bytes(answer)
    if env is not None:
        env.close()


def _exit_after_parent() -> None:
    """Even if the environment hangs."""
    if parent := multiprocessing.parent_process():
        parent.join()
        threading.Event().wait(_CLOSE_SECONDS)
        os._exit(1)


def _make(packed_factory: bytes) -> Any:
    specs, packed = pickle.loads(packed_factory)
    factory = pickle.loads(packed)
    for env_id in specs.keys() - gym.registry.keys():
        with contextlib.suppress(Exception):
            gym.registry.setdefault(env_id, pickle.loads(specs[env_id]))
    return factory()


def _obey(env: Any, command: str, argument: Any) -> Any:
    if command == "step":
        return env.step(argument)
    if command == "ask":
        return cloudpickle.dumps(pickle.loads(argument)(env))
    return env.reset(seed=argument) if command == "reset" else call_method(env, argument)


def _sendable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))
    return error
