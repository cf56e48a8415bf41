"""Some copies of an environment in another process. Imports no TensorFlow."""

import contextlib
import contextvars
import functools
import math
import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import gymnasium as gym
import psutil

from hookrl.core.base.errors import HookRLError
from hookrl.core.envs.agent_games import RandomSeat, new_game
from hookrl.core.envs.games import Game, MethodCaller, Seat, is_mapping
from hookrl.core.spaces.agents import Agents

_POLL_SECONDS, _CLOSE_SECONDS = 0.1, 2.0
# A trial takes this many steps. Beside slower ones, a process for each copy costs little.
_TRIAL_STEPS, _TRIAL_SECONDS, _TRIAL_PATIENCE = 64, 0.5, 60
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
    """The learner's end. Each `send` is followed by one `receive`, with an entry for each copy."""

    def __init__(self, copies: range, packed_factory: bytes) -> None:
        self.copies = copies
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

    def keep_to_core(self, number: int | None) -> None:
        """Linux often wakes several workers on the core that has sent them their actions."""
        if hasattr(os, "sched_setaffinity"):
            cores = sorted(os.sched_getaffinity(0))
            own = cores if number is None else cores[number : number + 1]
            with contextlib.suppress(OSError):
                os.sched_setaffinity(self._process.pid or 0, own)

    def send(self, command: str, argument: Any = None) -> None:
        self._is_waiting = True
        with contextlib.suppress(OSError):  # `receive` finds that it has died.
            self._pipe.send((command, argument))

    def receive(self, patience: float = math.inf) -> Any:
        try:
            # In short waits, between which an interruption can arrive.
            while not self._pipe.poll(_POLL_SECONDS):
                if (patience := patience - _POLL_SECONDS) < 0:
                    raise TimeoutError
            result, failure = self._pipe.recv()
        except (EOFError, OSError) as error:
            raise self._died(error) from None
        self._is_waiting, self._has_answered = False, True
        if failure is not None:
            self._has_failed = True
            named = copy_failed(self.copies[failure[0]], result)
            named.add_note(f"In its process:\n{failure[1]}")
            raise named
        return result

    def _died(self, error: Exception) -> Exception:
        self._process.join(_CLOSE_SECONDS)
        first, last, advice = self.copies[0], self.copies[-1], ""
        died = copy_failed(first, error)
        if not self._has_answered:
            advice = ' A script that starts async copies needs `if __name__ == "__main__":`.'
        how = f"died, with the exit code {self._process.exitcode}"
        which = f"copy {first}" if first == last else f"copies {first} to {last}"
        died.args = (f"The process of {which} of the environment {how}.{advice}",)
        return died

    def start_over(self, copies: range, packed_factory: bytes) -> None:
        """Close its environments. The next command makes others with that factory."""
        self.copies = copies
        self.send("start over", packed_factory)
        self.receive()

    def start_closing(self) -> None:
        """The process closes its environments once the pipe is closed."""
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


def workers_for(count: int, packed_factory: bytes, wanted: int | None) -> list[EnvWorker]:
    """For `count` copies. By default one for each core, unless the copies cannot share them."""
    if wanted is None:
        cores = max(2, usable_cores())
        wanted = cores if count <= cores or _may_share(packed_factory) else count
    wanted, workers, spare = min(wanted, count), [], _SPARE.get()
    for index in range(wanted):
        copies = range(index * count // wanted, (index + 1) * count // wanted)
        if spare:
            spare[-1].start_over(copies, packed_factory)
        workers.append(spare.pop() if spare else EnvWorker(copies, packed_factory))
        workers[-1].keep_to_core(index if wanted == usable_cores() < count else None)
    return workers


def usable_cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    return len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1


@functools.lru_cache(maxsize=8)
def _may_share(packed_factory: bytes) -> bool:
    """Tried in a process of its own, as a simulator may crash or hang at a second instance."""
    with contextlib.closing(EnvWorker(range(1), packed_factory)) as worker:
        worker.send("try sharing")
        try:
            return bool(worker.receive(_TRIAL_PATIENCE))
        except HookRLError:
            return False


def let_go(workers: list[EnvWorker]) -> None:
    """Close their environments, and empty the list."""
    if (spare := _SPARE.get()) is not None:
        for worker in [each for each in workers if each.is_sound]:
            with contextlib.suppress(HookRLError):
                worker.start_over(worker.copies, b"")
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
    games: list[Game] = []
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            command, argument = pipe.recv()
            results: Any = []
            place = 0
            try:
                if command == "start over":
                    packed_factory = argument
                    while games:
                        games.pop().env.close()
                elif command == "try sharing":
                    results = _are_independent(packed_factory)
                else:
                    for place, own in enumerate(argument):
                        if place == len(games):
                            games.append(_make(packed_factory, games))
                        results.append(_obey(games[place], command, own))
                answer = pickle.dumps((results, None))
            except Exception as error:
                answer = pickle.dumps((_sendable(error), (place, traceback.format_exc())))
            pipe.send_bytes(answer)
    for game in games:
        game.env.close()


def _exit_after_parent() -> None:
    """Even if the environment hangs."""
    if parent := multiprocessing.parent_process():
        parent.join()
        threading.Event().wait(_CLOSE_SECONDS)
        os._exit(1)


def _make(packed_factory: bytes, others: list[Game]) -> Game:
    specs, packed = pickle.loads(packed_factory)
    factory, agents = pickle.loads(packed)
    for env_id in specs.keys() - gym.registry.keys():
        with contextlib.suppress(Exception):
            gym.registry.setdefault(env_id, pickle.loads(specs[env_id]))
    env = factory()
    if any(env.unwrapped is other.env.unwrapped for other in others):
        raise HookRLError("The factory must make a new environment each time it is called.")
    return new_game(env, agents)


def _are_independent(packed_factory: bytes) -> bool:
    """Whether a copy steps quickly, without waiting, and the same beside another as alone."""

    def seen_by_first(count: int) -> list[bytes] | None:
        games, agents = list[Game](), pickle.loads(pickle.loads(packed_factory)[1])[1]
        seen: list[list[bytes]] = [[] for _ in range(count)]
        with contextlib.ExitStack() as closing:
            while len(games) < count:
                games.append(_make(packed_factory, games))
                closing.callback(games[-1].env.close)
            for seed, game in enumerate(games):
                spaces = agents.action_spaces.items()
                game.seats = {agent: _Witness(space, seed, seen[seed]) for agent, space in spaces}
                game.reset(seed)
            switches, started = psutil.Process().num_ctx_switches, time.perf_counter()
            waits = switches().voluntary
            for _ in range(_TRIAL_STEPS):
                for game in games:
                    game.step()
                if time.perf_counter() - started > count * _TRIAL_SECONDS:
                    return None
            return seen[0] if switches().voluntary - waits < _TRIAL_STEPS / 2 else None

    alone = seen_by_first(1)
    return alone is not None and alone == seen_by_first(2)


class _Witness(RandomSeat):
    def __init__(self, space: Any, seed: int, seen: list[bytes]) -> None:
        super().__init__(space, seed)
        self._seen = seen

    def start(self, obs: Any, info: Any, call: MethodCaller) -> None:
        self._seen.append(pickle.dumps(obs))

    def complete(self, obs: Any, reward: Any, ends: Any, info: Any, call: MethodCaller) -> None:
        self._seen.append(pickle.dumps((obs, reward, ends)))


def _obey(game: Game, command: str, argument: Any) -> Any:
    """A `reset` or a `step` gives what each messenger has been told, and any score."""
    if command == "ask":
        return cloudpickle.dumps(pickle.loads(argument)(game.attributes))
    if command == "reset":
        game.seats, game.limit, seed, attributes = argument
        for request in pickle.loads(attributes):
            request(game.attributes)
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
