"""Learning from a user's batch: the learner, called with NumPy values."""

import itertools
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.agent.counters import Counters
from hookrl.core.agent.learner import Learner
from hookrl.core.agent.networks import Networks
from hookrl.core.base.errors import DataError
from hookrl.core.batch.clipping import RewardClipper
from hookrl.core.batch.contents import PER_SEQUENCE
from hookrl.core.batch.other_batches import given_batches
from hookrl.core.batch.sample_batch import (
    INSIDE,
    SampleBatch,
    as_fragment,
    as_sequences,
    contents_of,
)
from hookrl.core.batch.schema import Schema
from hookrl.core.batch.user_columns import count_rows, read_columns
from hookrl.core.config.coerce import whole_number
from hookrl.core.config.engine_keys import AlgorithmConfig
from hookrl.core.ops.losses import warn_if_infinite_kl_divergence
from hookrl.core.ops.nests import to_numpy
from hookrl.core.ops.transforms import dimensions
from hookrl.core.ops.values import assign_values, read_values
from hookrl.core.policy.train_columns import in_sequences, train_columns
from hookrl.core.replay.batch_reader import BatchReader
from hookrl.core.replay.row_sources import ArrayRows
from hookrl.core.spaces.agents import Agents
from hookrl.core.spaces.codecs import Codecs
from hookrl.core.xla.compiling import BatchFunction
from hookrl.core.xla.faults import Faults


def _is_numeric(nest: Any) -> bool:
    return all(tf.is_tensor(x) or isinstance(x, int | float) for x in tree.flatten(nest))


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

    def __init__(
        self,
        learner: Learner,
        networks: Networks,
        clipper: RewardClipper,
        codecs: Codecs,
        counters: Counters,
        faults: Faults,
        config: AlgorithmConfig,
        agents: Agents | None = None,
    ) -> None:
        self._agents = agents
        self._learner, self._networks, self._clipper = learner, networks, clipper
        self._schema, self._codecs = clipper.schema, codecs
        self._counters, self._faults, self._config = counters, faults, config
        eager = config.execution == "eager"
        self._update = BatchFunction("learn_on_batch", self._traced_update, eager)
        self._update_loaded = BatchFunction("learn_on_loaded_batch", self._traced_loaded, eager)
        self._postprocess = BatchFunction("postprocess_trajectory", self._traced_postprocess, eager)
        self._gradients = BatchFunction("compute_gradients", self._traced_gradients, eager)
        self._apply = BatchFunction("apply_gradients", self._traced_apply, eager)
        self._outputs: dict[str, Any] = {}
        self._identity, self._has_computed = uuid.uuid4(), False
        self._loaded: dict[int, tuple[list[dict[str, Any]], int]] = {}

    def learn(self, batch: Any) -> dict[str, Any]:
        columns, length = self._columns(batch)
        return self._info(self._update(columns, length), columns["valid"])

    def gradients(self, batch: Any) -> tuple[Any, dict[str, Any]]:
        columns, length = self._columns(batch)
        info, grads, self._outputs = self._gradients(columns, length)
        grads, self._has_computed = to_numpy(grads), True
        carried = self._identity, read_values(self._statistics())
        if isinstance(grads, dict):
            grads = {name: _carrying(own, *carried) for name, own in grads.items()}
        else:
            grads = _carrying(grads, *carried)
        return grads, self._info(info, columns["valid"])

    def _statistics(self) -> dict[str, Any]:
        groups = [group for part in self._learner.units.variables() for group in part.values()]
        return {str(place): each for place, each in enumerate(itertools.chain(*groups))}

    def _take_statistics(self, grads: Any) -> None:
        """A policy that only applies gradients sees no data, and must act as their maker does."""
        if getattr(grads, "origin", self._identity) != self._identity:
            assign_values(self._statistics(), grads.statistics)
        elif not self._has_computed:
            self._learner.units.keep_raw()

    def _columns(self, batch: Any) -> tuple[dict[str, Any], int]:
        if self._agents is not None and self._schema.other_reads.train is not None:
            raise DataError(
                "A hook reads train_batch.other_agents, which only hookrl.train can supply."
            )
        columns = read_columns(batch, self._schema, self._codecs)
        columns = train_columns(columns, self._schema, self._config.gamma)
        state, length = self._networks.initial_state(), self._networks.sequence_length
        columns, length = in_sequences(columns, batch, state, length)
        self._learner.check_divides(len(columns["valid"]), length, "The batch")
        return columns, length

    def _traced(
        self, columns: dict[str, Any], length: int, apply: bool, dealt: Any = None
    ) -> tuple[Any, Any]:
        batch = as_sequences(columns, length)
        contents_of(batch).dealt = dealt or {}
        batch = self._clipper(batch, done=self._schema.postprocessed)
        self._learner.observe(batch)
        if "rewards" not in self._schema.postprocessed:  # Else they were seen before the hooks ran.
            self._learner.units.observe_rewards(contents_of(batch).columns)
        update = self._learner.update(batch, apply)
        if apply:
            self._learner.move_statistics()
        stats = {**update.stats, "skipped_updates": update.skipped}
        stats["num_grad_updates"] = self._counters.num_grad_updates.read_value()
        return {**update.fetches, "learner_stats": stats}, update

    def _traced_update(self, columns: dict[str, Any], length: int) -> Any:
        return self._traced(columns, length, apply=True)[0]

    def _traced_loaded(self, shares: list[dict[str, Any]], length: int) -> Any:
        """Hooks that see the whole batch get it joined. What they leave alone stays where it is."""
        columns = self._learner.shards.join(shares, dimensions(shares[0]["seq_lens"])[0])
        dealt = {id(columns[name]): [share[name] for share in shares] for name in columns}
        return self._traced(columns, length, True, dealt)[0], columns["valid"]

    def _traced_gradients(self, columns: dict[str, Any], length: int) -> Any:
        info, update = self._traced(columns, length, apply=False)
        outputs = {name: value for name, value in update.outputs.items() if _is_numeric(value)}
        return info, update.grads, outputs

    def _info(self, info: Any, valid: Any) -> dict[str, Any]:
        self._faults.raise_any()
        valid = np.asarray(valid)
        info = tree.map_structure(
            lambda x: x[valid] if x.shape[:1] == valid.shape else x, to_numpy(info)
        )
        warn_if_infinite_kl_divergence(info["learner_stats"].get("kl", 0.0))
        return dict(info)

    def apply(self, grads: Any) -> None:
        objectives = list(self._learner.objectives)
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
        columns = read_columns(batch, self._schema, self._codecs)
        rows = count_rows(columns)
        for name in ("rewards", "terminateds"):
            if name not in columns:
                raise DataError(f"The batch has no column {name!r}.")
        if initial := self._networks.initial_state():
            state = columns.get("state_in") or [np.array(x)[None] for x in initial]
            columns["state_in"] = [np.repeat(part[:1], rows, 0) for part in state]
        columns.pop("seq_lens", None)
        aligned = [self._other_columns(agent, each, rows) for agent, each in others.items()]
        added = self._postprocess([columns, aligned], tuple(others))
        return SampleBatch({**batch, **to_numpy(added)})

    def _other_columns(self, agent: Any, batch: Any, rows: int) -> dict[str, Any]:
        """Another agent's batch, cut or padded to `rows`."""
        batch = batch[-1] if isinstance(batch, tuple) else batch
        schema, codecs = self._schema, self._codecs
        if self._agents is not None and agent in self._agents.ids:
            codecs = Codecs.of(
                self._agents.observation_spaces[agent],
                self._agents.action_spaces[agent],
                self._config.normalize_actions,
            )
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
            and view.data_col in columns
            and name not in columns
        }
        rows = tf.shape(columns["t"])[0] if columns["t"].shape[0] is None else len(columns["t"])
        reader = BatchReader(ArrayRows(columns), schema, self._config.gamma)
        valid = tf.ones([rows, 1], tf.bool)
        fragment = reader.fragment({*columns, *views}, tf.zeros([1], tf.int64), rows, valid)
        shown = {*views, *(name + INSIDE for name in views)}
        added = {
            name: column for name, column in contents_of(fragment).columns.items() if name in shown
        }
        others = map(as_fragment, tree.map_structure(lambda x: x[:, None], aligned))
        contents_of(fragment).others = given_batches(dict(zip(agents, others, strict=True)))
        fragment = self._clipper(fragment)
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
        self._learner.units.observe_inputs(rows, self._counters.num_grad_updates, only_first=True)
        self._learner.units.observe_rewards(rows)

    def load(self, batch: Any, index: int) -> int:
        columns, length = self._columns(batch)
        tensors = tree.map_structure(tf.constant, columns)
        self._loaded[index] = self._learner.shards.deal(tensors, len(columns["seq_lens"])), length
        return self.loaded(index)

    def loaded(self, index: int) -> int:
        return sum(len(share["valid"]) for share in self._loaded.get(index, ([], 0))[0])

    def learn_loaded(self, offset: int, size: int | None, index: int) -> dict[str, Any]:
        if index not in self._loaded:
            raise DataError(f"Buffer {index} is empty. Call load_batch_into_buffer first.")
        (shares, length), rows = self._loaded[index], self.loaded(index)
        if size is None:
            config = self._config
            size = min(config.get("minibatch_size") or config.get("train_batch_size") or rows, rows)
        size, offset = whole_number(size, "size", 1), whole_number(offset, "offset", 0)
        if offset + size > rows or offset % (length * len(shares)) or size % length:
            each = f", as many on each of {len(shares)} devices," if len(shares) > 1 else ""
            raise DataError(
                f"Rows {offset} to {offset + size} are not whole sequences of {length}{each} "
                f"within the {rows} rows that are loaded."
            )
        self._learner.check_divides(size, length, "The slice")

        def cut(path: tuple[Any, ...], x: tf.Tensor) -> tf.Tensor:
            unit = len(shares) * (length if path[1] in PER_SEQUENCE else 1)
            with tf.device(x.device):
                return x[offset // unit : (offset + size) // unit]

        return self._info(*self._update_loaded(tree.map_structure_with_path(cut, shares), length))
