"""A group's stored steps: keeps them raw, and reads them back as hooks should see them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf
import tree

from hookrl.core.base.errors import ConfigError
from hookrl.core.batch.derived import RewardClipper
from hookrl.core.batch.sample_batch import SampleBatch, as_sequences, contents_of
from hookrl.core.batch.schema import CLOCK
from hookrl.core.loop.other_agents import OtherAgents
from hookrl.core.loop.schedule import Step
from hookrl.core.models.statistics import ReturnScale
from hookrl.core.ops.nests import reshape_head
from hookrl.core.ops.run_time import run_time_number
from hookrl.core.ops.variables import prefixed, zero_variable
from hookrl.core.parts.learner import Update
from hookrl.core.replay.batch_reader import BatchReader
from hookrl.core.replay.sources import Replay, Selection, Source, capacity_key
from hookrl.core.replay.store import Loan, Store
from hookrl.core.replay.timeline import timeline_at

# The entry of a minibatch's columns that holds those of the other agents.
_OTHERS = "agents/others"
_NEIGHBOURS = "views/neighbours"
Sampled = tuple[Selection, dict[str, Any]]


class Experience:
    """A store, the source that picks from it, and the scale that learns from its rewards.

    With a `fragment_length` of 0 it is given all its steps beforehand, as from a dataset.
    `own_sources` has those of the objectives that have one, by their names. Lanes that `may_wait`
    need not take every step.

    Attributes:
        others: where the other agents' steps are, if its hooks read them.
    """

    def __init__(
        self,
        source: Source,
        clipper: RewardClipper,
        scale: ReturnScale | None,
        gamma: float,
        fragment_length: int,
        own_sources: Mapping[str, Source] | None = None,
        loan: Loan | None = None,
        may_wait: bool = False,
    ) -> None:
        self.may_wait = may_wait
        self.others: OtherAgents | None = None
        self.source, self.clipper, self.fragment_length = source, clipper, fragment_length
        self.schema, self.scale, self._gamma = clipper.schema, scale, gamma
        self.own_sources = dict(own_sources or {})
        self.sources = [source, *self.own_sources.values()]
        burn_in = max(each.burn_in for each in self.sources)
        largest = max(self.sources, key=lambda each: each.capacity)
        if burn_in and "state_in" not in self.schema.decided:
            raise ConfigError("replay_buffer_config.replay_burn_in needs a recurrent model.")
        history = burn_in + max(0, fragment_length - largest.capacity)
        replayed = isinstance(source, Replay) and fragment_length > 0
        sizes = source.num_envs, largest.capacity, history
        self.store = Store(self.schema, *sizes, capacity_key(largest), replayed, loan)
        in_team = CLOCK in self.store.specs and self.schema.other_reads.train is not None
        self._reader = BatchReader(self.store, self.schema, gamma, in_team, not fragment_length)
        self._discounted_returns = zero_variable([source.num_envs], tf.float32)
        self.variables = {
            **prefixed("store/", self.store.variables),
            **prefixed("source/", source.variables),
            "discounted_returns": self._discounted_returns,
        }
        for name, own in self.own_sources.items():
            self.variables |= prefixed(f"sources/{name}/", own.variables)

    def add(self, columns: dict[str, Any], live: tf.Tensor) -> None:
        """Store a step without showing it to the scale of the return."""
        self.store.add(columns, live)
        for source in self.sources:
            source.added(self.store.span(source.capacity), live)

    def keep(self, step: Step) -> None:
        columns, live = step
        self.add(columns, live)
        if self.scale is not None:
            returns, rewards = self._discounted_returns, self.clipper.rewards(columns["rewards"])
            carried = tf.where(columns["t"] == 0, 0.0, run_time_number(self._gamma) * returns)
            discounted = carried + self.scale.without_outliers(rewards)
            self.scale.observe(discounted, live)
            returns.assign(tf.where(live, discounted, returns))

    def is_warm(self) -> tf.Tensor:
        """Whether there are enough steps to learn from."""
        return tf.reduce_sum(self.store.count) > run_time_number(
            self.source.learning_starts, tf.int64
        )

    def postprocess(
        self, length: int, offset: Any, change: Callable[[SampleBatch], SampleBatch]
    ) -> None:
        """Pass each lane's last steps through `change`, and store the columns that it sets."""
        count = self.source.num_envs
        starts = self.store.count - length + offset
        times = tf.range(length, dtype=tf.int64)[:, None] + starts
        # A lane that lost steps to autoresets is filled up with its earlier ones.
        fresh = times >= self.store.span().fresh
        fragment = self._reader.fragment(self.schema.fragment_reads, starts, length, fresh)
        if self.others is not None:
            contents_of(fragment).others = self.others.fragments(times, fresh)
        fragment = self.clipper(fragment)
        given = contents_of(fragment).columns
        for name in given:
            if self.schema.column_followed(name) in self.schema.postprocessed:
                first = self.store.span().fresh
                given[name] = self._reader.postprocessed_view(name, times, first, given[name])
        changed = contents_of(change(fragment)).columns
        columns = {name: changed[name] for name in self.schema.postprocessed}
        lanes = tf.broadcast_to(tf.range(count, dtype=tf.int64), times.shape)
        rows = reshape_head((times, lanes, columns, fresh), 2, [length * count])
        self.store.add_postprocessed(*rows)

    def sample(
        self,
        source: Source,
        update: tf.Tensor,
        timestep: Any,
        seed: tf.Tensor,
        relabel: Any = None,
        sequences: int | None = None,
        like_n_step: int | None = None,
    ) -> Sampled:
        """A minibatch's place in the store, and its columns, with clipped `rewards`.

        `relabel(steps, timeline)` may change the raw steps. For `joined`, it takes only the first
        `sequences`, and has the columns that a source with `like_n_step` would give.
        """
        span = self.store.span(source.capacity)
        selection = source.select(span, update, timestep, seed)
        if sequences is not None:
            selection = Selection(*(part[:sequences] for part in selection))
        reach = max(source.n_step, like_n_step or 1)

        def with_timeline(steps: SampleBatch, *place: tf.Tensor) -> None:
            times, sampled_times, lanes = place
            stored = span._replace(end=self.store.count.read_value())
            read = self._reader.column_at
            relabel(steps, timeline_at(times, sampled_times, lanes, stored, read, source.capacity))

        read = self._on_real_steps(selection) if self.may_wait else selection
        changes = self.clipper.rewards, with_timeline if relabel else None
        columns = self._reader.minibatch(read, source.n_step, source.burn_in, *changes, reach)
        if neighbours := self._reader.neighbours(read, reach, *changes):
            columns[_NEIGHBOURS] = neighbours
        if self.others is not None:
            columns[_OTHERS], is_whole = self.others.minibatches(read, source, reach)
            columns["valid"] &= is_whole
        return selection, columns

    def joined(self, parts: Sequence[Sampled]) -> Sampled:
        """Minibatches, one after another."""
        others = [columns.pop(_OTHERS, None) for _, columns in parts]
        selection, columns = tree.map_structure(lambda *leaves: tf.concat(leaves, 0), *parts)
        if self.others is not None:
            columns[_OTHERS] = self.others.joined(others)
        return selection, columns

    def _on_real_steps(self, selection: Selection) -> Selection:
        """The padding for an agent that has never acted shows the steps of another."""
        count = self.store.count.read_value()
        is_empty, fullest = tf.gather(count, selection.envs) == 0, tf.argmax(count)
        return selection._replace(
            times=tf.where(is_empty, tf.gather(count, fullest) - 1, selection.times),
            envs=tf.where(is_empty, fullest, selection.envs),
        )

    def as_batch(self, selection: Selection, columns: dict[str, Any]) -> SampleBatch:
        """What `sample` gave, as the hooks get it."""
        columns, length = dict(columns), selection.valid.shape[1]
        others, neighbours = columns.pop(_OTHERS, None), columns.pop(_NEIGHBOURS, {})
        batch = as_sequences(columns, length)
        contents_of(batch).neighbours = {
            shift: self.as_batch(selection, each) for shift, each in neighbours.items()
        }
        if self.others is not None and others:
            contents_of(batch).others = self.others.as_batches(others, length)
        return batch

    def learned(
        self, selection: Selection, ours: slice, own: Mapping[str, Selection], update: Update
    ) -> None:
        """Tell the sources of the sequences that are `ours`, without the errors of other rows."""
        outputs, (sequences, length) = self._scaled(update.outputs), selection.valid.shape
        rows = slice(ours.start * length, ours.stop * length)
        errors: Any = outputs.get("td_error")
        if tf.is_tensor(errors) and errors.shape[:1] == [update.rows]:
            outputs = {**outputs, "td_error": errors[rows]}
        if ours != slice(0, sequences):
            selection = Selection(*(part[ours] for part in selection))
        if ours.stop > ours.start:
            self.source.learned(self.store.span(self.source.capacity), selection, outputs)
        for name, picked in own.items():
            source, errors = self.own_sources[name], self._scaled(update.own_errors[name])
            source.learned(self.store.span(source.capacity), picked, errors)

    def _scaled(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """So that priorities have no unit."""
        if self.scale is None or not tf.is_tensor(outputs.get("td_error")):
            return outputs
        return {**outputs, "td_error": tf.cast(outputs["td_error"], tf.float32) / self.scale()}
