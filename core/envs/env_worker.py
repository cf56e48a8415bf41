"""One copy of an environment in a process of its own. Imports no TensorFlow."""

import contextlib
import contextvars
import multiprocessing
import os
import pickle
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import gymnasium as gym

from hookrl.core.base.errors import HookRLError
from hookrl.core.envs.agent_games import new_game
from hookrl.core.envs.games import Game, MethodCaller, Seat, is_mapping
from hookrl.core.spaces.agents import Agents

_POLL_SECONDS, _CLOSE_SECONDS = 0.1, 2.0
_SPARE = contextvars.ContextVar["list[EnvWorker] | None"]("spare", default=None)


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


def pack_factory(factory: Callable[[], Any], agents: Agents) -> bytes:
    """With the ids that are registered here, which a new process may not know."""
    specs = {}
    for env_id, spec in gym.registry.items():
        with contextlib.suppress(Exception):  # Most likely the factory needs another one.
            specs[env_id] = cloudpickle.dumps(spec)
    return bytes(cloudpickle.dumps((specs, cloudpickle.dumps((factory, agents)))))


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

    def start_over(self, index: int, packed_factory: bytes) -> None:
        """Close its environment. The next command makes one with that factory."""
        self._index = index
        self.send("start over", packed_factory)
        self.receive()

    def start_closing(self) -> None:
        """The process closes its environment once the pipe is closed."""
        self._pipe.close()

    def close(self) -> None:
        self.start_closing()
        self._process.join(0 if self._is_waiting and self._has_answered else _CLOSE_SECONDS)
        self._process.kill()
        self._process.join()


@contextlib.contextmanager
def reusing_processes() -> Iterator[None]:
    """Meanwhile, as a process is slow to start, one that is let go waits for the next copy."""
    token = _SPARE.set(spare := list[EnvWorker]())
    try:
        yield
    finally:
        _SPARE.reset(token)
        let_go(spare)


def worker_for(index: int, packed_factory: bytes) -> EnvWorker:
    if not (spare := _SPARE.get()):
        return EnvWorker(index, packed_factory)
    spare[-1].start_over(index, packed_factory)
    return spare.pop()


def let_go(workers: list[EnvWorker]) -> None:
    """Close their environments, and empty the list."""
    if (spare := _SPARE.get()) is not None:
        for worker in [each for each in workers if each.is_sound]:
            with contextlib.suppress(HookRLError):
                worker.start_over(0, b"")
                workers.remove(worker)
                spare.append(worker)
    for worker in workers:
        worker.start_closing()
    while workers:
        workers.pop().close()


def _serve(pipe: Any, packed_factory: bytes) -> None:
    # A signal to the whole group is the learner's to handle: it ends the step, and saves.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    threading.Thread(target=_exit_after_parent, daemon=True).start()
    game = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            command, argument = pipe.recv()
            try:
                if command == "start over":
                    old, game, packed_factory = game, None, argument
                    answer = pickle.dumps((old and old.env.close(), None))
                else:
                    game = game or _make(packed_factory)
                    answer = pickle.dumps((_obey(game, command, argument), None))
            except Exception as error:
                answer = pickle.dumps((_sendable(error), traceback.format_exc()))
            pipe.send_bytes(answer)
    if game is not None:
        game.env.close()


def _exit_after_parent() -> None:
    """Even if the environment hangs."""
    if parent := multiprocessing.parent_process():
        parent.join()
        threading.Event().wait(_CLOSE_SECONDS)
        os._exit(1)


def _make(packed_factory: bytes) -> Game:
    specs, packed = pickle.loads(packed_factory)
    factory, agents = pickle.loads(packed)
    for env_id in specs.keys() - gym.registry.keys():
        with contextlib.suppress(Exception):
            gym.registry.setdefault(env_id, pickle.loads(specs[env_id]))
    return new_game(factory(), agents)


def _obey(game: Game, command: str, argument: Any) -> Any:
    """A `reset` or a `step` gives what each messenger has been told, and any score."""
    if command == "ask":
        return cloudpickle.dumps(pickle.loads(argument)(game.attributes))
    if command == "reset":
        game.seats, game.limit, seed = argument
    messengers = {agent: x for agent, x in game.seats.items() if isinstance(x, Messenger)}
    for agent, messenger in messengers.items():
        messenger.notes, messenger.chosen = [], argument[agent] if command == "step" else None
    if command == "reset":
        game.reset(seed)
    elif not game.score:
        game.step()
    return {agent: each.notes for agent, each in messengers.items()}, game.score


class Messenger(Seat):
    """Stands in a worker for a seat of the learner's, to which `deliver` passes its `notes` on."""

    def __init__(self, seat: Seat) -> None:
        self.columns, self.methods, self.may_wait = seat.columns, seat.methods, seat.may_wait
        self.notes: list[bytes] = []
        self.chosen: Any = None

    def start(self, obs: Any, info: Any, call: MethodCaller) -> None:
        self._note("start", obs, info, self._answers(info, call))

    def complete(self, obs: Any, reward: Any, ends: Any, info: Any, call: MethodCaller) -> None:
        self._note("complete", obs, reward, ends, info, self._answers(info, call))

    def mark(self, flag: int) -> None:
        self._note("mark", flag)

    def action(self, obs: Any = None, info: Any = None) -> Any:
        return self.chosen

    def _answers(self, info: Any, call: MethodCaller) -> MethodCaller:
        given = info if is_mapping(info) else {}
        return {
            name: call(name) for key, name in self.methods.items() if given.get(key) is None
        }.get

    def _note(self, *call: Any) -> None:
        self.notes.append(pickle.dumps(call))  # At once, as a reset may use the arrays again.


def deliver(notes: list[bytes], seat: Seat) -> None:
    for method, *arguments in map(pickle.loads, notes):
        getattr(seat, method)(*arguments)


def _sendable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))
    return error
