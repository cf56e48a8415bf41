"""One policy's share of training: the steps of its lanes, its updates, and the tallies of both."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from hookrl.core.batch.sample_batch import contents_of
from hookrl.core.batch.schema import BOOL, FLOAT, INT
from hookrl.core.envs.step_arrays import FinalInfos
from hookrl.core.loop.experience import Experience, Sampled
from hookrl.core.loop.schedule import COLLECT, Step
from hookrl.core.ops.run_time import run_time_number
from hookrl.core.ops.variables import prefixed, zero_variable
from hookrl.core.parts.learner import Learner, Update
from hookrl.core.parts.state import Counters, RandomStreams
from hookrl.core.parts.targets import Targets
from hookrl.core.replay.sources import Selection, Source
from hookrl.core.replay.store import Store
from hookrl.core.xla.compiling import Compiled
from hookrl.core.xla.control_flow import when
from hookrl.core.xla.faults import Faults

_LOG_ROWS, _MOST_TICKS = 131_072, 16_384
# An iteration's phases are COLLECT and these.
BEGIN, UPDATE, END = 1, 2, 3


@dataclasses.dataclass(frozen=True)
class Episode:
    """A finished training episode.

    Attributes:
        episode_return: the sum of the environment's own rewards.
        length: its steps.
        timestep: the policy's `global_timestep` when it ended.
        env_index: which copy of the environment it ran in.
        agent: whose episode it was, in a PettingZoo environment.
        info: the `info` of its last step. A `TensorEnv` has none.
    """

    episode_return: float
    length: int
    timestep: int
    env_index: int
    agent: Any = None
    info: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)


class EpisodeLog:
    """A row for each step of all lanes, of which it holds `ticks` between two `take`s.

    Where a step `may_be_lost` with its copy of the environment, the episode ends before it.

    Attributes:
        returns: each lane's sum of rewards in its open episode.
    """

    READS: ClassVar = {"t": INT, "rewards": FLOAT, "terminateds": BOOL, "truncateds": BOOL}

    def __init__(self, num_lanes: int, may_be_lost: bool = False) -> None:
        self._has_ended = zero_variable([num_lanes], tf.bool) if may_be_lost else None
        self.ticks = min(max(64, _LOG_ROWS // num_lanes), _MOST_TICKS)
        self.returns = zero_variable([num_lanes], tf.float64)
        self._log = zero_variable([self.ticks, num_lanes, 3], tf.float64)
        self._written = zero_variable([], tf.int64)

    def add(self, step: Step, timestep: tf.Tensor) -> None:
        columns, live = step
        earlier = tf.where(columns["t"] == 0, tf.zeros_like(self.returns), self.returns)
        total = earlier + tf.cast(columns["rewards"], tf.float64)
        total = self.returns.assign(tf.where(live, total, self.returns))
        ended = live & (columns["terminateds"] | columns["truncateds"])
        length = tf.cast(tf.where(ended, columns["t"] + 1, 0), tf.float64)
        if self._has_ended is not None:
            is_cut = _is_lost(step) & ~self._has_ended
            self._has_ended.assign(tf.where(live, ended, self._has_ended | is_cut))
            length = tf.where(is_cut, -tf.cast(columns["t"], tf.float64), length)
        time = tf.fill(length.shape, tf.cast(timestep, tf.float64))
        place = (self._written.assign_add(1) - 1) % self.ticks
        self._log.scatter_nd_update([[place]], tf.stack([total, length, time], 1)[None])

    def take(self, ids: Sequence[Any], infos: FinalInfos | None) -> list[Episode]:
        """`ids` has those of each copy's agents."""
        log = self._log.numpy()[: int(self._written)]
        self._written.assign(0)
        ticks, lanes = np.nonzero(log[:, :, 1])
        episodes = []
        for (total, length, time), lane in zip(
            log[ticks, lanes].tolist(), lanes.tolist(), strict=True
        ):
            copy, place = divmod(lane, len(ids))
            # A negative length marks an episode that was cut, and so has no last info.
            info = infos[lane].popleft() if length > 0 and infos and infos[lane] else {}
            episodes.append(Episode(total, abs(int(length)), int(time), copy, ids[place], info))
        return episodes


def _is_lost(step: Step) -> tf.Tensor:
    return ~step.live & step.columns["truncateds"]


def _cut_before_lost(store: Store, step: Step) -> None:
    when(tf.reduce_any(_is_lost(step)), lambda: store.cut_episodes(_is_lost(step)))


class StatSums:
    """The means of the learner's stats. A skipped update is counted and otherwise left out."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self._labels = [f"{kind}/{name}" for kind in ("sum", "missing") for name in names]
        self._labels += ["updates", "skipped"]
        self._sums = zero_variable([len(self._labels)], tf.float64)

    def are_empty(self) -> tf.Tensor:
        return self._sums.sparse_read(self._labels.index("updates")) == 0

    def add(self, update: Update) -> None:
        missing = [update.missing.get(name, False) for name in self.names]
        values = tf.where(missing, 0.0, [update.stats[name] for name in self.names])
        values = tf.concat([values, tf.cast(missing, tf.float32), [1.0]], 0)
        row = tf.concat([tf.where(update.skipped > 0, 0.0, values), [update.skipped]], 0)
        self._sums.assign_add(tf.cast(row, tf.float64))

    def take(self) -> dict[str, float]:
        totals, means = self.values(), {}
        self._sums.assign(np.zeros(self._sums.shape))
        for name in self.names:
            count = totals["updates"] - totals[f"missing/{name}"]
            means[name] = float(totals[f"sum/{name}"] / count if count else np.nan)
        return {**means, "skipped_updates": int(totals["skipped"])}

    def values(self) -> dict[str, Any]:
        """The sums so far, by name."""
        return dict(zip(self._labels, self._sums.numpy(), strict=True))

    def restore(self, values: Mapping[str, Any]) -> None:
        """A stat that is new has no mean in the report that is under way."""
        unknown = np.nan if values.get("updates") else 0.0
        sums = [values.get(x, unknown if x.startswith("sum/") else 0.0) for x in self._labels]
        self._sums.assign(np.array(sums, float))


class TargetUpdates:
    """Moves them after each update, or after iterations, as `target_network_update_freq` says.

    They wait for the algorithm's slowest objective, which steps once in `every` updates, as TD3's
    targets wait for its actor.
    """

    def __init__(self, targets: Targets, counters: Counters, config: Any, every: int = 1) -> None:
        self._targets, self._counters, self._config, self._every = targets, counters, config, every
        self.last_iteration = zero_variable([], tf.int64)
        self.last_iteration.assign(counters.timestep)

    def _move(self) -> None:
        self._targets.update(self._config.tau)

    def after_update(self) -> None:
        if not self._targets.pairs or self._config.target_network_update_freq:
            return
        if self._every == 1:
            self._move()
        else:
            when(self._counters.num_grad_updates % self._every == 0, self._move)

    def after_iteration(self) -> None:
        timestep = self._counters.timestep
        if self._targets.pairs and (period := self._config.target_network_update_freq):
            period = run_time_number(period, tf.int64)
            when(timestep // period > self.last_iteration // period, self._move)
        self.last_iteration.assign(timestep)


class LoggedShare(NamedTuple):
    """So many of a minibatch's sequences come from a dataset, after so many `others`."""

    experience: Experience
    sequences: int
    others: int


class Group:
    """Stores the steps that it is given, and learns from them. Each phase says which is next.

    Attributes:
        position: counts the steps of the fragment, and then the updates that follow it.
        step_specs: the columns that `keep` reads.
        logs: the dataset that gives a share of each minibatch, if there is one.
        rests: if there is such a variable, no updates are made while it is true.
    """

    def __init__(
        self,
        experience: Experience,
        learner: Learner,
        targets: TargetUpdates,
        counters: Counters,
        streams: RandomStreams,
        faults: Faults,
        stat_names: list[str],
        may_lose_steps: bool = False,
    ) -> None:
        self.experience, self.learner, self._targets = experience, learner, targets
        self.counters, self._streams, self._faults = counters, streams, faults
        self.num_lanes, self.store = experience.source.num_envs, experience.store
        self.episodes, self.stats = EpisodeLog(self.num_lanes, may_lose_steps), StatSums(stat_names)
        self._may_lose_steps = may_lose_steps
        self.logs: LoggedShare | None = None
        self.rests: tf.Variable | None = None
        self.phase = zero_variable([], tf.int64)
        self.position = zero_variable([], tf.int64)
        self._unkept = zero_variable([self.num_lanes], tf.int64)
        self.step_specs, self.store_step = self.store.specs, experience.keep
        self.variables = {
            "phase": self.phase,
            "position": self.position,
            "last_iteration": targets.last_iteration,
            "episode_returns": self.episodes.returns,
            **experience.variables,
        }

    def _advance(self, finished: Any, phase: int, following: Any) -> None:
        self.phase.assign(tf.where(finished, tf.cast(following, tf.int64), phase))
        self.position.assign(tf.where(finished, tf.zeros([], tf.int64), self.position))

    def count(self, step: Step) -> None:
        """The phase COLLECT. Each step must also be given to `keep` before the next phase."""
        taken = tf.cast(step.live, tf.int64)
        self.counters.timestep.assign_add(tf.reduce_sum(taken))
        if self.experience.may_wait:  # The busiest lane counts.
            in_fragment = self.store.fresh_steps() + self._unkept.assign_add(taken)
            self.position.assign(tf.reduce_max(in_fragment))
        else:
            self.position.assign_add(tf.cast(self._faults.are_none(), tf.int64))
        self._advance(self.position >= self.experience.fragment_length, COLLECT, BEGIN)

    def keep(self, step: Step, timestep: tf.Tensor) -> None:
        """Store a step, after whose count the policy was at `timestep`."""
        self.store_step(step)
        self.episodes.add(step, timestep)
        if self._may_lose_steps:
            _cut_before_lost(self.store, step)
        if self.experience.may_wait:
            self._unkept.assign_sub(tf.cast(step.live, tf.int64))

    def tick(self) -> None:
        """The phase COLLECT, where there is nothing to collect."""
        self.counters.timestep.assign_add(1)
        self._advance(True, COLLECT, BEGIN)

    def begin(self) -> None:
        experience = self.experience
        # XLA moves out of this phase's loop whatever the loop doesn't change. A whole rollout
        # would then be shuffled and postprocessed at every call, and not only when that is due.
        zero = self.phase - BEGIN
        timestep = self.counters.timestep + zero
        self.finish_steps(experience.fragment_length, zero)
        experience.source.begin(self._streams.seed("source/begin", timestep))
        for name, source in experience.own_sources.items():
            source.begin(self._streams.seed(f"source/begin/{name}", timestep))
        if self.logs:
            self.logs.experience.source.begin(self._streams.seed("source/begin/logs", timestep))
        learns = experience.is_warm() if self.rests is None else experience.is_warm() & ~self.rests
        self._advance(True, BEGIN, tf.where(learns, UPDATE, END))

    @property
    def postprocesses(self) -> bool:
        return self.learner.postprocesses

    def finish_steps(self, length: int, offset: Any = 0) -> None:
        """Ready the last steps of each lane for learning. Their times are moved by `offset`."""
        if self.experience.scale is not None:
            self.experience.scale.start(anew=self.counters.num_grad_updates == 0)
        if length and self.postprocesses:
            self.experience.postprocess(length, offset, self.learner.postprocess)

    def finish_fragment_now(self) -> None:
        """From outside the schedule."""
        Compiled(lambda: self.finish_steps(self.experience.fragment_length), False, jit=False)()

    def sample(self) -> tuple[Sampled, dict[str, Sampled]]:
        """The first half of the phase UPDATE: the shared minibatch, and objectives' own ones."""
        experience, counters = self.experience, self.counters
        position = self.position.read_value()
        relabel = self.learner.relabel if self.learner.relabels else None

        def sample(source: Source, stream: str, update: tf.Tensor) -> Sampled:
            seed = self._streams.seed(stream, counters.num_grad_updates)
            return experience.sample(source, update, counters.timestep, seed, relabel)

        own = {
            name: sample(source, f"source/select/{name}", position % source.updates)
            for name, source in experience.own_sources.items()
        }
        if not self.logs:
            return sample(experience.source, "source/select", position), own
        parts = []
        for each, stream, update, count in (
            (experience, "source/select", position, self.logs.others),
            (self.logs.experience, "source/select/logs", 0 * position, self.logs.sequences),
        ):
            if count:
                seed = self._streams.seed(stream, counters.num_grad_updates)
                given = each.source, update, counters.timestep, seed, relabel
                parts.append(each.sample(*given, count, experience.source.n_step))
        return experience.joined(parts), own

    def learn(self, shared: Sampled, own: dict[str, Sampled], left: tf.Tensor) -> None:
        """The second half, which takes what `sample` gave. `left` is for `lr_decay`."""
        experience, learner = self.experience, self.learner
        own_batches = {name: experience.as_batch(*each) for name, each in own.items()}
        batch = experience.as_batch(*shared)
        learner.observe(batch)
        if learner.relabels:  # Hindsight may give rewards long before the environment does.
            learner.units.observe_rewards(contents_of(batch).columns, only_first=True)
        update = learner.update(
            batch, own_batches=own_batches, left=left, needs_stats=self.stats.are_empty()
        )
        learner.move_statistics(left)
        self._tell_sources(shared[0], {name: each[0] for name, each in own.items()}, update)
        self.stats.add(update)
        self._targets.after_update()
        finished = self.position.assign_add(1) >= self.experience.source.updates
        self._advance(finished | update.outputs.get("stop_iteration", False), UPDATE, END)

    def _tell_sources(self, shared: Selection, own: dict[str, Selection], update: Update) -> None:
        first = self.logs.others if self.logs else shared.valid.shape[0]
        self.experience.learned(shared, slice(0, first), own, update)
        if self.logs:
            self.logs.experience.learned(shared, slice(first, shared.valid.shape[0]), {}, update)

    def end(self) -> None:
        self.experience.store.end_fragment()
        self._targets.after_iteration()
        self._advance(True, END, COLLECT)


class FrozenGroup:
    """The lanes of a policy that only acts. It has a `store` if a teammate reads its steps."""

    def __init__(
        self, num_lanes: int, counters: Counters, store: Store | None, may_lose_steps: bool = False
    ) -> None:
        self.num_lanes, self.counters, self.store = num_lanes, counters, store
        self.episodes, self.stats = EpisodeLog(num_lanes, may_lose_steps), StatSums([])
        self._may_lose_steps = may_lose_steps
        self.step_specs = store.specs if store else EpisodeLog.READS
        self.variables = {
            "episode_returns": self.episodes.returns,
            **prefixed("store/", store.variables if store else {}),
        }

    def count(self, step: Step) -> None:
        self.counters.timestep.assign_add(tf.reduce_sum(tf.cast(step.live, tf.int64)))

    def keep(self, step: Step, timestep: tf.Tensor) -> None:
        self.store_step(step)
        self.episodes.add(step, timestep)
        if self._may_lose_steps and self.store is not None:
            _cut_before_lost(self.store, step)

    def store_step(self, step: Step) -> None:
        if self.store is not None:
            self.store.add(*step)
