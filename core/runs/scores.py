"""The episodes that a run has finished, and the metrics that they give."""

import collections
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hookrl.core.base.errors import did_you_mean
from hookrl.core.loop.group import Episode

RECENT_EPISODES = 100
# gymnasium's usual name, which is logged without asking.
_SUCCESS = "is_success"
_MOST_NAMES = 100


def mean_of_known(values: Iterable[float]) -> float:
    """NaN stands for a value that doesn't exist yet."""
    known = [value for value in values if not math.isnan(value)]
    return statistics.fmean(known) if known else math.nan


class Scores:
    """`agents` has their ids. That of a gymnasium environment's one agent is `None`."""

    def __init__(self, agents: Sequence[Any]) -> None:
        self._counts = dict.fromkeys(agents, 0)
        self._recent: dict[Any, collections.deque[tuple[float, int]]] = {
            agent: collections.deque(maxlen=RECENT_EPISODES) for agent in agents
        }

    def add(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            self._counts[episode.agent] += 1
            self._recent[episode.agent].append((episode.episode_return, episode.length))

    def mean_return(self, agents: Iterable[Any]) -> float:
        """The mean over those agents of each one's recent returns."""
        return mean_of_known(mean_of_known(x for x, _ in self._recent[each]) for each in agents)

    def metrics(self) -> dict[str, Any]:
        lengths = [mean_of_known(length for _, length in own) for own in self._recent.values()]
        return {
            "episodes": max(self._counts.values()),
            "episode_return_mean": self.mean_return(self._recent),
            "episode_len_mean": mean_of_known(lengths),
        }

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"episode_count": count, "recent_episodes": list(self._recent[agent])}
            for agent, count in self._counts.items()
        ]

    def restore(self, saved: Sequence[dict[str, Any]]) -> None:
        for agent, own in zip(self._recent, saved, strict=True):
            self._counts[agent] = own["episode_count"]
            self._recent[agent].extend(map(tuple, own["recent_episodes"]))


class InfoMeans:
    """Means of values in each agent's last `info`, over the episodes that gave their key."""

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

    def metrics(self, evaluated: Iterable[Mapping[Any, Any]]) -> dict[str, float]:
        metrics = {}
        for key, mean in self.of_episodes(evaluated).items():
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
