"""What a policy keeps between calls of `train`, and how that is opened for what it was given."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hookrl.core.base.errors import HookRLError, PolicyInUseError, warn
from hookrl.core.datasets.dataset import Dataset
from hookrl.core.datasets.tables.large import LargeTable
from hookrl.core.envs.host_envs import HostEnvs
from hookrl.core.envs.lanes import Seating
from hookrl.core.envs.opening import (
    FirstCopy,
    closed_on_failure,
    first_copy,
    open_training_envs,
    overlaps,
    training_copies,
)
from hookrl.core.loop import wiring
from hookrl.core.loop.carrying import carry_replay, check_carrying, replays
from hookrl.core.loop.feeds import EnvFeed, Feed
from hookrl.core.loop.group import Episode, Group
from hookrl.core.loop.logged import DatasetFeed, LoggedSteps, PartsFeed
from hookrl.core.loop.loop import Loop
from hookrl.core.loop.program import Program
from hookrl.core.ops.devices import placed_on
from hookrl.core.parts.parts import Activity, Parts
from hookrl.core.runners.feed import RunnerFeed
from hookrl.core.runners.pool import RunnerPool
from hookrl.core.runners.runner import RunnerRecipe
from hookrl.core.runs.datasets import dataset_feed, stored_steps
from hookrl.core.runs.scores import InfoMeans, Scores
from hookrl.core.teams.roster import Roster, Shares
from hookrl.core.xla.programs import make_room

# Updates can't be interrupted inside a program, so each call of it aims at this long.
_CHUNK_SECONDS = 0.25
# Or at this many times what a call costs that does nothing, if that is longer.
_TIMES_FIXED_COST = 10


class Session:
    """A loop with its feed and its program.

    Attributes:
        groups: the loop's groups, by the names of their policies.
        copies: how many copies of the environment there are.
        env: what its environments were made from, if new copies can be made from that.
        logged: the dataset that is replayed beside its own steps, if any.
        updated: the names of the policies that have made an update.
        at_first: the variables of its loop and feed, but for stored steps, with their first values.
    """

    def __init__(
        self,
        loop: Loop,
        feed: Feed,
        program: Program,
        activities: Sequence[Activity],
        seating: Seating,
        runners: int,
    ) -> None:
        self.loop, self.feed, self.program, self._activities = loop, feed, program, activities
        self.seating, self.copies = seating, seating.copies
        self.groups = dict(zip(seating.ids, loop.groups, strict=True))
        self.scores = Scores([agent for ids in seating.ids.values() for agent in ids])
        self.info_means = InfoMeans()
        self.env: Any = None
        self.logged: LoggedSteps | None = None
        self.is_running = False
        self.updated: set[str] = set()
        own = [loop.clock.timestep, *feed.variables.values()]
        own += [variable for group in loop.groups for variable in group.variables.values()]
        self.at_first = [(variable, np.array(variable.numpy())) for variable in own]
        self._max_updates = 8
        self._fixed_cost: float | None = None
        # At least every other step of a lane is a real one, and one runner may act alone.
        live_copies = max(1, self.copies // runners)
        ticks = min(group.episodes.ticks for group in loop.groups)
        self._loggable_steps = (ticks // 2 - 1) * live_copies

    @property
    def timestep(self) -> int:
        """The steps of the whole environment so far."""
        return int(self.loop.clock.timestep)

    @property
    def makes_copies(self) -> bool:
        """Whether its environment came from an id, a factory or a `TensorEnv`."""
        return self.env is not None

    @property
    def example_env(self) -> Any:
        """One of its environments, if they are made in this process."""
        return self.feed.envs and self.feed.envs.local[0]

    def lend(self, envs: HostEnvs) -> None:
        """Note that `envs` are about to be reset, in case they are the session's own."""
        feed = self.feed
        if not (isinstance(feed, EnvFeed) and feed.envs):
            return
        if {id(x.unwrapped) for x in envs.local} & {id(x.unwrapped) for x in feed.envs.local}:
            if self.is_running:
                raise HookRLError("Evaluation during training needs an environment of its own.")
            feed.needs_reset, envs.owned = True, False

    def advance(
        self, until: int, should_stop: Callable[[], bool], between: Callable[[], None]
    ) -> dict[str, list[Episode]]:
        """Train up to a timestep, with the updates that are then due.

        Returns the episodes that each policy has finished.
        """
        episodes: dict[str, list[Episode]] = {name: [] for name in self.groups}
        timestep = self.timestep
        while (timestep < until or not self.loop.between_steps) and not should_stop():
            limit = self.feed.supply(min(until, timestep + self._loggable_steps))
            started, updates = time.perf_counter(), self._updates()
            self._note_fused(self.program.mode == "fused")
            try:
                self.program.run(limit, self._max_updates)
            finally:
                self._note_fused(False)
                for name, ended in self._take_episodes().items():
                    episodes[name] += ended
            timestep = self.timestep
            made = {name: count - updates[name] for name, count in self._updates().items()}
            self.updated.update(name for name in made if made[name])
            seconds = time.perf_counter() - started
            self._raise_fault(should_stop)
            self._pace(sum(made.values()), seconds)
            if timestep < until:  # Else its report comes first.
                between()
        return episodes

    def _take_episodes(self) -> dict[str, list[Episode]]:
        episodes = {}
        for (name, group), infos in itertools.zip_longest(
            self.groups.items(), self.feed.final_infos
        ):
            episodes[name] = self.feed.episodes(group.episodes.take(self.seating.ids[name], infos))
            self.scores.add(episodes[name])
            self.info_means.add(episode.info for episode in episodes[name])
        return episodes

    def _raise_fault(self, should_stop: Callable[[], bool]) -> None:
        is_from_environment = self.feed.has_failed()
        try:
            self.feed.raise_fault()
        except PolicyInUseError:
            # The same program runs stepwise on other machines, where the environment may do this.
            reason = "the environment uses the policy"
            if not (is_from_environment and self.program.leave_fused(reason)):
                raise
            warn(
                f"Training goes on stepwise, with new episodes, as {reason}. Set execution to "
                "stepwise to start that way."
            )
            self.feed.prepare(should_stop)

    def _updates(self) -> dict[str, int]:
        return {name: int(group.counters.num_grad_updates) for name, group in self.groups.items()}

    def _note_fused(self, is_in_program: bool) -> None:
        for activity in self._activities:
            activity.in_fused_program = is_in_program

    def _pace(self, updates: int, seconds: float) -> None:
        if not updates:
            return
        if self._fixed_cost is None:
            started = time.perf_counter()
            self.program.run(0, 0)
            self._take_episodes()
            self._fixed_cost = time.perf_counter() - started
        aim = max(_CHUNK_SECONDS, _TIMES_FIXED_COST * self._fixed_cost)
        self._max_updates = max(1, min(int(updates * aim / seconds), 16 * self._max_updates))


@dataclasses.dataclass
class Slot:
    """What `train` and `evaluate` keep in a policy or a team.

    Attributes:
        checkpoint_id: that of the last one written.
        replays: by policy, the group with its steps from environments. It outlasts a session in
            which that policy learns from a dataset, or has no agent.
        logged: its demonstrations, or the dataset that it has last trained on.
        is_new: whether it has not been trained in this process.
        players: the latest few that have played it, so that they needn't be traced again.
    """

    session: Session | None = None
    checkpoint_id: str | None = None
    logged: LoggedSteps | None = None
    is_new: bool = True
    replays: dict[str, Group] = dataclasses.field(default_factory=dict)
    players: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def begin(self, session: Session) -> Session:
        groups = {} if isinstance(session.feed, DatasetFeed) else session.groups
        kept = {name: x for name, x in groups.items() if isinstance(x, Group) and replays(x)}
        moved = [name for name in kept if self.replays.get(name, kept[name]) is not kept[name]]
        for name in moved:
            check_carrying(kept[name])
        for name in moved:
            carry_replay(self.replays[name], kept[name])
        self.replays |= kept
        if isinstance(session.feed, DatasetFeed):
            self.logged = session.feed.logged
        if self.session is not None:
            self.session.feed.close()
        self.session, self.is_new = session, False
        return session


def slot_of(roster: Roster) -> Slot:
    roster.keeper.slot = roster.keeper.slot or Slot()
    return roster.keeper.slot


def open_session(roster: Roster, env: Any, demonstrations: Dataset | bool | None = None) -> Session:
    """The session for `env`. Open episodes go on only in environments that it owns.

    `demonstrations` take the place of the roster's logs, and `False` drops those.
    """
    make_room()  # A program that has been freed is compiled again as it runs.
    slot, session = slot_of(roster), slot_of(roster).session
    refuse_busy(roster)
    with placed(roster):
        if isinstance(env, Dataset):
            return _on_dataset(roster, env)
        for name in roster.trained:
            refuse_own_steps(roster.parts[name])
        if isinstance(demonstrations, Dataset):
            slot.logged = stored_steps(roster, demonstrations, slot.logged)
        elif demonstrations is False:
            slot.logged = None
        if (
            session is not None
            and session.makes_copies
            and session.env == env
            and session.logged is slot.logged
        ):
            roster.link(session.seating.ids)
            return session
        runners = max([0, *(roster.parts[name].config.num_env_runners for name in roster.trained)])
        return _on_runners(roster, env, runners) if runners else _on_local_envs(roster, env)


def refuse_busy(roster: Roster) -> None:
    if (session := slot_of(roster).session) is not None and session.is_running:
        raise HookRLError("This policy is already being trained, so train cannot be called now.")


def refuse_own_steps(parts: Parts) -> None:
    if parts.needs_dataset:
        raise HookRLError(
            f"{parts.provenance.algorithm} learns from logged steps. Pass a dataset in place of "
            "the environment, or --dataset."
        )


def placed(roster: Roster) -> contextlib.AbstractContextManager[None]:
    """A team has one program, which XLA cannot compile for variables on several devices."""
    for parts in roster.parts.values():
        parts.idle().learner.shards.devices()  # Fails now if there are too few.
    by_name = {name: parts.device for name, parts in roster.parts.items()}
    if len(set(by_name.values())) > 1:
        roster.first.warn_once(
            f"The team's policies are on different devices, {by_name}, so training is slow. Give "
            "them the same device."
        )
    return placed_on(roster.first.device)


def _on_local_envs(roster: Roster, env: Any) -> Session:
    with first_copy(env, roster.first.codecs.observation_space, in_graph=True) as first:
        learners = roster.learners(shares := roster.seat(first), first.env)
        configs = [parts.config for parts in learners.values()]
        envs = open_training_envs(first, configs, next(iter(learners.values())).codecs.statistics)
    copies, host = training_copies(first, configs), envs if isinstance(envs, HostEnvs) else None
    with closed_on_failure(host):
        _warn_of_more_copies(learners, copies)
        seating, loop = _loop_for(roster, first, shares, copies)
        session = slot_of(roster).session
        # A program that calls Python can step any other environments as well.
        minds = bool(host and host.may_mind_thread())
        serves = session and session.feed.calls_python and session.feed.may_mind_thread >= minds
        serves = serves and session and session.logged is slot_of(roster).logged
        if not (session and session.loop is loop and host and serves):
            stored = [group.step_specs for group in loop.groups]
            feed = wiring.env_feed_for(roster.members(shares), seating, loop, stored, envs)
            feed.overlaps, feed.may_mind_thread = overlaps(configs), minds
            session = begin_session(roster, seating, loop, feed)
    if host and isinstance(session.feed, EnvFeed):
        session.feed.attach(host)
    session.env = env if host is None or host.owned else None
    return session


def _warn_of_more_copies(learners: Mapping[str, Parts], copies: int) -> None:
    for name, parts in learners.items():
        if (own := parts.config.num_envs) < min(
            copies, max(x.config.num_envs for x in learners.values())
        ):
            parts.warn_once(
                f"The policy {name!r} has num_envs={own}, and its team runs {copies} copies, so it "
                f"makes fewer updates for each step than it would alone. Give it num_envs={copies} "
                "and, if it has a replay buffer, raise its updates_per_iteration in proportion."
            )


def _on_runners(roster: Roster, env: Any, runners: int) -> Session:
    overlaps([roster.parts[name].config for name in roster.trained])  # It refuses runners.
    started, pool = time.perf_counter(), RunnerPool(RunnerRecipe(roster, env), runners)
    with closed_on_failure(pool):
        first, copies = pool.ask_all("describe")
        _warn_of_more_copies(roster.learners(shares := roster.seat(first), first.env), copies)
        seating, loop = _loop_for(roster, first, shares, runners * copies)
        feed = RunnerFeed(roster.members(shares), seating, loop, pool)
        session = begin_session(roster, seating, loop, feed, runners)
    session.env, session.program.compile_seconds = env, time.perf_counter() - started
    return session


def _loop_for(
    roster: Roster, first: FirstCopy, shares: Shares, copies: int
) -> tuple[Seating, Loop]:
    """The last session's loop if it has the same lanes. Else a new one, which gets its replay."""
    seating = Seating(shares, first.agents.ids, copies, first.agents.turn_based)
    earlier, members = slot_of(roster).session, roster.members(shares)
    if earlier and earlier.seating == seating and not earlier.feed.has_own_loop:
        return seating, earlier.loop
    clock = wiring.clock_for(members, seating, earlier.timestep if earlier else 0)
    return seating, wiring.loop_for(members, roster.trained, seating, clock)


def _on_dataset(roster: Roster, dataset: Dataset) -> Session:
    session = slot_of(roster).session
    earlier = session.feed if session and isinstance(session.feed, DatasetFeed) else None
    in_parts = earlier.logged.fingerprint if isinstance(earlier, PartsFeed) else None
    if session and isinstance(dataset, LargeTable) and dataset.fingerprint == in_parts:
        return session
    feed = dataset_feed(roster, dataset, earlier.logged if earlier else None)
    if session and earlier and earlier.logged is feed.logged:
        return session
    return begin_session(roster, feed.logged.seating, feed.logged.loop, feed)


def begin_session(
    roster: Roster, seating: Seating, loop: Loop, feed: Feed, runners: int = 1
) -> Session:
    """Unless it is on a dataset, its learners replay the roster's logs too."""
    members, slot = roster.members(seating.ids), slot_of(roster)
    logged = None if isinstance(feed, DatasetFeed) else slot.logged
    for (name, parts), group in zip(members.items(), loop.groups, strict=True):
        if isinstance(group, Group):
            fraction = parts.config.get("demonstration_fraction", 0)
            group.logs = logged.share_of(name, group, seating, fraction) if logged else None
    with placed(roster):
        program = wiring.program_for(members, loop, feed)
    activities = [parts.activity for parts in members.values()]
    session = Session(loop, feed, program, activities, seating, runners)
    session.logged = logged
    return slot.begin(session)
