"""Trains several seeds across the cores, and sums up how they did."""

import argparse
import concurrent.futures
import multiprocessing
import os
import re
import signal
from collections.abc import Callable, Sequence
from typing import Any

from hookrl._cli import common

_RESAMPLES, _MAX_SEEDS = 10_000, 10_000


def parse_seeds(text: str) -> list[int]:
    """`0-4`, `1,5,9`, or both together."""
    seeds: list[int] = []
    for part in text.split(","):
        ends = re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", part)
        span = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)
        if not span or span.stop - span.start > _MAX_SEEDS:
            raise argparse.ArgumentTypeError(f"{text!r} is not like 0-4 or 1,5,9")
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


def run_seeds(arguments: argparse.Namespace, train_one: Callable[..., float]) -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers, returns = min(cores or 1, len(arguments.seeds)), {}
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
    outer = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with concurrent.futures.ProcessPoolExecutor(
        workers, multiprocessing.get_context("spawn")
    ) as pool:
        try:
            futures = {pool.submit(train_one, arguments, seed): seed for seed in arguments.seeds}
            for future in concurrent.futures.as_completed(futures):
                returns[futures[future]] = future.result()
                if not arguments.json:
                    print(f"seed {futures[future]}: mean return {future.result():.1f}", flush=True)
        except BaseException:
            # Each run saves on SIGTERM before it exits.
            for worker in multiprocessing.active_children():
                worker.terminate()
            raise
        finally:
            signal.signal(signal.SIGTERM, outer)
    ordered = [returns[seed] for seed in arguments.seeds]
    summary = summarise(ordered)
    if arguments.json:
        common.print_json({"seeds": arguments.seeds, "mean_returns": ordered, **summary})
    else:
        low, high = summary["interval"]
        print(
            f"interquartile mean {summary['iqm']:.1f}, 95% bootstrap interval {low:.1f} to "
            f"{high:.1f}, over {len(ordered)} seeds"
        )
