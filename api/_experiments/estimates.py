"""Statistics over runs and tasks (Agarwal et al. 2021). Each sample is one task's scores."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Interval = tuple[float, float]
UNKNOWN = (math.nan, math.nan)
_RESAMPLES = 10_000


def interquartile_mean(*samples: Any, axis: int = -1) -> Any:
    """The mean of all scores but the lowest and the highest quarter, which are rounded down.

    Every task weighs the same, however many runs it has.
    """
    scores = np.concatenate(samples, axis)
    counts = [np.shape(sample)[axis] for sample in samples]
    weights = np.repeat(1 / np.multiply(counts, len(counts)), counts)
    order, cut = np.argsort(scores, axis), sum(counts) // 4 / sum(counts)
    edges = np.clip(np.cumsum(weights[order], axis), cut, 1 - cut)
    kept = np.diff(edges, axis=axis, prepend=cut)
    return np.sum(np.take_along_axis(scores, order, axis) * kept, axis) / (1 - 2 * cut)


def improvement(*samples: Any, axis: int = -1) -> Any:
    """The chance that a run of one variant beats one of another, on a task picked at random.

    `samples` are all of the first, and then all of the second. A tie counts half.
    """
    pairs = zip(samples[: len(samples) // 2], samples[len(samples) // 2 :], strict=True)
    signs = (np.sign(np.asarray(x)[..., None] - np.asarray(y)[..., None, :]) for x, y in pairs)
    return np.mean([(sign.mean((-2, -1)) + 1) / 2 for sign in signs], 0)


def shares_above(thresholds: Any) -> Callable[..., Any]:
    """The statistic of a performance profile: for each threshold, the share of runs above it."""

    def shares(*samples: Any, axis: int = -1) -> Any:
        return np.mean([np.less.outer(thresholds, sample).mean(-1) for sample in samples], 0)

    return shares


def bootstrap(
    statistic: Callable[..., Any], samples: Sequence[Any], resamples: int = _RESAMPLES
) -> Any:
    """The 95% percentile interval, with each task's runs drawn again on their own."""
    import scipy.stats

    if min(map(len, samples)) < 2:
        return UNKNOWN
    batch = max(1, 2**22 // max(map(len, samples)) ** 2 // len(samples))
    settings = {"n_resamples": resamples, "batch": min(batch, 1000), "method": "percentile"}
    found = scipy.stats.bootstrap(samples, statistic, vectorized=True, rng=0, **settings)
    return tuple(np.asarray(each).tolist() for each in found.confidence_interval)


def mean_interval(values: Any) -> Any:
    """The 95% interval of the mean along the first axis, by Student's t."""
    import scipy.stats

    mean = np.mean(values, 0)
    if len(values) < 2:
        return mean * math.nan, mean * math.nan
    error = np.std(values, 0, ddof=1) / math.sqrt(len(values))
    reach = scipy.stats.t.ppf(0.975, len(values) - 1) * error
    return mean - reach, mean + reach
