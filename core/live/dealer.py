"""Puts the complete steps of many episodes in order, and deals them out to a few lanes."""

import collections
import dataclasses

from hookrl.core.live.ledger import Step

# An episode that takes turns with others keeps this many steps back, to gather a run of them.
_RUN = 32
# With several lanes, each gets at least this many steps at a time.
_LEAST_SHARE = 16


@dataclasses.dataclass
class Pile:
    """An episode's steps that have no lane yet, by their `t`. `due` is the `t` after the last."""

    steps: dict[int, Step] = dataclasses.field(default_factory=dict)
    due: int = 0
    is_finished: bool = False


class Dealer:
    """If episodes are `divisible`, all lanes get equal shares, as if they were copies.

    Otherwise an episode keeps its lane to its end, and others wait for one.

    Attributes:
        queues: the steps of each lane.
        seated: the episode that each lane has last been given, or -1.
        lost: the steps of indivisible episodes that came after a dropped one.
    """

    def __init__(self, lanes: int, fragment_length: int, divisible: bool) -> None:
        self._share = max(fragment_length, _LEAST_SHARE) if lanes > 1 else 1
        self._divisible, self.held, self.lost = divisible, 0, 0
        self.piles = collections.defaultdict[int, Pile](Pile)
        self.queues = [collections.deque[Step]() for _ in range(lanes)]
        self.seated, self._given = [-1] * lanes, [0] * lanes

    def add(self, step: Step) -> None:
        self.piles[step.episode].steps[step.t] = step
        self.held += 1

    def take(self, lane: int) -> Step:
        self.held -= 1
        return self.queues[lane].popleft()

    def deal(self, is_last: bool = False) -> None:
        """If it `is_last`, it keeps nothing back for the sake of longer runs."""
        if self._divisible:
            self._divide(is_last)
        else:
            for lane, number in enumerate(self.seated):
                if number in self.piles:
                    self._follow(lane, number)
            self._seat()

    def _give(self, lane: int, number: int, t: int) -> None:
        pile = self.piles[number]
        self.queues[lane].append(pile.steps.pop(t))
        pile.due, self.seated[lane] = t + 1, number
        self._given[lane] += 1

    def _divide(self, is_last: bool) -> None:
        for number in [n for n, pile in self.piles.items() if pile.is_finished and not pile.steps]:
            del self.piles[number]
        waiting = [number for number, pile in self.piles.items() if pile.steps]
        waiting.sort(key=lambda number: number != self.seated[0])
        due = [(number, t) for number in waiting for t in self._due(self.piles[number], is_last)]
        lanes = len(self.queues)
        share = -(-len(due) // lanes) if is_last else len(due) // lanes // self._share * self._share
        for place, step in enumerate(due[: share * lanes]):
            self._give(place // share, *step)

    def _due(self, pile: Pile, is_last: bool) -> list[int]:
        """The older steps, whose neighbours have had time to come, and the run that they end in."""
        if is_last or pile.is_finished:
            return sorted(pile.steps)
        is_alone = len(self.piles) <= len(self.queues)
        if len(pile.steps) <= _RUN and not (is_alone and pile.due in pile.steps):
            return []
        times = sorted(pile.steps)
        count = len(times) - _RUN if len(times) > _RUN else times.index(pile.due) + 1
        while count < len(times) and times[count] == times[count - 1] + 1:
            count += 1
        return times[:count]

    def _seat(self) -> None:
        """Keeps the lanes level, as an iteration ends when any one has a fragment."""
        while free := [lane for lane, last in enumerate(self.seated) if last not in self.piles]:
            waiting = (n for n, x in self.piles.items() if n not in self.seated and _may_start(x))
            if (number := next(waiting, -1)) < 0:
                return
            self._follow(min(free, key=self._given.__getitem__), number)

    def _follow(self, lane: int, number: int) -> None:
        pile = self.piles[number]
        while pile.due in pile.steps:
            self._give(lane, number, pile.due)
        if pile.is_finished:
            self.held, self.lost = self.held - len(pile.steps), self.lost + len(pile.steps)
            del self.piles[number]


def _may_start(pile: Pile) -> bool:
    return pile.is_finished or 0 in pile.steps
