"""Trains several seeds across the cores, and sums up how they did."""

import argparse
import functools
import multiprocessing
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, Self

from hookrl._cli import common
from hookrl.core.base import errors
from hookrl.core.base.run_layout import is_run
from hookrl.core.config.limits import SEEDS

_RESAMPLES = 10_000


def parse_seeds(text: str) -> list[int]:
    """`0-4`, `1,5,9`, or both together."""
    seeds: list[int] = []
    for part in text.split(","):
        ends = re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", part)
        span = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)
        if not span:
            raise argparse.ArgumentTypeError(f"{text!r} is not like 0-4 or 1,5,9")
        SEEDS.check(span.stop - span.start, "--seeds", errors.HookRLError)
        seeds += span
    return list(dict.fromkeys(seeds))


def interquartile_mean(values: Any) -> Any:
    """The mean of the middle half along the last axis. A value on its edge counts in part."""
    import numpy as np

    ordered = np.sort(values, -1)
    edges = np.clip(np.linspace(0, 1, ordered.shape[-1] + 1), 0.25, 0.75)
    return ordered @ (2 * np.diff(edges))


def summarise(returns: Sequence[float]) -> dict[str, Any]:
    """The interquartile mean, with a 95% percentile bootstrap interval over the seeds."""
    import numpy as np

    resampled = np.random.default_rng(0).choice(returns, (_RESAMPLES, len(returns)))
    interval = np.percentile(interquartile_mean(resampled), [2.5, 97.5]).tolist()
    return {"iqm": float(interquartile_mean(returns)), "interval": interval}


def run_seeds(arguments: argparse.Namespace, train_one: Callable[..., float]) -> int:
    """Returns the exit status, which is that of the worst failure."""
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
    returns: dict[int, float] = {}
    status = 0
    with _Workers(len(arguments.seeds)) as workers:
        for seed, future in workers.map(functools.partial(train_one, arguments), arguments.seeds):
            if (error := future.exception()) is None:
                returns[seed] = future.result()
                if not arguments.json:
                    print(f"seed {seed}: mean return {returns[seed]:.1f}", flush=True)
            else:
                status = max(status, _report_failure(seed, error, arguments.out))
    if returns:
        _show_summary(
            {seed: returns[seed] for seed in arguments.seeds if seed in returns}, arguments
        )
    return status


def _report_failure(seed: int, error: BaseException, out: Path | None) -> int:
    """A mistake in the settings would fail every seed alike, so it ends them all."""
    in_settings = errors.ConfigError, errors.HookError, errors.PluginError, errors.SpaceError
    if isinstance(error, in_settings) or type(error) is errors.HookRLError:
        raise error
    if not isinstance(error, Exception):
        raise error
    cause = f"{type(error).__name__}: {error}"
    if isinstance(error, BrokenProcessPool):
        cause = "its process was killed."
    elif not isinstance(error, errors.HookRLError):
        traceback.print_exception(error.__cause__ or error)
    folder = out and out / f"seed-{seed}"
    if folder and is_run(folder):
        cause += f" To go on with it: hookrl resume {errors.shell_word(folder)}"
    print(f"error: seed {seed} failed: {cause}", file=sys.stderr, flush=True)
    return 2 if isinstance(error, errors.HookRLError) else 1


def _show_summary(returns: dict[int, float], arguments: argparse.Namespace) -> None:
    summary = summarise(list(returns.values()))
    if arguments.json:
        common.print_json(
            {"seeds": list(returns), "mean_returns": list(returns.values()), **summary}
        )
    else:
        low, high = summary["interval"]
        print(
            f"interquartile mean {summary['iqm']:.1f}, 95% bootstrap interval {low:.1f} to "
            f"{high:.1f}, over {len(returns)} seeds"
        )


class _Workers:
    """A pool of one process for each core, so that a process which dies takes no other with it."""

    def __init__(self, most: int) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._count = min(cores or 1, most)
        self._pools: list[ProcessPoolExecutor] = []

    def __enter__(self) -> Self:
        self._outer_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        return self

    def _new_pool(self) -> ProcessPoolExecutor:
        context = multiprocessing.get_context("spawn")
        self._pools.append(ProcessPoolExecutor(1, context, initializer=common.set_up_output))
        return self._pools[-1]

    def map(
        self, function: Callable[[int], float], seeds: Sequence[int]
    ) -> Iterator[tuple[int, Future[float]]]:
        """Each seed with its future, as they finish."""
        waiting, idle = list(seeds), [self._new_pool() for _ in range(self._count)]
        running: dict[Future[float], tuple[int, ProcessPoolExecutor]] = {}
        while waiting or running:
            while waiting and idle:
                seed, pool = waiting.pop(0), idle.pop()
                running[pool.submit(function, seed)] = seed, pool
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                seed, pool = running.pop(future)
                idle.append(self._new_pool() if future.exception() else pool)
                if future.exception():
                    pool.shutdown()
                yield seed, future

    def __exit__(self, kind: Any, *details: Any) -> None:
        if kind is not None:
            # Each run saves on SIGTERM before it exits.
            for worker in multiprocessing.active_children():
                worker.terminate()
        signal.signal(signal.SIGTERM, self._outer_handler)
        for pool in self._pools:
            pool.shutdown()
