"""What a policy keeps between calls of `train`: its stored steps, environments and program."""

import collections
import dataclasses
import time
from collections.abc import Callable
from typing import Any

from hookrl.core.base.errors import HookRLError
from hookrl.core.envs.host_envs import HostEnvs
from hookrl.core.loop.env_feed import EnvFeed
from hookrl.core.loop.feed import Feed
from hookrl.core.loop.loop import Loop
from hookrl.core.loop.program import Program
from hookrl.core.loop.tallies import Episode
from hookrl.core.policy.internals import Activity
from hookrl.core.policy.policy import Policy, internals_of

# Updates can't be interrupted inside a program, so each call of it aims at this long.
_CHUNK_SECONDS = 0.25
_RECENT_EPISODES = 100


class Session:
    """A loop with its feed and its program.

    Attributes:
        group: the loop's one group.
        env: what its environments were made from, if new copies can be made from that.
        recent: the returns and lengths of the latest episodes.
    """

    def __init__(
        self, loop: Loop, feed: Feed, program: Program, activity: Activity, runners: int
    ) -> None:
        self.loop, self.feed, self.program, self._activity = loop, feed, program, activity
        (self.group,) = loop.groups
        self.env: Any = None
        self.is_running = False
        self.has_updated = False
        self.episode_count = 0
        self.recent: collections.deque[tuple[float, int]] = collections.deque(
            maxlen=_RECENT_EPISODES
        )
        self._max_updates = 8
        # At least every other step of a lane is a real one, and one runner may act alone.
        live_lanes = max(1, self.group.num_lanes // max(1, runners))
        self._loggable_steps = (self.group.episodes.ticks // 2 - 1) * live_lanes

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
    ) -> list[Episode]:
        """Train up to a timestep, with the updates that are then due. Returns finished episodes."""
        counters = self.group.counters
        episodes: list[Episode] = []
        timestep = int(counters.timestep)
        while (timestep < until or not self.loop.between_steps) and not should_stop():
            started, updates = time.perf_counter(), int(counters.num_grad_updates)
            self._activity.in_fused_program = self.program.mode == "fused"
            try:
                self.program.run(min(until, timestep + self._loggable_steps), self._max_updates)
            finally:
                self._activity.in_fused_program = False
                ended = self.group.episodes.take()
                self.episode_count += len(ended)
                self.recent.extend((episode.episode_return, episode.length) for episode in ended)
            episodes += ended
            timestep = int(counters.timestep)
            self._pace(int(counters.num_grad_updates) - updates, time.perf_counter() - started)
            self.feed.raise_fault()
            if timestep < until:  # Else its report comes first.
                between()
        return episodes

    def _pace(self, updates: int, seconds: float) -> None:
        if updates:
            self.has_updated = True
            fitting = int(updates * _CHUNK_SECONDS / seconds)
            self._max_updates = max(1, min(fitting, 16 * self._max_updates))


@dataclasses.dataclass
class Slot:
    """What `train` keeps in a policy. `checkpoint_id` is that of the last one that it wrote."""

    session: Session | None = None
    checkpoint_id: str | None = None


def slot_of(policy: Policy) -> Slot:
    internals = internals_of(policy)
    internals.slot = internals.slot or Slot()
    return internals.slot
