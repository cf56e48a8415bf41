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
from hookrl.core.training.opening import open_training_envs, tensor_env_for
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
        """Whether its environment came from an id, a factory or a `TensorEnv`."""
        return self.env is not None

    def lend(self, envs: HostEnvs) -> None:
        """Note that `envs` are about to be reset, in case they are the session's own."""
        if set(map(id, envs.roots)) & set(map(id, self.feed.link.roots)):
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
    tensor_env = tensor_env_for(engine, env)
    envs = None if tensor_env else open_training_envs(engine, env)
    count = envs.num_envs if envs else engine.config.num_envs
    loop = _loop_for(engine, session, count)
    if session is None or session.loop is not loop or not (envs and session.feed.link.calls_python):
        if session is not None:
            session.feed.close()
        session = policy._training = Session(engine, loop, EnvFeed(engine, loop, tensor_env))
    if envs:
        session.feed.attach(envs)
    session.env = env if envs is None or envs.owned else None
    return session


def _loop_for(engine: Engine, earlier: Session | None, num_envs: int) -> Loop:
    if earlier is not None and earlier.loop.num_envs == num_envs:
        return earlier.loop
    source = engine.algorithm.source(engine.config, num_envs, engine.sequence_length)
    if earlier is not None and source._replayed:
        message = "Replay starts empty, as the number of environments has changed."
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return Loop(engine, source)
