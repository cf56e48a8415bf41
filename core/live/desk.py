"""The callers' side of a live system: checks each call, chooses actions, and keeps the ledger."""

import dataclasses
import math
import numbers
import reprlib
import threading
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from hookrl.core.base.errors import DataError, HookRLError
from hookrl.core.live.journal import Journal
from hookrl.core.live.ledger import Ledger, LimitError, UnknownIdError
from hookrl.core.live.rows import RowFormat
from hookrl.core.ops.nests import row_specs
from hookrl.core.parts.parts import Parts
from hookrl.core.policy.acting import DetachedActor

MOST_EPISODES, _MOST_STEPS, _MOST_BYTES, _LONGEST_NAME = 10_000, 1_000_000, 10**9, 200
_LARGEST_REWARD = float(np.finfo(np.float32).max)


@dataclasses.dataclass(frozen=True)
class Decision:
    """What `Live.act` gives.

    Attributes:
        id: the number to `report` its reward under.
        action: the action, in the system's own units.
    """

    id: int
    action: Any


def is_divisible(parts: Parts) -> bool:
    """Whether learning cannot tell a piece of an episode from an episode that is cut short."""
    schema, hooks = parts.schema, parts.hooks.implementations("postprocess_trajectory")
    return not (
        schema.reach() != (0, 0)
        or schema.learning_reads & {"t", "eps_id", "state_in"}
        or any(each.plugin is not parts.algorithm for each in hooks)
    )


class Desk:
    """Any thread may call it. Unless it `learns`, it keeps only what it takes to check ids.

    Attributes:
        lock: guards the ledger and the journal.
        held: how many complete steps the learner has yet to store.
    """

    def __init__(self, parts: Parts, learns: bool, explore: bool, timeout: float) -> None:
        schema, self._learns, self._timeout = parts.schema, learns, timeout
        self.actor, self._history = DetachedActor(parts, explore), parts.actor.history
        self._info = {name: schema.inputs[name] for name in schema.info}
        inputs = schema.inputs if learns else {}
        stored = schema.stored_specs() if learns else {}
        decided = {x: stored[x] for x in [*schema.decided, "num_grad_updates"] if x in stored}
        self.inputs, self.decided = RowFormat(inputs), RowFormat(inputs | decided)
        self.memory = RowFormat({"state": row_specs(self._history.initial_state(), 0)})
        views = [schema.views[name] for name in schema.acting_reads & schema.views.keys()]
        self._reads_rewards = any(view.data_col == "rewards" for view in views)
        self._recurrent = len(parts.networks.initial_state())
        self._stored_state = schema.stored_state
        self.divisible = is_divisible(parts) or not learns
        self.journal: Journal | None = None
        self.ledger = Ledger(self.inputs.dtype.itemsize, self.divisible, self._write)
        self.lock, self.held, self.is_closed = threading.Lock(), 0, False
        row_bytes = self.inputs.dtype.itemsize + self.decided.dtype.itemsize
        self._most_steps = min(_MOST_STEPS, _MOST_BYTES // max(1, row_bytes))

    def _write(self, event: Any) -> None:
        if self.is_closed:
            raise HookRLError("This Live is closed.")
        if self.journal is not None:
            self.journal.add(event)

    def act(self, obs: Any, episode: Any, info: Mapping[str, Any] | None) -> Decision:
        name = _name_of(episode)
        with self.lock:
            self.drop_overdue()
            story = self.ledger.story_of(name)
            self._make_room(is_new=story is None)
            given = {"obs": obs, "infos": info}
            if story is not None:
                given["state_in"] = [x[0] for x in self.memory.columns([story.memory])["state"]]
                given["prev_rewards"] = story.reward
                if self._reads_rewards and story.reward is None:
                    raise DataError(
                        f"This policy acts on the last reward, so report {story.last} first."
                    )
            columns = self._read(given)
            action, state, extra = self.actor.decide(columns, self.ledger.next_id)
            row = {**extra, **columns, "actions": extra["policy_actions"]}
            row["state_in"] = self._stored_state(columns["state_in"][: self._recurrent])
            packed = self.decided.pack(row), self.memory.pack({"state": state})
            return Decision(self.ledger.act(name, time.time(), *packed), action)

    def _read(self, given: Mapping[str, Any]) -> Any:
        try:
            return self.actor.read(given, batched=False)
        except HookRLError:
            raise
        except (TypeError, ValueError):
            shapes = {name: tuple(spec.shape) for name, spec in self._info.items()}
            raise DataError(f"info must have numbers in the shapes {shapes}.") from None

    def _make_room(self, is_new: bool) -> None:
        ledger = self.ledger
        if is_new and len(ledger.open) >= MOST_EPISODES:
            raise LimitError(f"{MOST_EPISODES:,} episodes are open, which is the most. End some.")
        if len(ledger.waiting) + len(ledger.complete) + self.held < self._most_steps:
            return
        if not self._learns:  # Its callers need not report.
            return ledger.drop_oldest()
        advice = "Report their rewards, or lower reward_timeout."
        if self.held + len(ledger.complete) > len(ledger.waiting):
            advice = "This policy learns from num_envs episodes at a time, so end some or raise it."
            advice = "The learner has stopped." if self.divisible or not self.held else advice
        raise LimitError(f"{self._most_steps:,} decisions are waiting, which is the most. {advice}")

    def report(self, id: Any, reward: Any) -> None:
        if not isinstance(id, numbers.Integral) or isinstance(id, bool):
            raise UnknownIdError(f"A decision's id is a whole number, not {reprlib.repr(id)}.")
        try:
            number = np.asarray(reward).astype(float, casting="same_kind").item()
        except (TypeError, ValueError):
            number = math.nan
        if not abs(number) <= _LARGEST_REWARD:
            raise DataError(f"The reward must be one finite number, not {reprlib.repr(reward)}.")
        with self.lock:
            self.drop_overdue()
            self.ledger.report(int(id), number)

    def end(self, episode: Any, obs: Any, truncated: Any, info: Mapping[str, Any] | None) -> None:
        if not isinstance(truncated, bool | np.bool_):
            raise DataError(f"truncated must be true or false, not {reprlib.repr(truncated)}.")
        if not truncated:  # Nothing is chosen after a termination, so info is often left empty.
            info = {name: np.zeros(x.shape) for name, x in self._info.items()} | dict(info or {})
        inputs = self.inputs.pack(self._read({"obs": obs, "infos": info}))
        with self.lock:
            self.drop_overdue()
            self.ledger.end(_name_of(episode), inputs, bool(truncated))

    def drop_overdue(self) -> None:
        """Hold the lock."""
        if not self.is_closed:
            self.ledger.drop_older(time.time() - self._timeout)
        if not self._learns:
            self.ledger.complete.clear()


def _name_of(episode: Any) -> str:
    name = repr(episode.item() if isinstance(episode, np.generic) else episode)
    if len(name) > _LONGEST_NAME + len("''"):
        raise DataError(f"An episode's name may have at most {_LONGEST_NAME} characters.")
    return name
