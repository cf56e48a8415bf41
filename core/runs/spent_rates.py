"""Keeps a run from going on at a learning rate that has fallen to 0 for good."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from hookrl.core.base.errors import ConfigError
from hookrl.core.config.options import dotted, nest_dotted
from hookrl.core.config.values import parse_schedule, plain_schedule, stretched, zero_from
from hookrl.core.parts.parts import Parts
from hookrl.core.runs.session import Session
from hookrl.core.storage.run_layout import policies_in
from hookrl.core.teams.roster import Roster


class _Learner(NamedTuple):
    """In the policy's own steps: where it is, where it will stop, and where `lr_schedule` is 0.

    Unless its count is the run's, the last step of all its `lanes` may take it beyond that end.
    """

    parts: Parts
    first: int
    last: int
    zero: int | None
    lanes: int

    @property
    def idle_steps(self) -> int:
        return 0 if self.zero is None else max(0, self.last - max(self.zero, self.first))

    @property
    def is_mostly_idle(self) -> bool:
        schedule, objectives = self.parts.config.lr_schedule, self.parts.learner.objectives
        all_follow_it = all(each.schedule == schedule for each in objectives)
        return all_follow_it and 2 * self.idle_steps > self.last - self.first

    def __str__(self) -> str:
        return (
            f"lr_schedule is 0 from step {self.zero:,} on, so {self.idle_steps:,} of the steps up "
            f"to {self.last:,}"
        )


def _pace(parts: Parts, reached: int) -> float:
    """A policy counts the steps of all its agents. This many came with each of the run's."""
    return int(parts.counters.timestep) / reached if reached else 1.0


def _learners(roster: Roster, session: Session, until: int) -> Iterator[_Learner]:
    for name in filter(session.groups.__contains__, roster.trained):
        parts, lanes = roster.parts[name], 0
        first, steps = int(parts.counters.timestep), until - session.timestep
        if parts.counters.timestep is not session.loop.clock.timestep:
            pace = (
                min(_pace(parts, session.timestep), len(session.seating.ids[name])) if first else 0
            )
            steps, lanes = round(pace * steps), session.seating.lanes(name)
        zero = zero_from(parts.config.lr_schedule) if parts.config.lr_schedule else None
        yield _Learner(parts, first, first + steps, zero, lanes)


def refuse_spent_rates(roster: Roster, session: Session, until: int) -> None:
    """For more training of policies that have had some, most of which would change no weight."""
    learners = list(_learners(roster, session, until))
    if learners and all(each.first and each.is_mostly_idle for each in learners):
        raise ConfigError(
            f"{learners[0]} would change no weight. Go on at another rate: pass "
            "config={'lr': 1e-4} to hookrl.load or hookrl.resume, or --set lr=1e-4.",
            "lr_schedule",
        )


def warn_of_spent_rates(roster: Roster, session: Session, until: int) -> None:
    for each in _learners(roster, session, until):
        if each.idle_steps > each.lanes:
            counted = " It counts the steps of all agents that share the policy."
            each.parts.warn_once(
                f"{each} will train at a learning rate of 0. Set a constant lr, or a schedule "
                f"that is as long as the run.{counted if each.lanes else ''}",
                topic="lr_schedule",
            )


def stretched_schedules(
    roster: Roster, manifest: Mapping[str, Any], planned: int, until: int
) -> dict[str, Any]:
    """The keys to change in a checkpoint's policies, if their run is to pass its planned end.

    Those are `lr_schedule` and all that fall to 0 with it, unless they have been changed already.
    """
    changes = {}
    for (name, parts), saved in zip(roster.parts.items(), policies_in(manifest), strict=True):
        before = dotted(saved["config"])
        zero = _zero_from(before.get("lr_schedule"))
        if until <= planned or not zero or name not in roster.trained:
            continue
        pace = _pace(parts, manifest["session"]["timestep"])
        end, new_end = pace * planned, pace * until
        for key, value in dotted(parts.config.to_dict()).items():
            if new_end > zero and value == before.get(key) and _zero_from(value) == zero:
                longer = stretched(parse_schedule(value, key), new_end / max(end, zero))
                changes[name, key] = plain_schedule(longer)
    if not roster.is_team:
        return nest_dotted({key: value for (_, key), value in changes.items()})
    return nest_dotted({f"{name}.{key}": value for (name, key), value in changes.items()})


def _zero_from(value: Any) -> int | None:
    """For any value of a config, which may be no schedule."""
    try:
        return zero_from(parse_schedule(value, ""))
    except ConfigError:
        return None
