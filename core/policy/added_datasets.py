"""`AddedDataset`: logged steps that a hook samples for itself."""

from copy import copy
from typing import Any

import tensorflow as tf
import tree

from hookrl.core.base.errors import DataError
from hookrl.core.batch.sample_batch import PER_SEQUENCE, SampleBatch, as_sequences, contents_of
from hookrl.core.batch.schema import Schema
from hookrl.core.config.values import whole_number
from hookrl.core.datasets.columns import read_steps
from hookrl.core.datasets.files import open_dataset
from hookrl.core.ops.nests import Seed, zeros
from hookrl.core.ops.random import random_index
from hookrl.core.ops.variables import state_variable
from hookrl.core.parts.parts import Parts
from hookrl.core.replay.batch_reader import ArrayRows, BatchReader
from hookrl.core.replay.sources import Selection
from hookrl.core.xla.tracing import outside_the_graph


class AddedDataset:
    """What `policy.add_dataset` gives."""

    def __init__(self, parts: Parts, data: Any) -> None:
        self._parts, self._data, self._reads = parts, data, set[str]()
        self._reader: BatchReader | None = None

    def sample(self, rows: int, seed: Seed) -> SampleBatch:
        """In a learning hook, that many random steps, with the columns of a replayed batch.

        Actions are in the policy's units, and rewards are clipped and summed over `n_steps`. No
        data hook has seen them, and there is no column that only acting or such a hook gives. With
        a recurrent model, the rows are rounded up to whole sequences.
        """
        parts, length = self._parts, self._parts.networks.sequence_length
        sequences = -(-whole_number(rows, "rows", 1) // length)
        if parts.findings.is_open:
            return self._zeros(sequences, length)
        if self._reader is None:
            with outside_the_graph():
                self._reader = self._read()
        times = random_index([sequences], seed, self._rows)
        valid = times[:, None] + list(range(length)) < self._rows
        selection = Selection(times, tf.zeros_like(times), tf.ones([sequences]), valid)
        n_step = parts.config.get("dataset_n_step") or parts.config.get("n_step", 1)
        reach = max(n_step, parts.config.get("n_step", 1))
        columns = self._reader.minibatch(selection, n_step, 0, parts.clipper.rewards, reach=reach)
        return as_sequences(columns, length)

    def _zeros(self, sequences: int, length: int) -> SampleBatch:
        """For the dummy pass, which finds the columns that are read."""
        schema = self._parts.schema
        of_acting = schema.decided.keys() - {"actions", "state_in"}
        columns = {
            name: zeros(spec, sequences if name in PER_SEQUENCE else sequences * length)
            for name, spec in schema.learning_specs().items()
            if name not in of_acting
        }
        batch = as_sequences(columns, length)
        contents_of(batch).reads = self._reads
        return batch

    def _read(self) -> BatchReader:
        schema: Schema = copy(self._parts.schema)
        schema.fragment_reads, schema.relabel_reads, schema.train_reads = set(), set(), self._reads
        schema.postprocessed, schema.relabelled = {}, {}
        data = self._data() if callable(self._data) else self._data
        if (dataset := open_dataset(data).whole()).of_agents:
            raise DataError("add_dataset takes the steps of one agent. Pass one agent's columns.")
        columns = read_steps(self._parts, dataset, schema=schema)
        self._rows = state_variable(tf.constant(len(columns["t"]), tf.int64))
        stored = ArrayRows(tree.map_structure(state_variable, columns))
        return BatchReader(stored, schema, self._parts.config.gamma, from_dataset=True)
