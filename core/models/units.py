"""One policy's statistics, which all of its networks share, and when they move."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tree
from gymnasium import spaces

from hookrl.core.config.engine_keys import AlgorithmConfig, Edition
from hookrl.core.models.statistics import InputStatistics, LaggingScale, ReturnScale
from hookrl.core.ops.context import holding
from hookrl.core.ops.losses import weighted_mean
from hookrl.core.ops.nests import reshape_head, where_rows
from hookrl.core.ops.returns import discounted_sum
from hookrl.core.ops.variables import preserved
from hookrl.core.spaces.padding import slots_of
from hookrl.core.spaces.reader import observation_spec
from hookrl.core.xla.control_flow import when
from hookrl.core.xla.variables import inner_layers

# The statistics learn from one update in this many, which is prime so that it meets every batch of
# a cycle, and from about this many rows of it.
_EVERY, _ROWS = 7, 64
# What networks apply moves by this many times the learning rate in an update.
_SPEED = 10

_LEFT_OUT = contextvars.ContextVar[frozenset[InputStatistics]]("left_out", default=frozenset())
_STAND_IN = contextvars.ContextVar["ColumnStatistics | None"]("stand_in", default=None)


def leaving_out(statistics: Iterable[InputStatistics]) -> contextlib.AbstractContextManager[None]:
    """No layer applies these meanwhile."""
    return holding(_LEFT_OUT, _LEFT_OUT.get().union(statistics))


@dataclasses.dataclass(eq=False)
class ColumnStatistics:
    """Those of a column's leaves, by their places. A layer keeps them as `column_statistics`.

    Attributes:
        for_own_models: the leaves that a user's model gets standardised, if it gets any.
        keeps_zeros: whether the zeros of a view beyond an episode's ends stay zeros.
    """

    name: str
    leaves: dict[int, InputStatistics] = dataclasses.field(default_factory=dict)
    for_own_models: set[int] = dataclasses.field(default_factory=set)
    keeps_zeros: bool = True

    def in_effect(self) -> "ColumnStatistics":
        """These, or what `Units.running` puts in their place."""
        return (self.name == "obs" and _STAND_IN.get()) or self

    def applied(self, for_own_model: bool) -> dict[int, InputStatistics]:
        column = self.in_effect()
        places = column.for_own_models if for_own_model else column.leaves
        return {i: x for i, x in column.leaves.items() if i in places and x not in _LEFT_OUT.get()}

    def part(self, first: int, count: int) -> "ColumnStatistics":
        """Those of some leaves in a row, by their places among these."""
        own = {place - first: x for place, x in self.leaves.items() if 0 <= place - first < count}
        return ColumnStatistics("", own)

    def standardized(self, values: Any, for_own_model: bool = False) -> Any:
        leaves = tree.flatten(values)
        for place, statistics in self.applied(for_own_model).items():
            leaves[place] = statistics(leaves[place])
        return tree.unflatten_as(values, leaves)

    def padded(self, view: Any, inside: tf.Tensor, for_own_model: bool) -> Any:
        """With the mean beyond an episode's ends, so that standardising gives zeros there."""
        if not self.in_effect().keeps_zeros:
            return view
        leaves = tree.flatten(view)
        for place, statistics in self.applied(for_own_model).items():
            mean = tf.convert_to_tensor(statistics.mean)
            leaves[place] = where_rows(inside, tf.cast(leaves[place], tf.float32), mean)
        return tree.unflatten_as(view, leaves)


class Standardizer(keras.layers.Layer):
    """What `policy.standardizer` gives."""

    def __init__(self, column_statistics: ColumnStatistics) -> None:
        super().__init__(autocast=False)  # Half floats would lose what varies round a large mean.
        self.column_statistics = column_statistics

    def call(self, values: Any) -> Any:
        return self.column_statistics.standardized(values)


def standardizing_layers(model: Any, column: str | None = None) -> list[Any]:
    """The layers in a model that apply statistics to any column or to one, outermost first."""
    found = [each for each in inner_layers(model) if hasattr(each, "column_statistics")]
    return [
        each
        for each in found
        if each.column_statistics.in_effect().leaves
        and column in (None, each.column_statistics.name)
    ]


def scales_in(model: Any) -> list[ReturnScale | LaggingScale]:
    """Those by which a model or any of its layers multiplies its values."""
    found = (getattr(layer, "return_scale", None) for layer in inner_layers(model))
    return [each for each in found if isinstance(each, ReturnScale | LaggingScale)]


@contextlib.contextmanager
def bare(model: Any) -> Iterator[None]:
    """Have a model compute from its weights alone."""
    columns = [layer.column_statistics for layer in standardizing_layers(model)]
    inputs = [each for column in columns for each in column.leaves.values()]
    scales = {str(place): each.std for place, each in enumerate(scales_in(model))}
    with leaving_out(inputs), preserved(scales):
        for variable in scales.values():
            variable.assign(1.0)
        yield


class Units:
    """`images` has the places of the observation's leaves that the catalog takes for images.

    Attributes:
        columns: the statistics of each column that some network standardises.
        returns: the scale of the return; `None` without `normalize_rewards`.
        serves_own_models: whether a user's models get standardised observations too.
    """

    def __init__(
        self, space: spaces.Space[Any], images: set[int], config: AlgorithmConfig, edition: Edition
    ) -> None:
        self._slots, self._images, self.edition = tree.flatten(slots_of(space)), images, edition
        self._leaves = [slot.element for slot in self._slots]
        self._standardizes = config.observation_filter != "NoFilter"
        self.columns: dict[str, ColumnStatistics] = {}
        self.returns = (
            ReturnScale(has_steps=not edition.is_old) if config.normalize_rewards else None
        )
        self.serves_own_models = config.observation_filter == "MeanStdFilter"
        self._has_lent_scale = False
        self._lagging: list[LaggingScale] = []
        if edition.is_old:  # It has its statistics whether or not a model applies them.
            self.observations()

    def observations(self) -> ColumnStatistics:
        if "obs" not in self.columns:
            own = self._own_places()
            places = own if self.edition.is_old else self._boxes()
            leaves = {place: self._statistics(place) for place in places if self._standardizes}
            keeps_zeros = self.edition.number > 1
            self.columns["obs"] = ColumnStatistics("obs", leaves, own.keys() & leaves, keeps_zeros)
        return self.columns["obs"]

    def running(self) -> contextlib.AbstractContextManager[None]:
        """For a pass through a model. Older policies each stored their own, if they shared it."""
        return holding(_STAND_IN, self.observations() if self.edition.is_old else None)

    def pads_views(self) -> bool:
        """Whether models need to know which steps of a view of observations are real."""
        own = self.columns.get("obs")
        return own is not None and bool(own.leaves) and own.keeps_zeros

    def column(self, name: str, spec: tf.TensorSpec) -> ColumnStatistics:
        """For any other column of floats."""
        if not self._standardizes or self.edition.is_old:
            return self.columns.get(name, ColumnStatistics(name))
        if name not in self.columns:
            self.columns[name] = ColumnStatistics(name, {0: InputStatistics(spec.shape, 1.0)})
        return self.columns[name]

    def _boxes(self) -> dict[int, Any]:
        return {i: leaf for i, leaf in enumerate(self._leaves) if isinstance(leaf, spaces.Box)}

    def _own_places(self) -> dict[int, Any]:
        """Not bytes, which such a model divides itself, nor what may be a mask."""
        found = {}
        for place, box in self._boxes().items():
            is_mask = _is_within_one(box) and (self.edition.is_old or (box.high == 1).all())
            if not is_mask and observation_spec(box).dtype in (tf.float32, tf.int32):
                found[place] = box
        floats = {place: box for place, box in found.items() if box.dtype.kind == "f"}
        return found if self.edition.filters_integers(len(floats)) else floats

    def _statistics(self, place: int) -> InputStatistics:
        box = self._leaves[place]
        is_bytes = box.dtype == np.uint8
        is_image = place in self._images and (is_bytes or _is_within_one(box))
        top = float(max(1, box.high.max())) if is_bytes else 1.0
        return InputStatistics(box.shape, top, is_image, is_clipped=self.edition.is_old)

    def integers_for_own_models(self) -> set[int]:
        if not self.serves_own_models or self.edition.is_old or "obs" not in self.columns:
            return set()
        places = self.columns["obs"].for_own_models
        return {place for place in places if self._leaves[place].dtype.kind != "f"}

    def lend_scale(self) -> ReturnScale | None:
        """For a model to keep as `return_scale`."""
        self._has_lent_scale = True
        return self.returns

    def adopt(self, model: Any) -> None:
        """Share the statistics that a model from another policy applies."""
        for layer in () if self.edition.is_old else standardizing_layers(model):
            self.serves_own_models |= hasattr(layer, "is_own_model")
            if layer.column_statistics.name:  # Else they are a part of others.
                self.columns.setdefault(layer.column_statistics.name, layer.column_statistics)
        if not self._has_lent_scale and (scales := scales_in(model)):
            self.returns = scales[0].present if isinstance(scales[0], LaggingScale) else scales[0]

    def lag_scale(self, online: Any, target: Any) -> None:
        """Give a target network a `lagging_scale`, by which its own layers multiply values."""
        if self.returns is None:
            return
        scale = LaggingScale(getattr(online, "lagging_scale", self.returns))
        self._lagging.append(scale)
        vars(target)["lagging_scale"] = scale
        shared = set(map(id, inner_layers(online)))
        for layer in inner_layers(target):
            if id(layer) not in shared and getattr(layer, "return_scale", None) is self.returns:
                vars(layer)["return_scale"] = scale

    def return_scale(self, model: Any = None) -> tf.Tensor:
        scale = getattr(model, "lagging_scale", self.returns)
        return tf.constant(1.0) if scale is None else scale()

    def reward_scale(self) -> tf.Tensor:
        return tf.constant(1.0) if self.returns is None else self.returns.of_one_step()

    def _inputs(self) -> list[InputStatistics]:
        return [each for column in self.columns.values() for each in column.leaves.values()]

    def _all(self) -> list[InputStatistics | ReturnScale]:
        return [*self._inputs(), *filter(None, [self.returns])]

    def variables(self) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        """By the names that they are saved under: those that a checkpoint has, and may have."""
        groups: dict[str, list[Any]] = {"observation_filter": [], "reward_filter": []}
        for name, column in self.columns.items():
            group = "observation_filter" if name == "obs" else f"column_filters/{name}"
            groups[group] = list(column.leaves.values())
        groups["reward_filter"] += [self.returns] if self.returns else []
        stored = {name: [x for each in own for x in each.variables] for name, own in groups.items()}
        settings = [x for own in groups.values() for each in own for x in each.settings]
        target_scales = [each.std for each in self._lagging]
        return stored, {"filter_settings": settings, "target_scales": target_scales}

    def wait_for_data(self) -> None:
        for each in self._inputs():
            each.wait_for_data()

    def keep_raw(self) -> None:
        """Where there has been no data, and weights are being fitted all the same."""
        if not (self.edition.is_old or any(each.count for each in self._all())):
            for each in self._all():
                each.take_over(None)

    def observe_inputs(
        self, columns: Mapping[str, Any], updates: tf.Tensor, only_first: bool = False
    ) -> None:
        """`columns` are those of a batch that follows so many updates."""
        own = [each for name, each in self.columns.items() if each.leaves and name in columns]

        def observe() -> None:
            valid = columns["valid"]
            rows = slice(None, None, max(1, (valid.shape[0] or 0) // _ROWS) | 1)
            for column in own:
                leaves = tree.flatten(columns[column.name])
                for place, statistics in column.leaves.items():
                    values, live = leaves[place][rows], valid[rows]
                    if column.name == "obs" and (slot := self._slots[place]).mask:
                        mask = leaves[self._slots.index(slot.mask)][rows]
                        mask = where_rows(
                            live, mask if slot.choice is None else mask[..., slot.choice]
                        )
                        values, live = reshape_head((values, mask > 0), mask.shape.rank, [-1])
                    statistics.observe(values, live)
            if self.returns and "discounts" in columns:
                steps = tf.cast(tf.maximum(columns.get("n_steps", 1), 1), tf.float32)
                rate = weighted_mean((1 - columns["discounts"]) / steps, valid)
                self.returns.observe_ends(rate, updates == 0)

        if own or self.returns:
            when(updates == 0 if only_first else updates % _EVERY == 0, observe)

    def observe_rewards(self, columns: Mapping[str, Any], only_first: bool = False) -> None:
        """Those of rows that no store has seen, summed as if each followed the one before."""
        returns = self.returns
        if returns is None or not {"rewards", "discounts"} <= columns.keys():
            return

        def observe() -> None:
            valid, ends = columns["valid"], columns.get("truncateds", False)
            rewards = tf.where(valid, returns.without_outliers(columns["rewards"]), 0.0)
            discounts = tf.where(ends, 0.0, columns["discounts"])
            returns.observe(discounted_sum(rewards, discounts), valid)
            returns.start()

        if only_first:
            when(returns.count == 0, observe)
        else:
            observe()

    def follow(self, updates: tf.Tensor, learning_rate: tf.Tensor) -> None:
        """After an update. Weights that don't learn get the same inputs for good."""
        own = self._all()

        def follow() -> None:
            share = tf.minimum(_SPEED * _EVERY * tf.cast(learning_rate, tf.float32), 0.5)
            for each in own:
                each.follow(share)

        if own:
            when(updates % _EVERY == 0, follow)


def _is_within_one(box: Any) -> bool:
    return bool(box.low.min() >= 0 and box.high.max() <= 1)
