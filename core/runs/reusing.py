"""Lets a policy that has been trained start over with another seed, and keep its program."""

from typing import Any

from hookrl.core.loop.feeds import EnvFeed
from hookrl.core.ops.variables import assign_values, read_values
from hookrl.core.parts.parts import Parts
from hookrl.core.replay.sources import Replay, Rollouts
from hookrl.core.runs.scores import InfoMeans, Scores
from hookrl.core.runs.session import slot_of
from hookrl.core.teams.team import roster_of


def start_over(used: Any, fresh: Any) -> bool:
    """Make `used` what `fresh` is, if the same training is sure to give both the same weights.

    `used` has had one call of `train`. Both were built from the same code and flags.
    """
    roster, new = roster_of(used), roster_of(fresh)
    slot = slot_of(roster)
    if not (slot.session and slot.session.makes_copies and isinstance(slot.session.feed, EnvFeed)):
        return False
    if slot.logged is not None:  # Storing them has moved statistics and run hooks.
        return False
    pairs = list(zip(roster.parts.values(), new.parts.values(), strict=True))
    if not all(_differ_only_in_variables(*pair) for pair in pairs):
        return False
    for parts, other in pairs:
        assign_values(parts.state.variables(), read_values(other.state.variables()))
        parts.config = other.config
        parts.streams.change(*other.streams.identity)
        parts.codecs.statistics.clear()
        parts.codecs.statistics.update(other.codecs.statistics)
    session, slot.checkpoint_id, slot.is_new = slot.session, None, True
    for variable, value in session.at_first:
        variable.assign(value)
    for group in session.loop.groups:
        group.stats.take()
        if group.store is not None:
            group.store.erase()
    session.scores = Scores([agent for ids in session.seating.ids.values() for agent in ids])
    session.info_means, session.updated = InfoMeans(), set()
    assert isinstance(session.feed, EnvFeed)
    session.feed.needs_reset = True
    if session.feed.envs:  # The old copies may remember their episodes.
        session.feed.close()
        session.env = None
    return True


def _differ_only_in_variables(parts: Parts, other: Parts) -> bool:
    """Traced hooks keep all their state in variables. Callbacks and sources need not."""
    hooks, objectives = parts.hooks, parts.learner.objectives
    has_callbacks = any(
        spec.rules.is_callback and hooks.is_used(x) for x, spec in hooks.specs.items()
    )
    has_own_source = len(hooks.implementations("make_source")) > 1 or any(
        source not in (Replay, Rollouts, None)
        for source in (parts.algorithm.source, *(each.make_source for each in objectives))
    )
    return (
        not (has_callbacks or has_own_source)
        and parts.streams.are_inputs
        and parts.findings.constants is not None
        and parts.findings.constants == other.findings.constants
        and parts.config.replace(seed=0) == other.config.replace(seed=0)
    )
