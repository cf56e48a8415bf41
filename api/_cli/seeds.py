"""Trains several seeds across the cores, and sums up how they did."""

import argparse
import functools
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from hookrl._cli import common
from hookrl._cli.workers import Workers
from hookrl.core.base import errors
from hookrl.core.base.text import format_return
from hookrl.core.config.limits import SEEDS
from hookrl.core.storage.run_layout import is_run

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
    returns: dict[int, float] = {}
    status = 0
    with Workers(len(arguments.seeds)) as workers:
        for seed, future in workers.map(functools.partial(train_one, arguments), arguments.seeds):
            if (error := future.exception()) is None:
                returns[seed] = future.result()
                if not arguments.json:
                    print(f"seed {seed}: mean return {format_return(returns[seed])}", flush=True)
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
        mean, low, high = map(format_return, (summary["iqm"], *summary["interval"]))
        print(
            f"interquartile mean {mean}, 95% bootstrap interval {low} to {high}, "
            f"over {len(returns)} seeds"
        )
