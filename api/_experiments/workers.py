"""Runs tasks in other processes, here or on Ray, so that one which dies takes no other with it."""

import collections
import contextlib
import linecache
import multiprocessing
import os
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from typing import Any, NamedTuple, Self, TypeVar

from hookrl._cli import common
from hookrl.core.base.errors import HookRLError
from hookrl.core.base.pickling import Pickled
from hookrl.core.base.redacting import without_secrets
from hookrl.core.envs.env_worker import usable_cores

# TensorFlow keeps some memory of each run: see docs/limits.md.
_MOST_TASKS = 30
_Task = TypeVar("_Task")


class Failure(NamedTuple):
    """What stands for a task's result if it raised. `trace` is empty for a user's mistake."""

    cause: str
    trace: str = ""
    key: str | None = None


KILLED = Failure("its process was killed.")


def failure_of(error: Exception) -> Failure:
    if isinstance(error, HookRLError):
        return Failure(without_secrets(str(error)), key=getattr(error, "key", None))
    trace = "".join(traceback.format_exception(error))
    return Failure(*without_secrets([f"{type(error).__name__}: {error}", trace, None]))


class Workers:
    """One process for each core, or `jobs` of them; with `ray_address`, those of a cluster.

    Attributes:
        running: the tasks that have been handed out, by their futures.
    """

    def __init__(self, jobs: int | None = None, ray_address: str | None = None) -> None:
        self._place = _OnRay(ray_address) if ray_address else _Here()
        self.count, self.running = jobs or self._place.cores(), dict[Future[Any], Any]()

    def __enter__(self) -> Self:
        self._exits = contextlib.ExitStack()
        if threading.current_thread() is threading.main_thread():
            outer = signal.signal(signal.SIGTERM, signal.default_int_handler)
            self._exits.callback(signal.signal, signal.SIGTERM, outer)
        self._exits.callback(self._place.close)
        return self

    def __exit__(self, *details: Any) -> None:
        self._exits.close()

    def map(
        self,
        function: Callable[[_Task], Any],
        tasks: Iterable[_Task],
        on_change: Callable[[], None] = lambda: None,
    ) -> Iterator[tuple[_Task, Any]]:
        """Each task with its result or `Failure`. One is taken only once a worker is free."""
        waiting = iter(tasks)
        while True:
            while len(self.running) < self.count and (task := next(waiting, None)) is not None:
                packed = Pickled.of("A run", (function, task)).checked()
                self.running[self._place.submit(packed)] = task
            on_change()
            if not self.running:
                return
            for future in wait(self.running, return_when=FIRST_COMPLETED).done:
                has_died = future.exception() is not None
                result = KILLED if has_died else future.result()
                self._place.release(future, is_sound=not isinstance(result, Failure))
                yield self.running.pop(future), result


def _work(packed: Pickled, threads: str, folder: str, path: list[str], sources: Any) -> Any:
    """A worker sees what the command sees. More threads would change a run's rounding."""
    os.environ["TF_NUM_INTRAOP_THREADS"] = threads
    common.set_up_output()
    linecache.cache.update(sources)
    try:
        os.chdir(folder)
        sys.path += [each for each in path if each not in sys.path]
        function, task = packed.open()
        return function(task)
    except Exception as error:
        return failure_of(error)


def _surroundings() -> tuple[Any, ...]:
    threads = os.environ.get("TF_NUM_INTRAOP_THREADS", "1")
    # AutoGraph reads a hook's source, which a notebook keeps only in memory.
    cells = {name: x for name, x in linecache.cache.items() if len(x) > 1 and x[1] is None}
    return threads, os.getcwd(), [*map(os.path.abspath, sys.path)], cells


class _Here:
    """Each process is a pool of its own, as a pool ends with any of its processes."""

    def __init__(self) -> None:
        self._idle: list[ProcessPoolExecutor] = []
        self._busy: dict[Future[Any], ProcessPoolExecutor] = {}
        self._tasks = collections.Counter[ProcessPoolExecutor]()
        self._processes: dict[ProcessPoolExecutor, set[Any]] = {}

    def cores(self) -> int:
        return usable_cores()

    def submit(self, packed: Pickled) -> Future[Any]:
        context = multiprocessing.get_context("spawn")
        pool = self._idle.pop() if self._idle else ProcessPoolExecutor(1, context, _watch_parent)
        others, main = set(multiprocessing.active_children()), sys.modules["__main__"]
        # Else a new process would run the user's script again, which would need a guard.
        sys.modules["__main__"] = types.ModuleType("__main__")
        try:
            future = pool.submit(_work, packed, *_surroundings())
        finally:
            sys.modules["__main__"] = main
        self._processes.setdefault(pool, set(multiprocessing.active_children()) - others)
        self._busy[future] = pool
        return future

    def release(self, future: Future[Any], is_sound: bool) -> None:
        pool = self._busy.pop(future)
        self._tasks[pool] += 1
        if is_sound and self._tasks[pool] < _MOST_TASKS:
            self._idle.append(pool)
        else:
            self._end([pool])

    def close(self) -> None:
        self._end(list(self._processes))

    def _end(self, pools: list[ProcessPoolExecutor]) -> None:
        for process in (each for pool in pools for each in self._processes.pop(pool)):
            process.terminate()  # A run saves on SIGTERM before it exits.
        for pool in pools:
            pool.shutdown()


def _watch_parent() -> None:
    def end_after(parent: Any) -> None:
        """Else a worker whose command was killed would wait for its next task for ever."""
        parent.join()
        while True:  # The first signal lets a run save, and a later one finds it idle.
            os.kill(os.getpid(), signal.SIGTERM)
            threading.Event().wait(30)

    # Ctrl-C reaches the command too, which then ends its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_after, args=[multiprocessing.parent_process()], daemon=True).start()


class _OnRay:
    def __init__(self, address: str) -> None:
        from hookrl.core.runners.pool import connect

        self._ray = connect(None if address == "local" else address)
        options = {"num_cpus": 1, "max_calls": _MOST_TASKS, "max_retries": 0}
        self._remote, self._calls = self._ray.remote(**options)(_work), dict[Future[Any], Any]()

    def cores(self) -> int:
        return max(1, int(self._ray.cluster_resources().get("CPU", 1)))

    def submit(self, packed: Pickled) -> Future[Any]:
        call = self._remote.remote(packed, *_surroundings())
        self._calls[future := call.future()] = call
        return future

    def release(self, future: Future[Any], is_sound: bool) -> None:
        del self._calls[future]

    def close(self) -> None:
        for call in self._calls.values():
            self._ray.cancel(call)  # It gets a KeyboardInterrupt, and saves.
