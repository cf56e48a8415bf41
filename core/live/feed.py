"""The learner's side of a live system: gives a loop the steps that are complete."""

import dataclasses
import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hookrl.core.base.errors import CheckpointError
from hookrl.core.batch.sample_batch import NEXT
from hookrl.core.batch.schema import BOOL
from hookrl.core.live.dealer import Dealer, Pile
from hookrl.core.live.desk import Desk
from hookrl.core.live.ledger import Finished, Step, Story
from hookrl.core.loop.backlog import LIVE, FragmentLayout, steps_that_fit
from hookrl.core.loop.carrying import replays
from hookrl.core.loop.feeds import Feed
from hookrl.core.loop.group import Episode
from hookrl.core.loop.loop import Loop
from hookrl.core.loop.schedule import Compile, Piece
from hookrl.core.ops.variables import zero_variable
from hookrl.core.xla.control_flow import when

# True where a lane leaves an episode that has not ended.
_CUTS = "step/cuts"
# It looks this often, and is not woken by each call, so that it takes steps in bulk.
_POLL_SECONDS, _POLLS = 0.02, 25
# It makes no updates while more steps, or more rollouts, than this are waiting for it.
_MOST_STEPS_BEHIND, _MOST_ROLLOUTS_BEHIND = 20_000, 4
_WAITING, _PILED = -2, -1
_STEP_FIELDS = [
    *((name, np.int64) for name in ("id", "lane", "episode", "t")),
    *((name, np.float64) for name in ("time", "reward")),
    *((name, bool) for name in ("has_following", "terminated", "truncated")),
]


class LiveFeed(Feed):
    """Writes the next steps of its lanes into variables, so that the program needs no Python.

    A piece of an episode counts its steps from 0, and ends as if it were truncated.

    Attributes:
        counts: the steps and the updates of the weights that act.
        closing: set when no more calls will come.
        is_drained: whether it has since stored every step that it can.
    """

    has_own_loop = True

    def __init__(self, loop: Loop, desk: Desk) -> None:
        super().__init__(loop.clock)
        self._loop, self._desk, (group,) = loop, desk, loop.learners
        lanes, fragment = group.num_lanes, group.experience.fragment_length
        self._dealer = Dealer(lanes, fragment, desk.divisible)
        self._layout = FragmentLayout({**group.step_specs, _CUTS: BOOL})
        self._length = steps_that_fit([group.step_specs], [lanes])
        self._inbox = self._layout.variables(self._length, lanes)
        self._time, self._sent = zero_variable([], tf.int64), [0] * lanes
        # Of each lane's last step: its episode, its own `t`, that in its piece, and if it ended.
        self._last = [(-1, -1, -1, True)] * lanes
        self._ended: list[tuple[float, int]] = []
        self._rests = group.rests = zero_variable([], tf.bool)
        self._is_resting, self._unlearnt, self.counts = False, 0, self._counts()
        self._most_behind = (
            _MOST_STEPS_BEHIND if replays(group) else _MOST_ROLLOUTS_BEHIND * fragment * lanes
        )
        self.closing, self.is_drained = threading.Event(), False

    def piece(self, compiled: Compile) -> Piece:
        def record() -> tf.Tensor:
            step = self._layout.step(self._inbox, self._time.assign_add(1) - 1)
            cuts = step.columns.pop(_CUTS)
            when(tf.reduce_any(cuts), lambda: self._loop.cut_episodes([cuts]))
            return self._loop.record([step])

        return compiled(record)

    def supply(self, until: int) -> int:
        self._settle()
        timestep = int(self.clock.timestep)
        if (counts := self._counts()) != self.counts:
            self._desk.actor.refresh()
            self.counts = counts
        queues, is_idle = self._dealer.queues, self._loop.between_steps
        for _ in range(_POLLS):
            is_last = self.closing.wait(_POLL_SECONDS if is_idle and not any(queues) else 0)
            with self._desk.lock:
                self._desk.drop_overdue()
            self._gather()
            self._dealer.deal(is_last)
            self._desk.held = self._dealer.held
            if is_last or any(queues) or not is_idle:
                break
        self.is_drained = is_last and not any(queues) and is_idle
        if timestep >= until or not any(queues):
            return min(timestep, until)
        if (is_behind := sum(map(len, queues)) > self._most_behind) != self._is_resting:
            self._rests.assign(is_behind)
            self._is_resting = is_behind
        return min(until, timestep + self._fill())

    def _counts(self) -> dict[str, int]:
        updates = self._loop.learners[0].counters.num_grad_updates
        return {"timestep": int(self.clock.timestep), "num_grad_updates": int(updates)}

    def _gather(self) -> None:
        complete = self._desk.ledger.complete
        for _ in range(len(complete)):
            if isinstance(each := complete.popleft(), Finished):
                self._dealer.piles[each.episode].is_finished = True
                self._ended += [] if each.total is None else [(each.total, each.length)]
            else:
                self._dealer.add(each)

    def _fill(self) -> int:
        """Returns how many steps it has written."""
        matrices = self._layout.zeros(self._length, len(self._sent))
        for lane, queue in enumerate(self._dealer.queues):
            steps = list(itertools.islice(queue, self._length))
            self._sent[lane] = len(steps)
            if steps:
                views = self._layout.views([matrix[: len(steps), lane] for matrix in matrices])
                columns = self._columns(steps, self._last[lane])
                for name, own in views.items():
                    for view, leaf in zip(own, columns[name], strict=True):
                        view[:] = leaf
        for variable, matrix in zip(self._inbox, matrices, strict=True):
            variable.assign(matrix)
        return sum(self._sent)

    def _columns(self, steps: Sequence[Step], last: Any) -> dict[str, list[Any]]:
        episodes, _, _, decided, rewards, following, terminated, truncated = zip(
            *steps, strict=True
        )
        places = list(itertools.accumulate(steps, _after, initial=last))
        times = [place[2] for place in places[1:]]
        cuts = [not (t or before[3]) for t, before in zip(times, places, strict=False)]
        plain: dict[str, Any] = {
            "rewards": rewards,
            "terminateds": terminated,
            "truncateds": truncated,
        }
        plain |= {"t": times, "eps_id": np.mod(episodes, 2**31), _CUTS: cuts, LIVE: True}
        return {
            **self._desk.decided.columns(decided),
            **{
                NEXT + name: leaves for name, leaves in self._desk.inputs.columns(following).items()
            },
            **{name: [column] for name, column in plain.items()},
        }

    def _settle(self) -> None:
        """Let go of the steps that the program has stored."""
        if any(self._sent):
            ticks = int(self._time)
            for lane, sent in enumerate(self._sent):
                for _ in range(min(ticks, sent)):
                    self._last[lane] = _after(self._last[lane], self._dealer.take(lane))
                    self._unlearnt += self._is_resting
            self._time.assign(0)
            self._sent = [0] * len(self._sent)

    def episodes(self, logged: list[Episode]) -> list[Episode]:
        """The group sees only pieces."""
        ended, self._ended = self._ended, []
        return [Episode(*each, int(self.clock.timestep), 0) for each in ended]

    def metrics(self) -> dict[str, Any]:
        ledger = self._desk.ledger
        return {
            "decisions": ledger.next_id,
            "open_episodes": len(ledger.open),
            "waiting_decisions": len(ledger.waiting),
            "dropped_decisions": ledger.dropped + self._dealer.lost,
            "steps_without_updates": self._unlearnt,
        }

    def open_episodes(self) -> tuple[list[Any] | None, dict[str, Any]]:
        self._settle()
        desk, ledger, dealer = self._desk, self._desk.ledger, self._dealer
        self._gather()
        with desk.lock:
            self._gather()
            waiting = list(ledger.waiting.items())
            stories = {number: vars(story).copy() for number, story in ledger.stories.items()}
            counts = {"next_id": ledger.next_id, "dropped": ledger.dropped}
            journal = desk.journal.turn() if desk.journal else 0
        steps = [(id, _WAITING, step) for id, step in waiting]
        steps += [(-1, _PILED, x) for pile in dealer.piles.values() for x in pile.steps.values()]
        steps += [(-1, lane, x) for lane, queue in enumerate(dealer.queues) for x in queue]
        nothing = bytes(desk.inputs.dtype.itemsize)
        arrays = {
            "steps": np.array([(id, lane, *_fields_of(x)) for id, lane, x in steps], _STEP_FIELDS),
            "decided": desk.decided.table([x.decided for *_, x in steps]),
            "following": desk.inputs.table([x.following or nothing for *_, x in steps]),
        }
        if desk.memory.dtype.names:
            arrays["memory"] = desk.memory.table([each["memory"] for each in stories.values()])
        described = {
            **counts,
            "journal": journal,
            "episodes": [{"number": n, **x, "memory": None} for n, x in stories.items()],
            "piles": [[number, x.due, x.is_finished] for number, x in dealer.piles.items()],
            "lanes": [[seated, *x] for seated, x in zip(dealer.seated, self._last, strict=True)],
            "ended": self._ended,
            "lost": dealer.lost,
            "steps_without_updates": self._unlearnt,
        }
        return [described], arrays

    def reopen_episodes(self, episodes: list[Any] | None, arrays: dict[str, Any]) -> str | None:
        """And then the journal's events since."""
        (saved,), desk, ledger, dealer = episodes or [], self._desk, self._desk.ledger, self._dealer
        formats = {"decided": desk.decided, "following": desk.inputs, "memory": desk.memory}
        if any(name in arrays and arrays[name].dtype != x.dtype for name, x in formats.items()):
            raise CheckpointError("The run's open episodes don't fit the policy's hooks or keys.")
        ledger.next_id, ledger.dropped = saved["next_id"], saved["dropped"]
        for place, each in enumerate(saved["episodes"]):
            story = Story(**{field.name: each[field.name] for field in dataclasses.fields(Story)})
            story.memory = arrays["memory"][place].tobytes() if "memory" in arrays else b""
            ledger.stories[each["number"]] = story
            if story.name is not None:
                ledger.open[story.name] = each["number"]
        dealer.piles.update({number: Pile({}, *rest) for number, *rest in saved["piles"]})
        rows = zip(arrays["steps"].tolist(), arrays["decided"], arrays["following"], strict=True)
        for (id, lane, *fields), decided, following in rows:
            step = _step_of(decided.tobytes(), following.tobytes(), *fields)
            if lane == _WAITING:
                ledger.waiting[id] = step
            elif lane == _PILED:
                dealer.add(step)
            else:
                dealer.queues[lane].append(step)
                dealer.held += 1
        dealer.seated, dealer.lost = [lane[0] for lane in saved["lanes"]], saved["lost"]
        self._last = [tuple(lane[1:]) for lane in saved["lanes"]]
        self._ended, self._unlearnt = (
            list(map(tuple, saved["ended"])),
            saved["steps_without_updates"],
        )
        for event in desk.journal.events_from(saved["journal"]) if desk.journal else ():
            ledger.apply(event)
        return None


def _after(last: tuple[int, int, int, bool], step: Step) -> tuple[int, int, int, bool]:
    goes_on = last[:2] == (step.episode, step.t - 1)
    return step.episode, step.t, last[2] + 1 if goes_on else 0, step.terminated or step.truncated


def _fields_of(step: Step) -> tuple[Any, ...]:
    reward = math.nan if step.reward is None else step.reward
    return *step[:3], reward, step.following is not None, step.terminated, step.truncated


def _step_of(decided: bytes, following: bytes, *fields: Any) -> Step:
    episode, t, time, reward, has_following, *ends = fields
    outcome = None if math.isnan(reward) else reward, following if has_following else None
    return Step(episode, t, time, decided, *outcome, *ends)
