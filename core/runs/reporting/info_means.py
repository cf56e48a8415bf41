"""A user's own measures of success: the means of values in each episode's last `info`."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hookrl.core.base.errors import did_you_mean
from hookrl.core.runs.playing.eval_result import EvalResult
from hookrl.core.runs.reporting.scores import RECENT_EPISODES, mean_of_known

# gymnasium's usual name, which is logged without asking.
_SUCCESS = "is_success"
_MOST_NAMES = 100


def last_infos(evaluation: EvalResult) -> list[Any]:
    """One for each episode, or for each agent in each."""
    if evaluation.agent_returns:
        return [info for by_agent in evaluation.infos for info in by_agent.values()]
    return evaluation.infos


class InfoMeans:
    """A mean is over the episodes that gave the key. With several agents, each one's counts."""

    def __init__(self) -> None:
        self._asked: Sequence[str] = ()
        self._recent: dict[str, collections.deque[float]] = {}
        self._wrong: dict[str, str] = {}
        self._names: set[str] = set()
        self._has_seen_an_end = False

    def watch(self, keys: Sequence[str]) -> None:
        self._asked = keys

    def add(self, infos: Iterable[Mapping[Any, Any]]) -> None:
        """Take those of training episodes."""
        for info in infos:
            for key, number in self._numbers(info).items():
                self._recent[key].append(number)

    def of_episodes(self, infos: Iterable[Mapping[Any, Any]]) -> dict[str, float]:
        """The means by key over just these, such as an evaluation's."""
        numbers = [self._numbers(info) for info in infos]
        keys = [key for key in self._keys() if key in self._asked or key in self._recent]
        return {key: mean_of_known(x.get(key, math.nan) for x in numbers) for key in keys}

    def metrics(self, evaluation: EvalResult | None) -> dict[str, float]:
        metrics = {}
        for key, mean in self.of_episodes(last_infos(evaluation) if evaluation else ()).items():
            metrics[f"episode_{key}_mean"] = mean_of_known(self._recent.get(key, ()))
            metrics[f"eval_{key}_mean"] = mean
        return metrics

    def _keys(self) -> list[str]:
        return list(dict.fromkeys([*self._asked, _SUCCESS]))

    def _numbers(self, info: Mapping[Any, Any]) -> dict[str, float]:
        self._has_seen_an_end = True
        if self._asked and len(self._names) < _MOST_NAMES:
            self._names.update(map(str, info))
        numbers = {}
        for key in self._keys():
            if info.get(key) is None:
                continue
            try:
                numbers[key] = float(
                    np.asarray(info[key]).astype(float, casting="same_kind").item()
                )
            except (TypeError, ValueError):
                self._wrong[key] = repr(info[key])[:80]
            else:
                self._recent.setdefault(key, collections.deque(maxlen=RECENT_EPISODES))
        return numbers

    def doubts(self) -> dict[Any, str]:
        """By topic, the keys that were asked for and are not logged."""
        found: dict[Any, str] = {}
        for key in self._asked:
            if key in self._wrong:
                problem = f"it is not one number: {self._wrong[key]}."
            elif self._has_seen_an_end and key not in self._recent:
                problem = f"no episode's last step has given it.{did_you_mean(key, self._names)}"
            else:
                continue
            found["info_keys", key] = f"info[{key!r}] is not logged, as {problem}"
        return found

    def to_json(self) -> dict[str, list[float]]:
        return {key: list(values) for key, values in self._recent.items()}

    def restore(self, saved: Mapping[str, Sequence[float]]) -> None:
        self._recent = {key: collections.deque(x, RECENT_EPISODES) for key, x in saved.items()}
