"""What an episode carries from one action to the next, and the batch that acting makes of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
import tree

from hookrl.core.batch.sample_batch import INSIDE, SampleBatch, contents_of
from hookrl.core.batch.schema import Schema
from hookrl.core.batch.views import ViewRequirement, join_steps, shifts_of
from hookrl.core.ops.nests import zeros

# A window beside that of `obs`, with 1 where it holds an observation of this episode.
_SEEN = "obs" + INSIDE


class Memory(NamedTuple):
    """What one episode carries from step to step. Users see it flat, as `state`."""

    recurrent: list[Any]
    windows: dict[str, Any]
    noise: list[Any]


class History:
    """Keeps a window of the latest steps of each column that acting has a view of.

    The `inputs` of a step are `obs`, the `info` columns and `prev_rewards`. `pads_views()` says
    whether models need to know which of the observations in a view are real.
    """

    def __init__(
        self,
        schema: Schema,
        pads_views: Callable[[], bool],
        recurrent_state: Callable[[], list[tf.Tensor]],
        noise_specs: list[tf.TensorSpec],
    ) -> None:
        self._schema, self._pads_views = schema, pads_views
        self._recurrent_state, self.noise_specs = recurrent_state, noise_specs

    def input_specs(self) -> dict[str, Any]:
        return {**self._schema.inputs, "prev_rewards": self._schema.view_spec("prev_rewards")}

    def _views(self) -> dict[str, ViewRequirement]:
        views = self._schema.acting_views()
        return {name: view for name, view in views.items() if name in self._schema.acting_reads}

    def initial_memory(self) -> Memory:
        """The memory of one lane at an episode's start, with no batch axis."""
        depths: dict[str, int] = {}
        for view in self._views().values():
            depth = -min(shifts_of(view))
            if view.data_col == "rewards":
                depth -= 1  # The latest reward arrives as an input.
            depths[view.data_col] = max(depths.get(view.data_col, 0), depth)
        specs = self._schema.step_specs()
        windows = {name: zeros(specs[name], depth) for name, depth in depths.items() if depth}
        if "obs" in windows and self._pads_views():
            windows[_SEEN] = tf.zeros([depths["obs"]])
        return Memory(self._recurrent_state(), windows, zeros(self.noise_specs))

    def initial_state(self) -> list[tf.Tensor]:
        return list(tree.flatten(self.initial_memory()))

    def memory_of(self, state: list[tf.Tensor]) -> Memory:
        memory: Memory = tree.unflatten_as(self.initial_memory(), state)
        return memory

    def input_dict(self, inputs: dict[str, Any], memory: Memory) -> tuple[SampleBatch, Any]:
        """The batch that hooks see, and the windows with this step's inputs at their ends."""
        windows = self._with_inputs(memory.windows, inputs)
        columns = {name: inputs[name] for name in self._schema.inputs}
        for name, view in self._views().items():
            if name in inputs:
                columns[name] = inputs[name]
                continue
            # The window of an input ends at this step, and any other at the one before.
            offset = 1 if view.data_col in self._schema.inputs else 0
            places = [shift - offset for shift in shifts_of(view)]
            columns[name] = join_steps(view, _at(windows[view.data_col], places))
            if view.data_col == "obs" and _SEEN in windows:
                columns[name + INSIDE] = join_steps(view, _at(windows[_SEEN], places)) > 0
        return self.as_batch(columns, memory.recurrent), windows

    def _with_inputs(self, earlier: dict[str, Any], inputs: dict[str, Any]) -> dict[str, Any]:
        windows = dict(earlier)
        if "prev_actions" in inputs and "actions" in windows:
            older = tree.map_structure(lambda x: x[:, :-1], windows["actions"])
            windows["actions"] = _append(older, inputs["prev_actions"])
        latest = {name: inputs[name] for name in self._schema.inputs}
        latest["rewards"] = inputs["prev_rewards"]
        for name in {view.data_col for view in self._views().values()} - {"actions"}:
            windows[name] = _append(windows.get(name), latest[name])
        if _SEEN in windows:
            windows[_SEEN] = _append(windows[_SEEN], tf.ones_like(inputs["prev_rewards"]))
        return windows

    def as_batch(self, columns: dict[str, Any], recurrent: list[tf.Tensor]) -> SampleBatch:
        """Columns as the acting hooks get them."""
        batch = SampleBatch({**columns, "state_in": recurrent} if recurrent else columns)
        contents = contents_of(batch)
        contents.columns["seq_lens"] = tf.ones([contents.rows()], tf.int32)
        return batch


def moved_on(memory: Memory, windows: dict[str, Any], actions: Any) -> dict[str, Any]:
    """The windows for the next step, from those of `input_dict` and the actions that followed."""
    if "actions" in windows:
        windows = {**windows, "actions": _append(windows["actions"], actions)}
    return {name: tree.map_structure(lambda x: x[:, 1:], windows[name]) for name in memory.windows}


def _at(window: Any, places: list[int]) -> list[Any]:
    return [tree.map_structure(lambda x, i=place: x[:, i], window) for place in places]


def _append(window: Any, latest: Any) -> Any:
    latest = tree.map_structure(lambda x: x[:, None], latest)
    if window is None:
        return latest
    return tree.map_structure(lambda old, new: tf.concat([old, new], 1), window, latest)
