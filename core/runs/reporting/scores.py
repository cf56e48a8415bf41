"""The episodes that each agent has finished in a run, and the metrics that they give."""

import collections
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from hookrl.core.loop.tallies import Episode

RECENT_EPISODES = 100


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
