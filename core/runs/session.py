"""What a policy keeps between calls of `train`: its stored steps, environments and program."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

from hookrl.core.base.errors import HookRLError, PolicyInUseError, warn
from hookrl.core.envs.host_envs import HostEnvs
from hookrl.core.loop.carrying import carry_replay, check_carrying, replays
from hookrl.core.loop.feeds.dataset_feed import DatasetFeed
from hookrl.core.loop.feeds.env_feed import EnvFeed
from hookrl.core.loop.feeds.feed import Feed
from hookrl.core.loop.group import Group
from hookrl.core.loop.loop import Loop
from hookrl.core.loop.program import Program
from hookrl.core.loop.tallies import Episode
from hookrl.core.policy.internals import Activity
from hookrl.core.runs.reporting.info_means import InfoMeans
from hookrl.core.runs.reporting.scores import Scores
from hookrl.core.teams.roster import ALONE, Roster, Seating

# Updates can't be interrupted inside a program, so each call of it aims at this long.
_CHUNK_SECONDS = 0.25
# Or at this many times what a call costs that does nothing, if that is longer.
_TIMES_FIXED_COST = 10


class Session:
    """A loop with its feed and its program.

    Attributes:
        seating: each policy's agents, or `None` if there is one agent, as in gymnasium.
        groups: the loop's groups, by the names of their policies.
        copies: how many copies of the environment there are.
        env: what its environments were made from, if new copies can be made from that.
        updated: the names of the policies that have made an update.
    """

    def __init__(
        self,
        loop: Loop,
        feed: Feed,
        program: Program,
        activities: Sequence[Activity],
        runners: int = 0,
        seating: Seating | None = None,
    ) -> None:
        self.loop, self.feed, self.program, self._activities = loop, feed, program, activities
        self.seating = seating
        self.groups = dict(zip(seating or [ALONE], loop.groups, strict=True))
        self.copies = loop.clock.copies or loop.groups[0].num_lanes
        self.scores = Scores([x for ids in seating.values() for x in ids] if seating else [None])
        self.info_means = InfoMeans()
        self.env: Any = None
        self.is_running = False
        self.updated: set[str] = set()
        self._max_updates = 8
        self._fixed_cost: float | None = None
        # At least every other step of a lane is a real one, and one runner may act alone.
        live_copies = max(1, self.copies // max(1, runners))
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
        envs = self.feed.envs if isinstance(self.feed, EnvFeed) else None
        return envs and envs.example

    def lend(self, envs: HostEnvs) -> None:
        """Note that `envs` are about to be reset, in case they are the session's own."""
        feed = self.feed
        if not (isinstance(feed, EnvFeed) and feed.envs):
            return
        if set(map(id, envs.roots)) & set(map(id, feed.envs.roots)):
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
        for place, (name, group) in enumerate(self.groups.items()):
            agents = self.seating[name] if self.seating else ()
            episodes[name] = group.episodes.take(agents, self.feed.final_infos(place).take)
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
    """What `train` keeps in a policy or a team.

    Attributes:
        checkpoint_id: that of the last one written.
        replays: by policy, the group with its steps from environments. It outlasts a session in
            which that policy learns from a dataset, or has no agent.
    """

    session: Session | None = None
    checkpoint_id: str | None = None
    replays: dict[str, Group] = dataclasses.field(default_factory=dict)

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
        self.session = session
        return session


def slot_of(roster: Roster) -> Slot:
    roster.keeper.slot = roster.keeper.slot or Slot()
    return roster.keeper.slot
