"""Keeps the `info` of each episode's last step in Python, until the episode is reported."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np


def copy_of_info(info: Mapping[Any, Any]) -> dict[Any, Any]:
    """An environment may use its dict and its arrays again. Other objects are not copied."""
    copied = {}
    for key, value in info.items():
        if isinstance(value, np.ndarray | list):
            value = value.copy()
        elif isinstance(value, Mapping):
            value = dict(value)
        copied[key] = value
    return copied


class FinalInfos:
    """A queue for each lane. The graph logs the same episodes in the same order."""

    def __init__(self) -> None:
        self._queues: dict[int, collections.deque[Any]] = collections.defaultdict(collections.deque)

    def add(self, lane: int, info: dict[Any, Any]) -> None:
        self._queues[lane].append(info)

    def take(self, lane: int) -> dict[Any, Any]:
        """That of the lane's oldest episode that has not been taken; empty if there is none."""
        queue = self._queues.get(lane)
        return queue.popleft() if queue else {}

    def take_all(self) -> Iterable[tuple[int, dict[Any, Any]]]:
        pairs = [(lane, info) for lane, queue in self._queues.items() for info in queue]
        self.clear()
        return pairs

    def clear(self) -> None:
        self._queues.clear()
