"""Learning from a user's batch: `learn_on_batch` and its relatives."""

import functools
import itertools
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.base.errors import DataError
from hookrl.core.batch.sample_batch import (
    INSIDE,
    PER_SEQUENCE,
    SampleBatch,
    as_fragment,
    as_sequences,
    contents_of,
    given_batches,
)
from hookrl.core.batch.schema import FROM_DATASET, Schema
from hookrl.core.batch.user_columns import count_rows, read_columns
from hookrl.core.config.values import whole_number
from hookrl.core.ops.devices import placed_on
from hookrl.core.ops.losses import warn_if_infinite_kl_divergence
from hookrl.core.ops.nests import to_numpy
from hookrl.core.ops.variables import assign_values, read_values
from hookrl.core.parts.parts import Parts
from hookrl.core.replay.batch_reader import ArrayRows, BatchReader
from hookrl.core.spaces.agents import has_spaces, spaces_of
from hookrl.core.spaces.codecs import Codecs
from hookrl.core.xla.compiling import BatchFunction


def _is_numeric(nest: Any) -> bool:
    return all(tf.is_tensor(x) or isinstance(x, int | float) for x in tree.flatten(nest))


class _Rows(NamedTuple):
    """A user's batch in sequences of `length`: its own columns, then those of `agents`."""

    columns: list[dict[str, Any]]
    length: int
    agents: tuple[Any, ...]


class _Gradients(list[Any]):
    """They carry the statistics under which they were computed, and which policy did that."""

    origin: uuid.UUID
    statistics: dict[str, Any]


def _carrying(grads: list[Any], origin: uuid.UUID, statistics: dict[str, Any]) -> _Gradients:
    carrying = _Gradients(grads)
    carrying.origin, carrying.statistics = origin, statistics
    return carrying


class NumpyLearner:
    """`learn_on_batch` and its relatives."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._learner, self._schema = parts, parts.learner, parts.schema
        function = functools.partial(BatchFunction, eager=parts.config.execution == "eager")
        self._update = function("learn_on_batch", lambda *given: self._traced(*given)[0])
        self._postprocess = function("postprocess_trajectory", self._traced_postprocess)
        self._gradients = function("compute_gradients", self._traced_gradients)
        self._apply = function("apply_gradients", self._traced_apply)
        self._outputs: dict[str, Any] = {}
        self._identity, self._has_computed = uuid.uuid4(), False
        self._loaded: dict[int, _Rows] = {}

    def learn(self, batch: Any) -> dict[str, Any]:
        return self._learn(self._rows(batch))

    def _learn(self, rows: _Rows) -> dict[str, Any]:
        return self._info(self._update(*rows), rows)

    def gradients(self, batch: Any) -> tuple[Any, dict[str, Any]]:
        rows = self._rows(batch)
        info, grads, self._outputs = self._gradients(*rows)
        grads, self._has_computed = to_numpy(grads), True
        carried = self._identity, read_values(self._statistics())
        if isinstance(grads, dict):
            grads = {name: _carrying(own, *carried) for name, own in grads.items()}
        else:
            grads = _carrying(grads, *carried)
        return grads, self._info(info, rows)

    def _statistics(self) -> dict[str, Any]:
        groups = [group for part in self._learner.units.variables() for group in part.values()]
        return {str(place): each for place, each in enumerate(itertools.chain(*groups))}

    def _take_statistics(self, grads: Any) -> None:
        """A policy that only applies gradients sees no data, and must act as their maker does."""
        if getattr(grads, "origin", self._identity) != self._identity:
            assign_values(self._statistics(), grads.statistics)
        elif not self._has_computed:
            self._learner.units.keep_raw()

    def _rows(self, batch: Any) -> _Rows:
        parts, others = self._parts.idle(), dict[Any, Any]()
        if parts.agents is not None and self._schema.other_reads.train is not None:
            others = getattr(batch, "other_agents", {})
            if not others:
                raise DataError(
                    "A hook reads train_batch.other_agents. Use hookrl.train, or pass what "
                    "policy.postprocess_trajectory(batch, other_agent_batches) gives."
                )
        columns = read_columns(batch, self._schema, parts.codecs)
        count, columns = count_rows(columns), self._train_columns(columns)
        state, length = parts.networks.initial_state(), parts.networks.sequence_length
        columns, length = _in_sequences(columns, batch, state, length)
        self._learner.check_divides(len(columns["valid"]), length, "The batch")
        theirs = [self._derived(self._other_columns(*each, count)) for each in others.items()]
        theirs = [_in_sequences(each, columns, state, length)[0] for each in theirs]
        return _Rows([columns, *theirs], length, tuple(others))

    def _derived(self, columns: dict[str, Any]) -> dict[str, Any]:
        """With the columns that the engine derives, unless the user has given them."""
        ones = np.ones(count_rows(columns), np.float32)
        derived = {"weights": ones, "valid": ones > 0, "n_steps": ones.astype(np.int32)}
        derived[FROM_DATASET] = ones == 0
        if "terminateds" in columns:
            derived["discounts"] = np.where(
                columns["terminateds"], 0, self._parts.config.gamma * ones
            )
        return derived | columns

    def _train_columns(self, columns: dict[str, Any]) -> dict[str, Any]:
        """Those that the learner reads."""
        schema, columns = self._schema, self._derived(columns)
        for name in schema.train_reads - set(columns):
            if name == "discounts":
                raise DataError("The batch has no column 'terminateds'.")
            if name in schema.postprocessed and name not in schema.step_specs():
                raise DataError(
                    f"The batch has no column {name!r}, which postprocessing adds. Pass each "
                    "episode through policy.postprocess_trajectory first."
                )
        kept = {*schema.train_reads, "num_grad_updates", "valid", "t"}
        known = {*schema.learning_specs(), *schema.postprocessed}
        return {name: x for name, x in columns.items() if name in kept or name not in known}

    def _traced(
        self, columns: list[Any], length: int, agents: tuple[Any, ...], apply: bool = True
    ) -> tuple[Any, Any]:
        clipper, postprocessed = self._parts.clipper, self._schema.postprocessed
        batch, *others = (as_sequences(each, length) for each in columns)
        contents_of(batch).others = given_batches(agents, map(clipper, others))
        batch = clipper(batch, done=postprocessed)
        self._learner.observe(batch)
        if "rewards" not in postprocessed:  # Else they were seen before the hooks ran.
            self._learner.units.observe_rewards(contents_of(batch).columns)
        update = self._learner.update(batch, apply)
        if apply:
            self._learner.move_statistics()
        stats = {**update.stats, "skipped_updates": update.skipped}
        stats["num_grad_updates"] = self._parts.counters.num_grad_updates.read_value()
        return {**update.fetches, "learner_stats": stats}, update

    def _traced_gradients(self, columns: list[Any], length: int, agents: tuple[Any, ...]) -> Any:
        info, update = self._traced(columns, length, agents, apply=False)
        outputs = {name: value for name, value in update.outputs.items() if _is_numeric(value)}
        return info, update.grads, outputs

    def _info(self, info: Any, rows: _Rows) -> dict[str, Any]:
        self._parts.faults.raise_any()
        valid = np.asarray(rows.columns[0]["valid"])
        info = tree.map_structure(
            lambda x: x[valid] if x.shape[:1] == valid.shape else x, to_numpy(info)
        )
        warn_if_infinite_kl_divergence(info["learner_stats"].get("kl", 0.0))
        return dict(info)

    def apply(self, grads: Any) -> None:
        objectives = list(self._parts.idle().learner.objectives)
        names = [objective.name for objective in objectives]
        if len(names) == 1 and not isinstance(grads, Mapping):
            grads = {names[0]: grads}
        if not isinstance(grads, Mapping) or set(grads) != set(names):
            raise DataError(f"The gradients must be a dict of lists for the objectives {names}.")
        tensors: dict[str, list[Any]] = {}
        for objective in objectives:
            given, variables = list(grads[objective.name]), objective.variables
            shapes = [tuple(variable.shape) for variable in variables]
            if len(given) != len(shapes) or any(
                g is not None and np.shape(g) != shape
                for g, shape in zip(given, shapes, strict=True)
            ):
                raise DataError(f"The gradients of {objective.name} must have the shapes {shapes}.")
            # In a row of their own, so that their shapes stay known in the graph.
            tensors[objective.name] = [
                None if g is None else np.asarray(g, tf.as_dtype(v.dtype).as_numpy_dtype)[None]
                for g, v in zip(given, variables, strict=True)
            ]
        self._take_statistics(grads[names[0]])
        self._apply({"grads": tensors, "outputs": self._outputs})

    def _traced_apply(self, given: dict[str, Any]) -> None:
        grads = tree.map_structure(lambda g: None if g is None else g[0], given["grads"])
        self._learner.apply(grads, dict(given["outputs"]))
        self._learner.move_statistics()

    def postprocess(self, batch: Any, others: Mapping[Any, Any]) -> SampleBatch:
        columns = read_columns(batch, self._schema, self._parts.idle().codecs)
        rows = count_rows(columns)
        for name in ("rewards", "terminateds"):
            if name not in columns:
                raise DataError(f"The batch has no column {name!r}.")
        if initial := self._parts.networks.initial_state():
            state = columns.get("state_in") or [np.array(x)[None] for x in initial]
            columns["state_in"] = [np.repeat(part[:1], rows, 0) for part in state]
        columns.pop("seq_lens", None)
        others = {agent: x[-1] if isinstance(x, tuple) else x for agent, x in others.items()}
        aligned = [self._other_columns(agent, each, rows) for agent, each in others.items()]
        added = self._postprocess([columns, aligned], tuple(others))
        batch = SampleBatch({**batch, **to_numpy(added)})
        contents_of(batch).others = given_batches(others, map(SampleBatch, others.values()))
        return batch

    def _other_columns(self, agent: Any, batch: Any, rows: int) -> dict[str, Any]:
        """Another agent's batch, cut or padded to `rows`."""
        schema, codecs, agents = self._schema, self._parts.codecs, self._parts.agents
        if agents and agent in agents.ids and not has_spaces(agents, agent, *codecs.spaces):
            codecs = Codecs.of(*spaces_of(agents, agent), self._parts.config)
            schema = Schema(codecs.observations.specs, codecs.actions.specs)
        columns = read_columns(batch, schema, codecs)
        columns = {name: x for name, x in columns.items() if name not in PER_SEQUENCE}
        places, own = np.arange(rows), count_rows(columns)
        columns = tree.map_structure(lambda x: x[np.minimum(places, own - 1)], columns)
        columns.setdefault("terminateds", np.zeros(rows, bool))
        return {**columns, "valid": columns.get("valid", True) & (places < own)}

    def _traced_postprocess(self, given: Any, agents: tuple[Any, ...]) -> dict[str, Any]:
        schema, (columns, aligned) = self._schema, given
        reads = schema.fragment_reads | schema.train_reads
        views = {
            name
            for name in reads
            if (view := schema.view_of(schema.validity_of(name) or name))
            and view.data_col in {*columns, "discounts"}
            and name not in columns
        }
        rows = tf.shape(columns["t"])[0] if columns["t"].shape[0] is None else len(columns["t"])
        reader = BatchReader(ArrayRows(columns), schema, self._parts.config.gamma)
        valid = tf.ones([rows, 1], tf.bool)
        fragment = reader.fragment(
            {*columns, *views, FROM_DATASET}, tf.zeros([1], tf.int64), rows, valid
        )
        shown = {*views, *(name + INSIDE for name in views)}
        added = {
            name: column for name, column in contents_of(fragment).columns.items() if name in shown
        }
        others = map(as_fragment, tree.map_structure(lambda x: x[:, None], aligned))
        contents_of(fragment).others = given_batches(agents, others)
        fragment = self._parts.clipper(fragment)
        self._observe_episode(contents_of(fragment).columns)
        fragment = self._learner.postprocess(fragment)
        changed = {name for name in views if schema.column_followed(name) in schema.postprocessed}
        changed |= schema.postprocessed.keys()
        added.update({name: contents_of(fragment).columns[name] for name in changed})
        return dict(tree.map_structure(lambda x: x[:, 0], added))

    def _observe_episode(self, fragment: dict[str, Any]) -> None:
        """The hooks may compare values with rewards before there has been an update."""
        rows = {name: x for name, x in fragment.items() if name not in PER_SEQUENCE}
        rows = tree.map_structure(lambda x: x[:, 0], rows)
        self._learner.units.observe_inputs(
            rows, self._parts.counters.num_grad_updates, only_first=True
        )
        self._learner.units.observe_rewards(rows)

    def load(self, batch: Any, index: int) -> int:
        rows = self._rows(batch)
        with placed_on(self._parts.device):
            columns = tree.map_structure(tf.constant, rows.columns)
        self._loaded[index] = rows._replace(columns=columns)
        return self.loaded(index)

    def loaded(self, index: int) -> int:
        return len(self._loaded[index].columns[0]["valid"]) if index in self._loaded else 0

    def learn_loaded(self, offset: int, size: int | None, index: int) -> dict[str, Any]:
        if index not in self._loaded:
            raise DataError(f"Buffer {index} is empty. Call load_batch_into_buffer first.")
        (columns, length, agents), rows = self._loaded[index], self.loaded(index)
        config = self._parts.idle().config
        if size is None:
            size = min(config.get("minibatch_size") or config.get("train_batch_size") or rows, rows)
        size, offset = whole_number(size, "size", 1), whole_number(offset, "offset", 0)
        if offset + size > rows or offset % length or size % length:
            raise DataError(
                f"Rows {offset} to {offset + size} are not whole sequences of {length} within the "
                f"{rows} rows that are loaded."
            )
        self._learner.check_divides(size, length, "The slice")

        def cut(path: tuple[Any, ...], x: tf.Tensor) -> tf.Tensor:
            unit = length if path[1] in PER_SEQUENCE else 1
            return x[offset // unit : (offset + size) // unit]

        return self._learn(_Rows(tree.map_structure_with_path(cut, columns), length, agents))


def _in_sequences(
    columns: dict[str, Any], batch: Mapping[str, Any], initial_state: list[Any], length: int
) -> tuple[dict[str, Any], int]:
    """Cut the rows into sequences, and pad each by repeating its last row.

    `batch` is what the user gave. Returns the columns, and the length of their sequences.
    """
    rows = len(columns["valid"])
    if not initial_state and length == 1:
        return {**columns, "seq_lens": np.ones(rows, np.int32)}, 1
    state = columns.pop("state_in", None)
    seq_lens = batch.get("seq_lens")
    t = columns.setdefault("t", np.arange(rows, dtype=np.int32))
    if seq_lens is None or (not initial_state and max(seq_lens) > length):
        is_last = t[1:] == 0 if initial_state else _is_last_of_a_run(batch, t)
        episodes = np.split(np.arange(rows), np.flatnonzero(is_last) + 1)
        starts = np.concatenate([episode[::length] for episode in episodes])
        seq_lens = np.diff(np.r_[starts, rows])
    else:
        seq_lens = np.asarray(seq_lens, np.int64)
        padded = seq_lens.sum() != rows
        if seq_lens.min() < 1 or (
            padded and (rows % len(seq_lens) or seq_lens.max() * len(seq_lens) > rows)
        ):
            raise DataError(
                f"seq_lens {seq_lens.tolist()} does not fit {rows} rows, padded or not."
            )
        strides = np.full_like(seq_lens, rows // len(seq_lens)) if padded else seq_lens
        starts, length = np.cumsum(strides) - strides, max(length, int(seq_lens.max()))
    index = (starts[:, None] + np.minimum(np.arange(length), seq_lens[:, None] - 1)).ravel()
    columns = tree.map_structure(lambda x: x[index], columns)
    columns["valid"] &= (np.arange(length) < seq_lens[:, None]).ravel()
    columns["seq_lens"] = seq_lens.astype(np.int32)
    if not initial_state:
        return columns, length
    if state is None:
        state = [np.repeat(np.array(x)[None], len(starts), 0) for x in initial_state]
    elif len(state[0]) == rows:
        state = [part[starts] for part in state]
    elif len(state[0]) != len(starts):
        raise DataError(
            f"state_in has {len(state[0])} rows: it needs one for each of the {rows} steps, or "
            f"for each of the {len(starts)} sequences."
        )
    if "t" not in batch:
        # A sequence may begin in mid-episode, so its state_in must not be reset.
        columns["t"][::length] = np.maximum(columns["t"][::length], 1)
    return {**columns, "state_in": state}, length


def _is_last_of_a_run(batch: Mapping[str, Any], t: Any) -> Any:
    """For all rows but the last. Without `t`, nothing says that a row follows the one before."""
    ends = [batch.get(name, np.zeros(len(t))) for name in ("terminateds", "truncateds")]
    return (np.diff(t) != 1) | np.logical_or(*ends)[:-1] | ("t" not in batch)
