"""The arrays through which one step of some environments reaches the graph."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hookrl.core.base.errors import DataError
from hookrl.core.batch.packing import Packing
from hookrl.core.batch.sample_batch import NEXT
from hookrl.core.batch.schema import AGENT_INDEX, ENV_EPS_ID, FLOAT, GLOBAL_STATE, INT
from hookrl.core.envs.final_infos import FinalInfos, copy_of_info
from hookrl.core.envs.lanes import LaneSpec
from hookrl.core.envs.step_check import FLAGS, NUMBERS, OBSERVATION, LeafCheck, StepCheck, read_flag

# The bits of the column `flags`. A filler is a step in which a lane completes no transition, as
# during an autoreset.
TERMINATED, TRUNCATED, FILLER = 1, 2, 4
# Only the lanes of agents have these: an episode begins; the next step needs an action; and the
# game goes on with other agents than have just acted.
STARTS, ACTS, RECAST = 8, 16, 32
_FLOAT32 = np.dtype(np.float32)

# Calls a method of one copy by its name. It gives `None` if the copy has none.
MethodCaller = Callable[[int, str], Any]


class StepArrays:
    """One step of some environments.

    `new_obs` is what the step returned. `obs` is written only by a reset, and is what the next
    action is chosen from wherever an episode starts. `info` columns come in the same pairs.

    Attributes:
        info_columns: where in `info` each of those columns is found.
        runs_teammates: whether a hook runs other agents' policies on their rows of the same step.
        infos: each lane's latest `info`, which is a copy if its episode ended there.
        final_infos: those copies, until they are taken.
    """

    def __init__(self, spec: LaneSpec, num_envs: int, check: StepCheck) -> None:
        self._inputs, self.info_columns = spec.schema.inputs, spec.schema.info
        self.agents, self.agent_columns = spec.agents, spec.schema.agent_columns
        self.runs_teammates = spec.schema.other_reads.runs_teammates
        self._reader, self.check = spec.codecs.observations, check
        specs = {**self._inputs, **{NEXT + name: each for name, each in self._inputs.items()}}
        self.packing = Packing({**specs, "rewards": FLOAT, "flags": INT, "status": INT})
        self.matrices = self.packing.allocate(num_envs)
        self.views = self.packing.views(self.matrices)
        self.rewards = self.views["rewards"][0]
        self.flags = self.views["flags"][0]
        self.status = self.views["status"][0]
        self.infos: list[Mapping[str, Any]] = [{}] * num_envs
        self.final_infos = FinalInfos()
        self._leaves = [
            (leaf.path, view, leaf.shape, leaf)
            for leaf, view in zip(self.check.leaves, self.views["new_obs"], strict=True)
        ]
        self._flags_in_info = {
            name for name in self.info_columns if self._inputs[name].dtype.is_bool
        }
        self._info_views = {
            prefix: [
                (name, x, self.views[prefix + name][0]) for name, x in self.info_columns.items()
            ]
            for prefix in ("", NEXT)
        }

    def write_step(self, index: int, result: Any, call: MethodCaller) -> int:
        """Check and write what one environment's `step` returned. Returns its flags."""
        try:
            obs, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            raise DataError(
                "The environment's step() must return (obs, reward, terminated, truncated, "
                "info), as in gymnasium."
            ) from None
        # This runs at every step, so it looks closely only when a type is not the usual one.
        if type(terminated) not in FLAGS or type(truncated) not in FLAGS:
            terminated = read_flag(terminated, "terminated")
            truncated = read_flag(truncated, "truncated")
        try:
            for path, view, shape, check in self._leaves:
                leaf = obs
                for part in path:
                    leaf = leaf[part]
                if type(leaf) is not np.ndarray:
                    leaf = np.asarray(leaf)
                if leaf.shape != shape:
                    raise ValueError
                if leaf.dtype not in check.trusted:
                    leaf = self._looked_at(leaf, check, terminated)
                view[index] = leaf
        except (KeyError, IndexError, TypeError, ValueError):
            self._reader.arrays(obs, False, OBSERVATION)  # It names the cause.
            raise
        self.rewards[index] = reward if type(reward) in NUMBERS else self.check.reward(reward)
        flags = (TERMINATED if terminated else 0) | (TRUNCATED if truncated else 0)
        self.flags[index] = flags
        if type(info) is not dict:
            info = self.check.info(info)
        if self.info_columns:
            self._write_info(NEXT, index, info, call)
        self.infos[index] = self._keep_final(index, info) if flags else info
        return flags

    def _keep_final(self, index: int, info: Mapping[str, Any]) -> dict[str, Any]:
        final = copy_of_info(info)
        if self.agent_columns:  # The game has put these in.
            for name in (AGENT_INDEX, GLOBAL_STATE, ENV_EPS_ID):
                final.pop(name, None)
        self.final_infos.add(index, final)
        return final

    def _looked_at(self, leaf: Any, check: LeafCheck, terminated: bool) -> Any:
        if leaf.dtype.kind not in "biuf":
            leaf = self.check.numbers(leaf, check.name)
        check.look(leaf, terminated)
        return leaf

    def write_reset(self, index: int, result: Any, call: MethodCaller) -> None:
        """Check and write what one environment's `reset` returned."""
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise DataError("The environment's reset() must return (obs, info), as in gymnasium.")
        leaves = self.check.first_observation(result[0])
        for view, leaf in zip(self.views["obs"], leaves, strict=True):
            view[index] = leaf
        self._write_info("", index, result[1], call)

    def _write_info(self, prefix: str, index: int, info: Any, call: MethodCaller) -> None:
        for name, source, view in self._info_views[prefix]:
            value = info.get(name)
            if value is None and source.method is not None:
                value = call(index, source.method)
            self.check.note_info(name, value is not None, info)
            if self._fits_exactly(name, value, view):
                view[index] = value
                continue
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
            view[index] = self.check.info_value(name, value, self._inputs[name].dtype)

    def _fits_exactly(self, name: str, value: Any, view: Any) -> bool:
        """The usual values, written for every agent at every step, need no closer look."""
        if type(value) is int:
            return view.ndim == 1 and value.bit_length() < 32 and name not in self._flags_in_info
        is_floats = type(value) is np.ndarray and value.dtype is view.dtype is _FLOAT32
        return is_floats and value.shape == view.shape[1:]

    def first_inputs(self) -> dict[str, list[Any]]:
        """After a reset, copies of the leaves that the first actions are chosen from."""
        return {name: [leaf.copy() for leaf in self.views[name]] for name in self._inputs}

    def starting(self) -> Any:
        """Which lanes have begun an episode with the last step."""
        return self.flags & STARTS != 0 if self.agents else self.flags != 0

    def acting(self) -> Any:
        """Which lanes act at the next step."""
        return self.flags & ACTS != 0 if self.agents else np.ones(len(self.flags), bool)
