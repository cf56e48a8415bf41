"""What a policy keeps between calls of `train`: its stored steps, environments and program."""

import collections
import time
from collections.abc import Callable
from typing import Any

from hookrl.core.agent.engine import Engine
from hookrl.core.base.errors import HookRLError
from hookrl.core.envs.host_envs import HostEnvs
from hookrl.core.loop.feeds import EnvFeed, Feed
from hookrl.core.loop.loop import Loop
from hookrl.core.loop.program import Driver
from hookrl.core.loop.tallies import Episode

# Updates can't be interrupted inside a program, so each call of it aims at this long.
_CHUNK_SECONDS = 0.25
_RECENT_EPISODES = 100


class Session:
    """A loop with its feed and its driver. `env` is set if new copies can be made from it."""

    def __init__(self, engine: Engine, loop: Loop, feed: Feed) -> None:
        self._engine, self.loop, self.feed = engine, loop, feed
        self.driver = Driver(engine, loop, feed)
        self.env: Any = None
        self.is_running = False
        self.has_updated = False
        self.episode_count = 0
        self.recent: collections.deque[tuple[float, int]] = collections.deque(
            maxlen=_RECENT_EPISODES
        )
        self._max_updates = 8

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
        engine, loop = self._engine, self.loop
        episodes: list[Episode] = []
        timestep = int(engine.timestep)
        # At least every other step of an environment is a real one, and one runner may act alone.
        live = loop.num_envs // max(1, engine.config.num_env_runners)
        loggable = (loop.episodes.ticks // 2 - 1) * max(1, live)
        while (timestep < until or not loop.between_steps) and not should_stop():
            started, updates = time.perf_counter(), int(engine.num_grad_updates)
            try:
                self.driver.run(min(until, timestep + loggable), self._max_updates)
            finally:
                ended = loop.episodes.take()
                self.episode_count += len(ended)
                self.recent.extend((episode.episode_return, episode.length) for episode in ended)
            episodes += ended
            timestep = int(engine.timestep)
            self._pace(int(engine.num_grad_updates) - updates, time.perf_counter() - started)
            self.feed.raise_fault()
            if timestep < until:  # Else its report comes first.
                between()
        return episodes

    def _pace(self, updates: int, seconds: float) -> None:
        if updates:
            self.has_updated = True
            fitting = int(updates * _CHUNK_SECONDS / seconds)
            self._max_updates = max(1, min(fitting, 16 * self._max_updates))
