"""Runs tasks in processes of their own, so that one which dies takes no other with it."""

import collections
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from typing import Any, Self

from hookrl._cli import common

# TensorFlow keeps some memory of each run: see docs/limits.md.
_MOST_TASKS = 30


class Workers:
    """At most `most` processes, and one for each core unless `jobs` says otherwise."""

    def __init__(self, most: int, jobs: int | None = None) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._count = max(1, min(jobs or cores or 1, most))
        self._pools: list[ProcessPoolExecutor] = []
        self._idle: list[ProcessPoolExecutor] = []
        self._tasks: collections.Counter[ProcessPoolExecutor] = collections.Counter()

    def __enter__(self) -> Self:
        os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
        self._outer_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        self._idle = [self._new_pool() for _ in range(self._count)]
        return self

    def _new_pool(self) -> ProcessPoolExecutor:
        context = multiprocessing.get_context("spawn")
        self._pools.append(ProcessPoolExecutor(1, context, initializer=_set_up))
        return self._pools[-1]

    def map(
        self, function: Callable[[int], Any], tasks: Sequence[int]
    ) -> Iterator[tuple[int, Future[Any]]]:
        """Each task with its future, as they finish."""
        waiting = list(tasks)
        running: dict[Future[Any], tuple[int, ProcessPoolExecutor]] = {}
        while waiting or running:
            while waiting and self._idle:
                task, pool = waiting.pop(0), self._idle.pop()
                running[pool.submit(run_task, function, task)] = task, pool
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                task, pool = running.pop(future)
                self._tasks[pool] += 1
                if future.exception() or self._tasks[pool] >= _MOST_TASKS:
                    pool.shutdown()
                    pool = self._new_pool()
                self._idle.append(pool)
                yield task, future

    def __exit__(self, kind: Any, *details: Any) -> None:
        if kind is not None:
            # Each run saves on SIGTERM before it exits.
            for worker in multiprocessing.active_children():
                worker.terminate()
        signal.signal(signal.SIGTERM, self._outer_handler)
        for pool in self._pools:
            pool.shutdown()


def run_task(function: Callable[[int], Any], task: int) -> Any:
    """What a worker does with each. Nothing of one task is used by the next."""
    result = function(task)
    from hookrl.core.xla.programs import free_programs

    free_programs()
    return result


def _set_up() -> None:
    common.set_up_output()
    threading.Thread(target=_end_after_parent, daemon=True).start()


def _end_after_parent() -> None:
    """Else a worker whose command was killed would wait for its next task for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        while True:  # The first signal lets a run save, and a later one finds it idle.
            os.kill(os.getpid(), signal.SIGTERM)
            threading.Event().wait(30)
