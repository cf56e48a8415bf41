"""What a policy keeps between calls of `train`: its stored steps, environments and program."""

import collections
import time
import warnings
from collections.abc import Callable
from typing import Any

from hookrl.core.base.errors import HookRLError
from hookrl.core.graph.engine import Engine
from hookrl.core.training.drivers import Driver
from hookrl.core.training.feeds import EnvFeed
from hookrl.core.training.host_envs import HostEnvs
from hookrl.core.training.loop import Loop
from hookrl.core.training.opening import open_training_envs
from hookrl.core.training.tallies import Episode

# Updates can't be interrupted inside a program, so each call of it aims at this long.
_CHUNK_SECONDS = 0.25
_RECENT_EPISODES = 100


class Session:
    """A loop with its feed and its driver."""

    def __init__(self, engine: Engine, loop: Loop, feed: EnvFeed) -> None:
        self._engine, self.loop, self.feed = engine, loop, feed
        self.driver = Driver(engine, loop, feed)
        self.env: Any = None
        self.is_running = False
        self.episode_count = 0
        self.recent: collections.deque[tuple[float, int]] = collections.deque(
            maxlen=_RECENT_EPISODES
        )
        self._max_updates = 8

    @property
    def makes_copies(self) -> bool:
        """Whether its environment came from an id or a factory."""
        return self.env is not None

    def lend(self, envs: HostEnvs) -> None:
        """Note that `envs` are about to be reset, in case they are the session's own."""
        if set(map(id, envs.roots)) & set(map(id, self.feed.link.envs.roots)):
            if self.is_running:
                raise HookRLError("Evaluation during training needs an environment of its own.")
            self.feed.needs_reset, envs.owned = True, False

    def advance(
        self, until: int, should_stop: Callable[[], bool], between: Callable[[], None]
    ) -> list[Episode]:
        """Train up to a timestep, with the updates that are then due. Returns finished episodes."""
        engine, loop = self._engine, self.loop
        episodes: list[Episode] = []
        timestep = int(engine.timestep)
        # At least every other step of an environment is a real one.
        loggable = (loop.episodes.ticks // 2 - 1) * loop.num_envs
        while (timestep < until or not loop.between_steps) and not should_stop():
            started, updates = time.perf_counter(), int(engine.num_grad_updates)
            self.driver.run(min(until, timestep + loggable), self._max_updates)
            timestep = int(engine.timestep)
            self._pace(int(engine.num_grad_updates) - updates, time.perf_counter() - started)
            ended = loop.episodes.take()
            self.episode_count += len(ended)
            self.recent.extend((episode.episode_return, episode.length) for episode in ended)
            episodes += ended
            self._raise_fault(timestep)
            between()
        return episodes

    def _pace(self, updates: int, seconds: float) -> None:
        if updates:
            fitting = int(updates * _CHUNK_SECONDS / seconds)
            self._max_updates = max(1, min(fitting, 16 * self._max_updates))

    def _raise_fault(self, timestep: int) -> None:
        faults = self._engine.runtime.faults
        if code := int(faults.code):
            error = self.feed.failure()
            if error is not None:
                faults.code.assign(0)
                raise error
            faults.raise_for(code, f"At step {timestep + 1}: ")


def open_session(policy: Any, env: Any) -> Session:
    """The policy's session for `env`. Open episodes go on only in environments that it owns."""
    engine: Engine = policy._idle()
    session: Session | None = policy._training
    if session is not None and session.is_running:
        raise HookRLError("This policy is already being trained, so train cannot be called now.")
    if session is not None and session.makes_copies and session.env == env:
        return session
    envs = open_training_envs(engine, env)
    if session is None or session.loop.num_envs != envs.num_envs:
        source = engine.algorithm.source(engine.config, envs.num_envs, engine.sequence_length)
        loop = Loop(engine, source)
        if session is not None:
            session.feed.close()
            if source._replayed:
                message = "Replay starts empty, as the number of environments has changed."
                warnings.warn(message, RuntimeWarning, stacklevel=3)
        session = policy._training = Session(engine, loop, EnvFeed(engine, loop))
    session.feed.attach(envs)
    session.env = env if envs.owned else None
    return session
