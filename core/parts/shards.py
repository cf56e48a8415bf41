"""Spreads the rows of a batch over `num_devices` devices, and gathers what comes of them.

Sequences are dealt out in turn, so that a slice of a batch is the same slice of every shard.
Variables stay on the first device, where each update is applied once.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tree

from hookrl.core.base.errors import ConfigError
from hookrl.core.batch.sample_batch import SampleBatch, contents_of
from hookrl.core.ops.devices import has_gpu
from hookrl.core.ops.transforms import dimensions


class Shards:
    """The devices of one policy."""

    def __init__(self, count: int) -> None:
        self.count = count
        if count > 1 and not has_gpu():
            cpu = tf.config.list_physical_devices("CPU")[0]
            if len(tf.config.get_logical_device_configuration(cpu) or ()) < count:
                # Too late once TensorFlow has run an op. The policy can still act and be saved.
                with contextlib.suppress(RuntimeError):
                    parts = [tf.config.LogicalDeviceConfiguration()] * count
                    tf.config.set_logical_device_configuration(cpu, parts)

    def devices(self) -> list[str]:
        """Their names. This is where too few are refused."""
        gpus = tf.config.list_logical_devices("GPU")
        found = gpus or tf.config.list_logical_devices("CPU")
        if len(found) < self.count:
            message = f"num_devices is {self.count}, and TensorFlow has {len(found)}."
            if not gpus:
                message += (
                    " Logical CPUs stand in for GPUs only if this policy is built before anything "
                    "else uses TensorFlow, or after tf.config.set_logical_device_configuration."
                )
            raise ConfigError(message, "num_devices")
        return [device.name for device in found[: self.count]]

    @functools.cached_property
    def _strategy(self) -> Any:
        with tf.init_scope():
            return tf.distribute.MirroredStrategy(
                self.devices(), tf.distribute.ReductionToOneDevice()
            )

    def deal(self, columns: Any, sequences: Any) -> list[Any]:
        """Each device's share of a nest whose first axes hold `sequences` sequences."""

        def share(x: tf.Tensor, index: int) -> tf.Tensor:
            tail = dimensions(x)[1:]
            dealt = tf.reshape(x, [sequences // self.count, self.count, -1, *tail])
            own = tf.reshape(dealt[:, index], [-1, *tail])
            with tf.device(self.devices()[index]):
                return tf.identity(own)

        shares = [functools.partial(share, index=index) for index in range(self.count)]
        return [tree.map_structure(each, columns) for each in shares]

    def join(self, shares: list[Any], sequences: Any) -> Any:
        """The opposite of `deal`, for shares of `sequences` sequences each."""

        def whole(*parts: tf.Tensor) -> tf.Tensor:
            tail = dimensions(parts[0])[1:]
            turns = [tf.reshape(part, [sequences, -1, *tail]) for part in parts]
            return tf.reshape(tf.stack(turns, 1), [-1, *tail])

        return tree.map_structure(whole, *shares)

    def run(self, function: Callable[[int], Any]) -> Any:
        """The sum over the devices of the tensors that `function(index)` gives on each."""
        strategy = self._strategy
        indices = strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        return strategy.reduce("SUM", strategy.run(function, (indices,)), axis=None)


class ShardedBatch:
    """One update's batch on several devices. Each shard has an `outputs` of its own."""

    def __init__(self, shards: Shards, batch: SampleBatch) -> None:
        self._shards = shards
        whole = contents_of(batch)
        sequences = whole.rows() // whole.sequence_length
        self._sequences = sequences // shards.count
        self.batches = [batch.replace() for _ in range(shards.count)]
        for name, column in whole.columns.items():
            for shard, share in zip(self.batches, shards.deal(column, sequences), strict=True):
                contents_of(shard).columns[name] = share
        self.outputs: list[dict[str, Any]] = [{} for _ in self.batches]
        valid = [tf.reduce_sum(tf.cast(each["valid"], tf.float32)) for each in self.batches]
        self._weights = [tf.math.divide_no_nan(count, tf.add_n(valid)) for count in valid]

    def mean(self, function: Callable[[int], list[Any]]) -> list[Any]:
        """The mean of each shard's list of tensors, weighted by valid steps. `None` stays."""
        length = 0

        def weighted(index: int) -> dict[int, tf.Tensor]:
            nonlocal length
            values, weight = function(index), self._weights[index]
            length = len(values)
            return {i: x * tf.cast(weight, x.dtype) for i, x in enumerate(values) if x is not None}

        sums = self._shards.run(weighted)
        return [sums.get(i) for i in range(length)]

    def merged_outputs(self) -> dict[str, Any]:
        """`outputs` as one device would have left it: rows are joined, and the rest averaged."""
        rows = contents_of(self.batches[0]).rows()
        lengths = [n for n in (rows, self._sequences) if isinstance(n, int)]

        def merge(*parts: Any) -> Any:
            if not tf.is_tensor(first := parts[0]):
                return first
            if first.shape.rank and first.shape[0] in (None, *lengths):
                return self._shards.join(list(parts), self._sequences)
            if first.dtype == tf.bool:
                return tf.reduce_any(parts, 0)
            if not first.dtype.is_floating:
                return first
            pairs = zip(parts, self._weights, strict=True)
            return tf.add_n([part * tf.cast(weight, part.dtype) for part, weight in pairs])

        return dict(tree.map_structure(merge, *self.outputs))
