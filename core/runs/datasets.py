"""Reads a dataset for the policies of a roster, into the stores of a loop of their own."""

import functools
from collections.abc import Mapping
from typing import Any

from hookrl.core.base.errors import DataError, HookRLError
from hookrl.core.batch.schema import CLOCK
from hookrl.core.datasets.columns import MOMENT, add_clocks, fingerprint_of, read_steps
from hookrl.core.datasets.dataset import Dataset
from hookrl.core.datasets.tables.large import LargeTable
from hookrl.core.envs.lanes import Seating
from hookrl.core.loop import wiring
from hookrl.core.loop.logged import PARTS_HELD, DatasetFeed, Filler, Lanes, LoggedSteps, PartsFeed
from hookrl.core.loop.schedule import Clock
from hookrl.core.parts.parts import Parts
from hookrl.core.replay.sources import Replay
from hookrl.core.teams.roster import Roster, Shares


def dataset_feed(roster: Roster, dataset: Dataset, earlier: LoggedSteps | None) -> DatasetFeed:
    """`earlier` serves again if it has the same steps."""
    if not isinstance(dataset, LargeTable):
        return DatasetFeed(stored_steps(roster, dataset, earlier))
    seating = _seating(roster, roster.share_out((None,), "this dataset"))
    members = roster.members(seating.ids)
    read = functools.partial(_part, members, roster.trained, seating, dataset)
    read(0)  # So that a wrong heading is found before a run has begun.
    rows = min(PARTS_HELD, dataset.count) * dataset.part_rows
    logged = empty_steps(roster, seating.ids, dataset.fingerprint, rows)
    return PartsFeed(logged, read, dataset.count, roster.first.config.seed or 0, _is_eager(members))


def _part(
    members: wiring.Members, trained: Any, seating: Seating, table: LargeTable, number: int
) -> Lanes:
    return _lanes(members, trained, seating, table.part(number))


def stored_steps(roster: Roster, dataset: Dataset, earlier: LoggedSteps | None) -> LoggedSteps:
    """All of a dataset's steps. `earlier` serves again if it has the same."""
    dataset = dataset.whole()
    seating = _seating(roster, roster.share_out(tuple(dataset.by_agent()), "this dataset"))
    members = roster.members(seating.ids)
    lanes = _lanes(members, roster.trained, seating, dataset)
    fingerprint = fingerprint_of(lanes)
    if earlier and (earlier.seating, earlier.fingerprint) == (seating, fingerprint):
        return earlier
    rows = max(len(columns["t"]) for own in lanes for columns in own)
    logged = empty_steps(roster, seating.ids, fingerprint, rows)
    Filler(logged.loop, _is_eager(members)).store(lanes)
    DatasetFeed(logged).raise_fault()
    return logged


def empty_steps(roster: Roster, shares: Shares, fingerprint: str, rows: int) -> LoggedSteps:
    """Each learner counts one step for each update, so the first one's count is the run's."""
    seating, members = _seating(roster, shares), roster.members(shares)
    first = next(parts for name, parts in members.items() if name in roster.trained)
    clock = Clock(first.counters.timestep, [parts.faults for parts in members.values()])
    loop = wiring.loop_for(members, roster.trained, seating, clock, rows)
    return LoggedSteps(loop, seating, rows, fingerprint)


def _is_eager(members: Mapping[str, Parts]) -> bool:
    return any(parts.config.execution == "eager" for parts in members.values())


def _seating(roster: Roster, shares: Shares) -> Seating:
    for parts in roster.learners(shares, "this dataset").values():
        if not issubclass(parts.algorithm.source, Replay):
            raise HookRLError(
                f"{parts.provenance.algorithm} learns from its own latest steps, so it cannot "
                "train on a dataset. Use an algorithm with replay, or imitate the dataset with the "
                "extension gail."
            )
    return Seating(shares, tuple(agent for ids in shares.values() for agent in ids))


def _lanes(members: wiring.Members, trained: Any, seating: Seating, dataset: Dataset) -> Lanes:
    by_agent, steps = dataset.by_agent(), {}
    readers = wiring.readers_among(members, trained, seating)
    for name, parts in members.items():
        lent, learns = wiring.lent_columns(parts, readers), name in trained
        names = {*wiring.stored_schema(parts, learns).stored_specs(lent), *MOMENT} - {CLOCK}
        for agent in seating.ids[name] if learns or lent else ():
            if parts.reads_agents and agent not in (parts.agents or ()):
                raise DataError(f"The dataset has {agent!r}, which is none of policy.agents.")
            steps[agent] = read_steps(parts, by_agent[agent], names if lent else None, agent)
            if "state_in" in steps[agent]:
                steps[agent]["state_in"] = parts.schema.stored_state(steps[agent]["state_in"])
    if readers:
        told = [dataset.agents, *(parts.agents for parts in members.values())]
        add_clocks(steps, turn_based=any(agents.turn_based for agents in told if agents))
    return [[steps[agent] for agent in ids if agent in steps] for ids in seating.ids.values()]
