"""The open episodes of a live system, and the decisions that wait for what comes of them."""

import base64
import collections
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from hookrl.core.base.errors import DataError
from hookrl.core.live.journal import Event


class UnknownIdError(DataError):
    """No decision or episode has that id."""


class RepeatedIdError(DataError):
    """A decision has its reward already, or has been given up."""


class LimitError(DataError):
    """A call would take more room than there is."""


class Step(NamedTuple):
    """A decision. `decided` has its inputs and then its action, and `following` the next inputs."""

    episode: int
    t: int
    time: float
    decided: bytes
    reward: float | None = None
    following: bytes | None = None
    terminated: bool = False
    truncated: bool = False


class Finished(NamedTuple):
    """No more steps will come of this episode. One that has lost any has no `total`."""

    episode: int
    total: float | None
    length: int


@dataclasses.dataclass
class Story:
    """One episode, whose number is the id of its first decision.

    Attributes:
        name: what its caller calls it, or `None` once it has ended.
        last: the id of its latest decision, and `reward` the reward of that.
        owed: how many of its decisions are waiting.
        memory: the policy's state after the latest.
    """

    name: str | None
    last: int
    length: int = 0
    owed: int = 0
    total: float | None = 0.0
    reward: float | None = None
    memory: bytes = b""


class Ledger:
    """Every change is an event, so that a journal of them gives the same ledger again.

    The first `inputs` bytes of a decision are its inputs. Unless episodes are `divisible`, one ends
    where a step is dropped. `write` gets each event before it has any effect.

    Attributes:
        complete: the steps that have all they need, and the episodes that are over, in order.
    """

    def __init__(self, inputs: int, divisible: bool, write: Callable[[Event], None]) -> None:
        self._inputs, self._divisible, self._write = inputs, divisible, write
        self.next_id = self.dropped = 0
        self.waiting = collections.OrderedDict[int, Step]()
        self.stories: dict[int, Story] = {}
        self.open: dict[str, int] = {}
        self.complete = collections.deque[Step | Finished]()

    def story_of(self, name: str) -> Story | None:
        return self.stories.get(self.open.get(name, -1))

    def act(self, name: str, time: float, decided: bytes, memory: bytes) -> int:
        self._record(["act", self.next_id, name, time, _text(decided), _text(memory)])
        return self.next_id - 1

    def report(self, id: int, reward: float) -> None:
        if not 0 <= id < self.next_id:
            raise UnknownIdError(f"There is no decision {id}.")
        if id not in self.waiting or self.waiting[id].reward is not None:
            raise RepeatedIdError(
                f"The decision {id} has its reward already, or was dropped after waiting too long."
            )
        self._record(["report", id, reward])

    def end(self, name: str, inputs: bytes, truncated: bool) -> None:
        if name not in self.open:
            raise UnknownIdError(f"No episode {name} is open. It has ended, or has never acted.")
        self._record(["end", name, _text(inputs), truncated])

    def drop_older(self, time: float) -> None:
        while self.waiting and next(iter(self.waiting.values())).time < time:
            self.drop_oldest()

    def drop_oldest(self) -> None:
        self._record(["drop", next(iter(self.waiting))])

    def _record(self, event: Event) -> None:
        self._write(event)
        self.apply(event)

    def apply(self, event: Event) -> None:
        kind, *arguments = event
        changes: dict[str, Callable[..., None]] = {
            "act": self._act,
            "report": self._report,
            "end": self._end,
            "drop": self._drop,
        }
        changes[kind](*arguments)

    def _act(self, id: int, name: str, time: float, decided: str, memory: str) -> None:
        row, number = base64.b64decode(decided), self.open.setdefault(name, id)
        story = self.stories.setdefault(number, Story(name, id))
        if story.length:
            self._change(story.last, following=row[: self._inputs])
        self.waiting[id], self.next_id = Step(number, story.length, time, row), id + 1
        story.last, story.reward, story.memory = id, None, base64.b64decode(memory)
        story.length, story.owed = story.length + 1, story.owed + 1

    def _report(self, id: int, reward: float) -> None:
        story = self.stories[self.waiting[id].episode]
        story.total = None if story.total is None else story.total + reward
        story.reward = reward if story.last == id else story.reward
        self._change(id, reward=reward)

    def _end(self, name: str, inputs: str, truncated: bool) -> None:
        story = self.stories[self.open.pop(name)]
        story.name, ends = None, {"terminated": not truncated, "truncated": truncated}
        self._change(story.last, following=base64.b64decode(inputs), **ends)

    def _drop(self, id: int) -> None:
        number = self.waiting[id].episode
        story, ids = self.stories[number], [id]
        if not self._divisible:
            ids = [each for each, step in self.waiting.items() if step.episode == number]
        if story.name is not None and story.last in ids:
            del self.open[story.name]
            story.name = None
        story.total, self.dropped = None, self.dropped + len(ids)
        for each in ids:
            self._settle(each)

    def _change(self, id: int, **fields: Any) -> None:
        step = self.waiting[id] = self.waiting[id]._replace(**fields)
        if step.reward is not None and step.following is not None:
            self.complete.append(step)
            self._settle(id)

    def _settle(self, id: int) -> None:
        number = self.waiting.pop(id).episode
        story = self.stories[number]
        story.owed -= 1
        if story.name is None and not story.owed:
            del self.stories[number]
            self.complete.append(Finished(number, story.total, story.length))


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
