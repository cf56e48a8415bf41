"""The pieces of training, and the one schedule that orders them.

All state is in variables, so the schedule can stop between any two pieces and go on later, and
what it computes does not depend on where it stopped.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from hookrl.core.agent.engine import Engine
from hookrl.core.agent.learner import Update
from hookrl.core.base.errors import ConfigError
from hookrl.core.batch.sample_batch import SampleBatch
from hookrl.core.loop.tallies import EpisodeLog, StatSums
from hookrl.core.ops.nests import reshape_head
from hookrl.core.replay.batch_reader import BatchReader
from hookrl.core.replay.sources import Selection, Source
from hookrl.core.replay.store import Store
from hookrl.core.xla.control_flow import repeat, when

# An iteration's phases. Each piece returns the phase that is due next, or HALT.
COLLECT, BEGIN, UPDATE, END, HALT = range(5)

Piece = Callable[[], tf.Tensor]
Compile = Callable[[Callable[..., Any]], Callable[..., Any]]


def run_schedule(due: tf.Tensor, pieces: Sequence[Piece]) -> tf.Tensor:
    """Call whichever piece is due until none is: in Python, or as loops of a graph."""

    def iteration(due: Any) -> Any:
        for phase, piece in enumerate(pieces):
            due = repeat(lambda due, phase=phase: due == phase, lambda _, run=piece: run(), due)
        return due

    return repeat(lambda due: due != HALT, iteration, due)


class Loop:
    """Stores the steps that it is given, and learns from them.

    Unless it `collects`, it is given all its steps beforehand, and its fragments are empty.
    """

    def __init__(self, engine: Engine, source: Source, collects: bool = True) -> None:
        self._engine, self.source = engine, source
        self.num_envs = num_envs = source.num_envs
        self.fragment_length: int = engine.config.rollout_fragment_length * collects
        engine.check_divides(source.batch_size, source.sequence_length, source._batch_key)
        if source.burn_in and "state_in" not in engine.schema.decided:
            raise ConfigError("replay_buffer_config.replay_burn_in needs a recurrent model.")
        history = source.burn_in + max(0, self.fragment_length - source.capacity)
        self.store = Store(
            engine.schema,
            num_envs,
            source.capacity,
            history,
            source._capacity_key,
            source._replayed and collects,
        )
        self._reader = BatchReader(self.store, engine.schema, engine.config.gamma)
        self.episodes, self.stats = EpisodeLog(engine, num_envs), StatSums(engine.findings.stats)
        # `position` counts the steps of the fragment, and then the updates that follow it.
        self._phase, self.position, self._last_iteration, self._until, self._updates_left = (
            tf.Variable(0, trainable=False, dtype=tf.int64) for _ in range(5)
        )
        self._last_iteration.assign(engine.timestep)
        clock = {"phase": self._phase, "position": self.position, "last": self._last_iteration}
        groups = {
            "clock": clock,
            "store": self.store.variables,
            "source": source.variables,
            "episodes": self.episodes.variables,
            "stats": self.stats.variables,
        }
        self.variables = {f"{g}/{n}": v for g, group in groups.items() for n, v in group.items()}

    @property
    def between_steps(self) -> bool:
        """Whether no update is owed for the steps so far."""
        return int(self._phase) == COLLECT

    def start(self, until: tf.Tensor, max_updates: tf.Tensor) -> tf.Tensor:
        """Allow steps up to the timestep `until`, and that many updates."""
        self._until.assign(until)
        self._updates_left.assign(max_updates)
        return self._due()

    def pieces(self, compiled: Compile, compiled_learner: Compile) -> list[Piece]:
        """The phases that follow COLLECT."""
        sample, learn = compiled(self.sample), compiled_learner(self.learn)
        return [compiled(self.begin), lambda: learn(*sample()), compiled(self.end)]

    def cut_episodes(self, which: tf.Tensor) -> None:
        self.store.cut_episodes(which)

    def _due(self) -> tf.Tensor:
        engine, phase = self._engine, self._phase.read_value()
        allowed = (self._updates_left > 0) & (engine.runtime.faults.code.read_value() == 0)
        allowed &= (phase != COLLECT) | (engine.timestep < self._until)
        return tf.where(allowed, phase, HALT)

    def _advance(self, finished: Any, phase: int, following: Any) -> tf.Tensor:
        self._phase.assign(tf.where(finished, tf.cast(following, tf.int64), phase))
        self.position.assign(tf.where(finished, tf.zeros([], tf.int64), self.position))
        return self._due()

    def record(self, step: dict[str, Any], live: tf.Tensor, stop: Any = False) -> tf.Tensor:
        """The second half of the phase COLLECT: take in one step of the `live` environments."""
        engine = self._engine
        engine.timestep.assign_add(tf.reduce_sum(tf.cast(live, tf.int64)))
        self.keep(step, live)
        self._updates_left.assign(tf.where(stop, tf.zeros([], tf.int64), self._updates_left))
        taken = tf.cast(engine.runtime.faults.code.read_value() == 0, tf.int64)
        finished = self.position.assign_add(taken) >= self.fragment_length
        return self._advance(finished, COLLECT, BEGIN)

    def keep(self, step: dict[str, Any], live: tf.Tensor) -> None:
        self.store.add(step, live)
        self.source.added(self.store.span(), live)
        if "obs" in step:
            self._engine.observation_filter.observe(step["obs"], live)
        self.episodes.add(step, live)

    def tick(self) -> tf.Tensor:
        """The whole phase COLLECT, where there is nothing to collect."""
        self._engine.timestep.assign_add(1)
        return self._advance(True, COLLECT, BEGIN)

    def begin(self) -> tf.Tensor:
        engine = self._engine
        engine.reward_filter.commit()
        self.postprocess(self.fragment_length)
        self.source.begin(engine.runtime.stream("source/begin", engine.timestep))
        warm = tf.reduce_sum(self.store.count) > self.source.learning_starts
        return self._advance(True, BEGIN, tf.where(warm, UPDATE, END))

    def postprocess(self, length: int) -> None:
        """Run the hooks on each environment's last steps, and store the columns that they set."""
        engine = self._engine
        if not (length and engine.hooks.implementations("postprocess_trajectory")):
            return
        starts = self.store.count - length
        times = tf.range(length, dtype=tf.int64)[:, None] + starts
        # An environment that lost steps to autoresets is filled up with its earlier ones.
        fresh = times >= self.store.span().fresh
        fragment = self._reader.fragment(engine.schema.fragment_reads, starts, length, fresh)
        fragment = engine.learner.postprocess(fragment)
        columns = {name: fragment._columns[name] for name in engine.schema.postprocessed}
        envs = tf.broadcast_to(tf.range(self.num_envs, dtype=tf.int64), times.shape)
        rows = reshape_head((times, envs, columns, fresh), 2, [length * self.num_envs])
        self.store.add_postprocessed(*rows)

    def sample(self) -> tuple[Selection, dict[str, Any]]:
        """The first half of the phase UPDATE: a minibatch's place in the store, and its columns."""
        engine, source, span = self._engine, self.source, self.store.span()
        seed = engine.runtime.stream("source/select", engine.num_grad_updates)
        selection = source.select(span, self.position.read_value(), engine.timestep, seed)
        return selection, self._reader.minibatch(
            selection, source.n_step, source.burn_in, engine.reward_filter
        )

    def learn(self, selection: Selection, columns: dict[str, Any]) -> tf.Tensor:
        engine, source, batch = self._engine, self.source, SampleBatch(columns)
        batch._sequence_length = selection.valid.shape[1]
        done = {"rewards", *engine.schema.postprocessed}
        update = engine.learner.update(engine.normalize(batch, done))
        source.learned(self.store.span(), selection, _of_sampled_rows(update, selection))
        self.stats.add(update)
        if engine.learner.targets and engine.config.target_network_update_freq == 0:
            self._follow_targets()
        self._updates_left.assign_sub(1)
        finished = self.position.assign_add(1) >= source.updates
        return self._advance(finished | update.outputs.get("stop_iteration", False), UPDATE, END)

    def _follow_targets(self) -> None:
        """Targets wait for the algorithm's slowest objective, as TD3's do for its actor."""
        engine, learner = self._engine, self._engine.learner
        every = max(each.every for each in learner.objectives if each.owner is engine.algorithm)
        if every == 1:
            learner.update_targets(engine.config.tau)
        else:
            due = engine.num_grad_updates % every == 0
            when(due, lambda: learner.update_targets(engine.config.tau))

    def end(self) -> tf.Tensor:
        engine = self._engine
        engine.observation_filter.commit()
        self.store.end_fragment()
        if engine.learner.targets and (period := engine.config.target_network_update_freq):
            due = engine.timestep // period > self._last_iteration // period
            when(due, lambda: engine.learner.update_targets(engine.config.tau))
        self._last_iteration.assign(engine.timestep)
        return self._advance(True, END, COLLECT)


def _of_sampled_rows(update: Update, selection: Selection) -> dict[str, Any]:
    """The update's outputs, without the errors of rows that `prepare_batch` has appended."""
    errors: Any = update.outputs.get("td_error")
    sampled = selection.valid.shape.num_elements()
    if update.rows > sampled and tf.is_tensor(errors) and errors.shape[:1] == [update.rows]:
        return {**update.outputs, "td_error": errors[:sampled]}
    return update.outputs
