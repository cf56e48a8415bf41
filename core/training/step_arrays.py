"""The arrays through which one step of some environments reaches the graph."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from hookrl.core.base.errors import DataError
from hookrl.core.data.batch import NEXT
from hookrl.core.data.packing import Packing
from hookrl.core.data.schema import FLOAT, INT
from hookrl.core.graph.engine import Engine

# The bits of the column `flags`. A filler is a step that an environment spent on its autoreset.
TERMINATED, TRUNCATED, FILLER = 1, 2, 4


class StepArrays:
    """One step of some environments.

    `new_obs` is what the step returned. `obs` is written only by a reset, and is what the next
    action is chosen from wherever `flags` is not 0. `info` columns come in the same pairs.
    """

    def __init__(self, engine: Engine, num_envs: int) -> None:
        self._engine, inputs = engine, engine.schema.inputs
        specs = {**inputs, **{NEXT + name: spec for name, spec in inputs.items()}}
        self.packing = Packing({**specs, "rewards": FLOAT, "flags": INT, "status": INT})
        self.matrices = self.packing.allocate(num_envs)
        self.views = self.packing.views(self.matrices)
        self.rewards, self.flags, self.status = (
            self.views[name][0] for name in ("rewards", "flags", "status")
        )
        self.reads_info = bool(engine.schema.info)
        self.write_new_obs = self._writer()

    def _writer(self) -> Callable[[Any, Any], None]:
        """A fast `write(index, obs)`, which looks closely only when something is off."""
        reader = self._engine.observations
        leaves = [
            (path, view, view.shape[1:])
            for path, view in zip(reader.paths, self.views["new_obs"], strict=True)
        ]

        def write(index: Any, obs: Any) -> None:
            try:
                for path, view, shape in leaves:
                    leaf = obs
                    for part in path:
                        leaf = leaf[part]
                    if getattr(leaf, "shape", None) != shape and np.shape(leaf) != shape:
                        raise ValueError
                    view[index] = leaf
            except (KeyError, IndexError, TypeError, ValueError):
                reader.arrays(obs, False, "The observation from step()")
                raise

        return write

    def write_first(self, index: int, obs: Any, info: Any, call: Callable[[str], Any]) -> None:
        leaves = self._engine.observations.arrays(obs, False, "The observation from reset()")
        for view, leaf in zip(self.views["obs"], leaves, strict=True):
            view[index] = leaf
        self.write_info("", index, info, call)

    def write_info(self, prefix: str, index: int, info: Any, call: Callable[[str], Any]) -> None:
        for name, source in self._engine.schema.info.items():
            value = info.get(name)
            if value is None and source.method is not None:
                value = call(source.method)
            view = self.views[prefix + name][0]
            if value is None and prefix and self.flags[index] & TERMINATED:
                # Nothing is chosen after a termination, so environments often leave info empty.
                value = np.full(view.shape[1:], 0 if source.default is None else source.default)
            if value is None and source.default is None:
                method = f", nor has it a method {source.method}()" if source.method else ""
                raise DataError(
                    f"A hook needs info[{name!r}], which the environment's "
                    f"{'step' if prefix else 'reset'}() did not give{method}."
                )
            if value is not None and np.shape(value) != view.shape[1:]:
                raise DataError(
                    f"info[{name!r}] has shape {np.shape(value)}, and its column {view.shape[1:]}."
                )
            value = source.default if value is None else value
            is_bool = self._engine.schema.inputs[name].dtype is tf.bool
            view[index] = np.not_equal(value, 0) if is_bool else value

    def inputs(self, first: bool = False) -> dict[str, list[Any]]:
        """Copies of the leaves that the next actions are chosen from."""
        restarted = (self.flags != 0) | first
        return {
            name: [
                np.where(restarted.reshape(-1, *[1] * (reset.ndim - 1)), reset, new)
                for reset, new in zip(self.views[name], self.views[NEXT + name], strict=True)
            ]
            for name in self._engine.schema.inputs
        }
