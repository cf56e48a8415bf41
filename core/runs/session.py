"""What a policy keeps between calls of `train`, and how that is opened for what it was given."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hookrl.core.base.errors import ConfigError, DataError, HookRLError, PolicyInUseError, warn
from hookrl.core.batch.schema import CLOCK
from hookrl.core.datasets.columns import MOMENT, add_clocks, fingerprint_of, read_steps
from hookrl.core.datasets.dataset import Dataset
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
from hookrl.core.loop.feeds import DatasetFeed, EnvFeed, Feed, store_dataset
from hookrl.core.loop.group import Episode, Group
from hookrl.core.loop.loop import Loop
from hookrl.core.loop.program import Program
from hookrl.core.loop.schedule import Clock
from hookrl.core.ops.devices import placed_on
from hookrl.core.parts.parts import Activity, Parts
from hookrl.core.replay.sources import Replay
from hookrl.core.runners.feed import RunnerFeed
from hookrl.core.runners.pool import RunnerPool
from hookrl.core.runners.runner import RunnerRecipe
from hookrl.core.runs.scores import InfoMeans, Scores
from hookrl.core.spaces.agents import need_names
from hookrl.core.teams.roster import Roster
from hookrl.core.xla.programs import make_room

# Updates can't be interrupted inside a program, so each call of it aims at this long.
_CHUNK_SECONDS = 0.25
# Or at this many times what a call costs that does nothing, if that is longer.
_TIMES_FIXED_COST = 10
Shares = dict[str, tuple[Any, ...]]


class Session:
    """A loop with its feed and its program.

    Attributes:
        groups: the loop's groups, by the names of their policies.
        copies: how many copies of the environment there are.
        env: what its environments were made from, if new copies can be made from that.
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
            started, updates = time.perf_counter(), self._updates()
            self._note_fused(self.program.mode == "fused")
            try:
                self.program.run(min(until, timestep + self._loggable_steps), self._max_updates)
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
            episodes[name] = group.episodes.take(self.seating.ids[name], infos)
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
        is_new: whether it has not been trained in this process.
        players: the latest few that have played it, so that they needn't be traced again.
    """

    session: Session | None = None
    checkpoint_id: str | None = None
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
        if self.session is not None:
            self.session.feed.close()
        self.session, self.is_new = session, False
        return session


def slot_of(roster: Roster) -> Slot:
    roster.keeper.slot = roster.keeper.slot or Slot()
    return roster.keeper.slot


def open_session(roster: Roster, env: Any) -> Session:
    """The session for `env`. Open episodes go on only in environments that it owns."""
    make_room()  # A program that has been freed is compiled again as it runs.
    session = slot_of(roster).session
    if session is not None and session.is_running:
        raise HookRLError("This policy is already being trained, so train cannot be called now.")
    with _placed(roster):
        if isinstance(env, Dataset):
            return _on_dataset(roster, env)
        for parts in (roster.parts[name] for name in roster.trained):
            if parts.algorithm.needs_dataset:
                raise HookRLError(
                    f"{parts.provenance.algorithm} learns from logged steps. Pass a dataset in "
                    "place of the environment, or --dataset."
                )
        if session is not None and session.makes_copies and session.env == env:
            roster.link(session.seating.ids)
            return session
        runners = max([0, *(roster.parts[name].config.num_env_runners for name in roster.trained)])
        return _on_runners(roster, env, runners) if runners else _on_local_envs(roster, env)


def _placed(roster: Roster) -> contextlib.AbstractContextManager[None]:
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


def _learners(roster: Roster, shares: Shares, given: object) -> dict[str, Parts]:
    """The policies that learn and have agents. `given` is what those agents come from."""
    if not shares.keys() & set(roster.trained):
        raise ConfigError("No agent has a policy that is among policies_to_train.")
    for name, parts in roster.parts.items():
        if name in roster.trained and name not in shares:
            parts.warn_once(f"No agent is mapped to {name!r}, so it is not trained.")
        elif name in shares and parts.reads_agents:
            reason = f"The policy's hooks read the agents {list(parts.agents or ())}, so it"
            need_names(shares[name], reason, given)
    roster.link(shares)
    return {name: roster.parts[name] for name in shares if name in roster.trained}


def _members(roster: Roster, shares: Shares) -> dict[str, Parts]:
    return {name: roster.parts[name] for name in shares}


def _on_local_envs(roster: Roster, env: Any) -> Session:
    with first_copy(env, roster.first.codecs.observation_space, in_graph=True) as first:
        learners = _learners(roster, shares := roster.seat(first), first.env)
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
        if not (session and session.loop is loop and host and serves):
            stored = [group.step_specs for group in loop.groups]
            feed = wiring.env_feed_for(_members(roster, shares), seating, loop, stored, envs)
            feed.overlaps, feed.may_mind_thread = overlaps(configs), minds
            session = _begin(roster, seating, loop, feed)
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
        _warn_of_more_copies(_learners(roster, shares := roster.seat(first), first.env), copies)
        seating, loop = _loop_for(roster, first, shares, runners * copies)
        feed = RunnerFeed(_members(roster, shares), seating, loop, pool)
        session = _begin(roster, seating, loop, feed, runners)
    session.env, session.program.compile_seconds = env, time.perf_counter() - started
    return session


def _loop_for(
    roster: Roster, first: FirstCopy, shares: Shares, copies: int
) -> tuple[Seating, Loop]:
    """The last session's loop if it has the same lanes. Else a new one, which gets its replay."""
    seating = Seating(shares, first.agents.ids, copies, first.agents.turn_based)
    earlier, members = slot_of(roster).session, _members(roster, shares)
    if earlier and earlier.seating == seating and not isinstance(earlier.feed, DatasetFeed):
        return seating, earlier.loop
    clock = wiring.clock_for(members, seating, earlier.timestep if earlier else 0)
    return seating, wiring.loop_for(members, roster.trained, seating, clock)


def _on_dataset(roster: Roster, dataset: Dataset) -> Session:
    by_agent = dataset.by_agent()
    shares = roster.share_out(tuple(by_agent), "this dataset")
    members, seating = _members(roster, shares), _dataset_seating(roster, shares)
    readers, steps = wiring.readers_among(members, roster.trained, seating), {}
    for name, parts in members.items():
        lent, learns = wiring.lent_columns(parts, readers), name in roster.trained
        names = {*wiring.stored_schema(parts, learns).stored_specs(lent), *MOMENT} - {CLOCK}
        for agent in shares[name] if learns or lent else ():
            if parts.reads_agents and agent not in (parts.agents or ()):
                raise DataError(f"The dataset has {agent!r}, which is none of policy.agents.")
            steps[agent] = read_steps(parts, by_agent[agent], names if lent else None, agent)
    if readers:
        told = [dataset.agents, *(parts.agents for parts in members.values())]
        add_clocks(steps, turn_based=any(agents.turn_based for agents in told if agents))
    lanes = [[steps[agent] for agent in ids if agent in steps] for ids in shares.values()]
    fingerprint, session = fingerprint_of(lanes), slot_of(roster).session
    if (
        session
        and session.seating == seating
        and getattr(session.feed, "fingerprint", "") == fingerprint
    ):
        return session
    loop = _dataset_loop(roster, seating, max(len(own["t"]) for own in steps.values()))
    feed = DatasetFeed(loop, fingerprint)
    store_dataset(loop, lanes, any(x.config.execution == "eager" for x in members.values()))
    feed.raise_fault()
    return _begin(roster, seating, loop, feed)


def open_empty_dataset_session(
    roster: Roster, shares: Shares, fingerprint: str, rows: int
) -> Session:
    """A session with room for a dataset's steps, which the caller then puts into its stores."""
    with _placed(roster):
        seating = _dataset_seating(roster, shares)
        loop = _dataset_loop(roster, seating, rows)
        return _begin(roster, seating, loop, DatasetFeed(loop, fingerprint))


def _dataset_seating(roster: Roster, shares: Shares) -> Seating:
    for parts in _learners(roster, shares, "this dataset").values():
        if not issubclass(parts.algorithm.source, Replay):
            raise HookRLError(
                f"{parts.provenance.algorithm} learns from its own latest steps, so it cannot "
                "train on a dataset. Use an algorithm with replay."
            )
    return Seating(shares, tuple(agent for ids in shares.values() for agent in ids))


def _dataset_loop(roster: Roster, seating: Seating, rows: int) -> Loop:
    """Each learner counts one step for each update, so the first one's count is the run's."""
    members = _members(roster, seating.ids)
    first = next(parts for name, parts in members.items() if name in roster.trained)
    clock = Clock(first.counters.timestep, [parts.faults for parts in members.values()])
    return wiring.loop_for(members, roster.trained, seating, clock, rows)


def _begin(roster: Roster, seating: Seating, loop: Loop, feed: Feed, runners: int = 1) -> Session:
    members = _members(roster, seating.ids)
    program = wiring.program_for(members, loop, feed)
    activities = [parts.activity for parts in members.values()]
    return slot_of(roster).begin(Session(loop, feed, program, activities, seating, runners))
