"""One policy's share of training: the steps of its lanes, and the updates that it makes."""

from typing import Any

import tensorflow as tf

from hookrl.core.agent.counters import Counters, RandomStreams
from hookrl.core.agent.learner import Learner
from hookrl.core.batch.sample_batch import contents_of
from hookrl.core.loop.experience import Experience
from hookrl.core.loop.schedule import COLLECT, Step
from hookrl.core.loop.tallies import EpisodeLog, StatSums
from hookrl.core.loop.target_updates import TargetUpdates
from hookrl.core.ops.state_variables import zero_variable
from hookrl.core.ops.values import prefixed
from hookrl.core.replay.sources import Selection, Source
from hookrl.core.replay.store import Store
from hookrl.core.xla.compiling import Compiled
from hookrl.core.xla.faults import Faults

# An iteration's phases are COLLECT and these.
BEGIN, UPDATE, END = 1, 2, 3
Sampled = tuple[Selection, dict[str, Any]]


class Group:
    """Stores the steps that it is given, and learns from them. Each phase says which is next.

    Attributes:
        position: counts the steps of the fragment, and then the updates that follow it.
        step_specs: the columns that `keep` reads.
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
    ) -> None:
        self.experience, self._learner, self._targets = experience, learner, targets
        self.counters, self._streams, self._faults = counters, streams, faults
        self.num_lanes, self.store = experience.source.num_envs, experience.store
        self.episodes, self.stats = EpisodeLog(self.num_lanes), StatSums(stat_names)
        self.phase = zero_variable([], tf.int64)
        self.position = zero_variable([], tf.int64)
        self._unkept = zero_variable([self.num_lanes], tf.int64)
        self.step_specs = experience.step_specs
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
        if self.experience.has_agents:  # They may sit steps out, so the busiest one counts.
            in_fragment = self.store.fresh_steps() + self._unkept.assign_add(taken)
            self.position.assign(tf.reduce_max(in_fragment))
        else:
            self.position.assign_add(tf.cast(self._faults.are_none(), tf.int64))
        self._advance(self.position >= self.experience.fragment_length, COLLECT, BEGIN)

    def keep(self, step: Step, timestep: tf.Tensor) -> None:
        """Store a step, after whose count the policy was at `timestep`."""
        self.experience.keep(step)
        self.episodes.add(step, timestep)
        if self.experience.has_agents:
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
        self._advance(True, BEGIN, tf.where(experience.is_warm(), UPDATE, END))

    @property
    def postprocesses(self) -> bool:
        return self._learner.postprocesses

    def finish_steps(self, length: int, offset: Any = 0) -> None:
        """Ready the last steps of each lane for learning. Their times are moved by `offset`."""
        if self.experience.scale is not None:
            self.experience.scale.start(anew=self.counters.num_grad_updates == 0)
        if length and self.postprocesses:
            self.experience.postprocess(length, offset, self._learner.postprocess)

    def finish_fragment_now(self) -> None:
        """From outside the schedule."""
        Compiled(lambda: self.finish_steps(self.experience.fragment_length), False, jit=False)()

    def sample(self) -> tuple[Sampled, dict[str, Sampled]]:
        """The first half of the phase UPDATE: the shared minibatch, and objectives' own ones."""
        experience, counters = self.experience, self.counters
        position = self.position.read_value()
        relabel = self._learner.relabel if self._learner.relabels else None

        def sample(source: Source, stream: str, update: tf.Tensor) -> Sampled:
            seed = self._streams.seed(stream, counters.num_grad_updates)
            return experience.sample(source, update, counters.timestep, seed, relabel)

        own = {
            name: sample(source, f"source/select/{name}", position % source.updates)
            for name, source in experience.own_sources.items()
        }
        return sample(experience.source, "source/select", position), own

    def learn(self, shared: Sampled, own: dict[str, Sampled], left: tf.Tensor) -> None:
        """The second half, which takes what `sample` gave. `left` is for `lr_decay`."""
        experience, learner = self.experience, self._learner
        own_batches = {name: experience.as_batch(*each) for name, each in own.items()}
        batch = experience.as_batch(*shared)
        learner.observe(batch)
        if learner.relabels:  # Hindsight may give rewards long before the environment does.
            learner.units.observe_rewards(contents_of(batch).columns, only_first=True)
        update = learner.update(batch, own_batches=own_batches, left=left)
        learner.move_statistics(left)
        experience.learned(shared[0], {name: each[0] for name, each in own.items()}, update)
        self.stats.add(update)
        self._targets.after_update()
        finished = self.position.assign_add(1) >= self.experience.source.updates
        self._advance(finished | update.outputs.get("stop_iteration", False), UPDATE, END)

    def end(self) -> None:
        self.experience.store.end_fragment()
        self._targets.after_iteration()
        self._advance(True, END, COLLECT)


class FrozenGroup:
    """The lanes of a policy that only acts. It has a `store` if a teammate reads its steps."""

    def __init__(self, num_lanes: int, counters: Counters, store: Store | None) -> None:
        self.num_lanes, self.counters, self.store = num_lanes, counters, store
        self.episodes, self.stats = EpisodeLog(num_lanes), StatSums([])
        self.step_specs = store.specs if store else EpisodeLog.READS
        self.variables = {
            "episode_returns": self.episodes.returns,
            **prefixed("store/", store.variables if store else {}),
        }

    def count(self, step: Step) -> None:
        self.counters.timestep.assign_add(tf.reduce_sum(tf.cast(step.live, tf.int64)))

    def keep(self, step: Step, timestep: tf.Tensor) -> None:
        if self.store is not None:
            self.store.add(*step)
        self.episodes.add(step, timestep)
