"""Checks what an environment returns, and writes it into the arrays that the graph reads."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tree
from gymnasium import spaces

from hookrl.core.base.errors import DataError, WarnOnce, did_you_mean
from hookrl.core.batch.packing import Packing
from hookrl.core.batch.sample_batch import NEXT
from hookrl.core.batch.schema import FLOAT, INT, Schema
from hookrl.core.envs.games import STARTS, TERMINATED, TRUNCATED, MethodCaller, Seat, copy_of_info
from hookrl.core.ops.nests import path_name
from hookrl.core.spaces.agents import AGENT_INDEX, ENV_EPS_ID, GLOBAL_STATE, NAMELESS
from hookrl.core.spaces.codecs import Codecs
from hookrl.core.spaces.padding import ObservationReader
from hookrl.core.spaces.reader import SpaceReader, check_cast

OBSERVATION = "The observation from step()"
# Values of these types need no closer look.
NUMBERS = frozenset([float, int, bool, np.float64, np.float32, np.int64, np.int32])
_INDICES = frozenset([int, np.int64, np.int32])
# Bytes are dim if they never reach this share of their space's upper bound.
_DIM = 1 / 16
_FLOAT32 = np.dtype(np.float32)
# By lane, the `info` of each episode's last step. The graph logs the same episodes in that order.
FinalInfos = collections.defaultdict[int, collections.deque[dict[Any, Any]]]


class LeafCheck:
    """One leaf of the observations. Call `look` at each array whose dtype is not `trusted`."""

    def __init__(self, reader: SpaceReader, path: tuple[Any, ...], is_scaled: bool) -> None:
        self.path, self.name = path, path_name(OBSERVATION, path)
        self._encoding = encoding = reader.encodings[path]
        space = encoding.space
        self.shape = space.shape
        is_index = isinstance(space, spaces.Discrete)
        self.indices = range(space.start, int(space.start) + int(space.n)) if is_index else range(0)
        is_bytes = isinstance(space, spaces.Box) and encoding.dtype == np.uint8
        self._top = int(space.high.max()) if is_bytes and is_scaled else 0
        self._highest = 0
        self.trusted = frozenset() if self._may_be_dim() else encoding.exact

    def _may_be_dim(self) -> bool:
        return self._highest < self._top * _DIM

    def look(self, array: Any, terminated: bool = False) -> None:
        # Nothing is chosen after a termination, where a counter has often just left its space.
        self._encoding.check(array, self.name, margin=int(terminated))
        if self._may_be_dim():
            self._highest = max(self._highest, int(np.nan_to_num(array.max())))
            if not self._may_be_dim():
                self.trusted = self._encoding.exact

    def doubt(self) -> str | None:
        if not (self._highest and self._may_be_dim()):
            return None
        return (
            f"{path_name('obs', self.path)} is declared to reach {self._top} and has not been "
            f"above {self._highest}. The model divides it by {self._top}, so it sees almost "
            "nothing. Declare the true range with gymnasium.wrappers.TransformObservation(env, "
            f"lambda obs: obs, space), where that part of space is Box(0, {self._highest}, "
            f"{self.shape}, np.uint8)."
        )


class StepCheck:
    """What cannot be used as it was meant is an error. What is only odd gives one warning.

    `is_scaled` says whether the model divides bytes by their space's upper bound.
    """

    def __init__(self, reader: ObservationReader, info_keys: list[str], is_scaled: bool) -> None:
        self._reader = reader
        self.leaves = [LeafCheck(reader, path, is_scaled) for path in reader.paths]
        self._warn_once = WarnOnce()
        self._unseen, self._other_keys = set(info_keys), set[str]()

    def numbers(self, array: Any, name: str) -> Any:
        """An array of objects or text as the numbers that it spells."""
        try:
            numbers = array.astype(float)
        except (TypeError, ValueError):
            raise DataError(f"{name} must be numeric, and is {array.tolist()!r}.") from None
        if array.dtype.kind in "US":
            self._warn_once(f"{name} is text, {array.tolist()!r}. Return numbers.", topic=name)
        return numbers

    def reward(self, value: Any) -> float:
        name = "The reward from step()"
        try:
            array = np.asarray(value).reshape(())
        except ValueError:
            raise DataError(f"{name} must be one number, and is {value!r}.") from None
        return float(array if array.dtype.kind in "biuf" else self.numbers(array, name))

    def info(self, value: Any) -> Mapping[str, Any]:
        if isinstance(value, Mapping):
            return value
        message = f"The info from step() must be a dict, and is {type(value).__name__}."
        self._warn_once(f"{message} It counts as empty.", topic="info")
        return {}

    def info_value(self, key: str, value: Any, dtype: tf.DType) -> Any:
        """A value of `info`, ready for its column."""
        name, array = f"info[{key!r}]", np.asarray(value)
        if array.dtype.kind not in "biuf":
            array = self.numbers(array, name)
        check_cast(array, dtype.as_numpy_dtype, name)
        return array != 0 if dtype is tf.bool else array

    def first_observation(self, obs: Any) -> list[Any]:
        """The checked leaves of what `reset` gave."""
        leaves = self._reader.arrays(obs, False, "The observation from reset()")
        for check, leaf in zip(self.leaves, leaves, strict=True):
            if leaf.dtype not in check.trusted:
                check.look(leaf)
        space = self._reader.declared
        if isinstance(space, spaces.Dict) and isinstance(obs, Mapping) and len(obs) > len(space):
            spare = ", ".join(repr(key) for key in obs if key not in space.spaces)
            self._warn_once(
                f"The observation has {spare}, which its space lacks, so the policy never sees it."
            )
        return leaves

    def note_info(self, name: str, is_given: bool, info: Mapping[str, Any]) -> None:
        if is_given:
            self._unseen.discard(name)
        elif name in self._unseen and len(self._other_keys) < 100:
            self._other_keys.update(map(str, info))

    def doubts(self) -> dict[Any, str]:
        """By topic, what looks wrong over all the steps so far, though no single one is."""
        found: dict[Any, str] = {
            leaf.path: doubt for leaf in self.leaves if (doubt := leaf.doubt())
        }
        for name in self._unseen:
            found[name] = (
                f"info[{name!r}] has never been given by the environment, so its column holds only "
                f"the default.{did_you_mean(name, self._other_keys - {name})}"
            )
        return found


@dataclasses.dataclass(frozen=True)
class LaneSpec:
    """What a policy takes from each of its lanes, and gives to it.

    Attributes:
        schema: has the `inputs` that each step must give, and where in `info` to find them.
        scales_bytes: whether the model divides uint8 observations by their upper bound.
        agents: the ids of its agents, whose lanes lie side by side for each copy.
    """

    codecs: Codecs
    schema: Schema
    scales_bytes: bool
    agents: tuple[Any, ...]
    copies: int

    @property
    def count(self) -> int:
        return self.copies * len(self.agents)

    @property
    def may_wait(self) -> bool:
        """Whether a lane may sit steps out between its action and what comes of it."""
        return self.agents != NAMELESS

    def new_check(self) -> StepCheck:
        return StepCheck(self.codecs.observations, list(self.schema.info), self.scales_bytes)


class StepArrays:
    """One step of a policy's lanes.

    `new_obs` is what the step returned. `obs` is written only by a reset, and is what the next
    action is chosen from wherever an episode starts. `info` columns come in the same pairs.

    Attributes:
        sent: the matrices in which Python finds `actions` and `fault`.
    """

    def __init__(self, spec: LaneSpec, check: StepCheck) -> None:
        self.spec, self.check = spec, check
        self._pad = spec.codecs.observations.padded if spec.codecs.observations.varies else None
        self._inputs, self.info_columns = spec.schema.inputs, spec.schema.info
        actions = spec.codecs.actions.reader.specs
        # In the same matrix as the actions, to save a copy.
        is_wide = any(leaf.dtype == tf.int64 for leaf in tree.flatten(actions))
        fault = tf.TensorSpec([], tf.int64 if is_wide else tf.int32)
        self.sending = Packing({"actions": actions, "fault": fault})
        self.sent = self.sending.allocate(spec.count)
        views = self.sending.views(self.sent)
        self.actions, (self.fault,) = views["actions"], views["fault"]
        specs = {**self._inputs, **{NEXT + name: each for name, each in self._inputs.items()}}
        self.packing = Packing({**specs, "rewards": FLOAT, "flags": INT, "status": INT})
        self.matrices = self.packing.allocate(spec.count)
        self.views = self.packing.views(self.matrices)
        self.rewards, self.flags, self.status = (
            self.views[name][0] for name in ("rewards", "flags", "status")
        )
        self.final_infos = FinalInfos(collections.deque)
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

    def write_step(
        self, index: int, obs: Any, reward: Any, ends: Any, info: Any, call: MethodCaller
    ) -> None:
        """Check and write the transition that a lane has completed."""
        terminated, truncated = ends
        if self._pad:
            obs = self._pad(obs, False, OBSERVATION)
        try:
            for path, view, shape, check in self._leaves:
                leaf = obs
                for part in path:
                    leaf = leaf[part]
                if type(leaf) is not np.ndarray:
                    if type(leaf) in _INDICES and int(leaf) in check.indices:
                        view[index] = leaf
                        continue
                    leaf = np.asarray(leaf)
                if leaf.shape != shape:
                    raise ValueError
                if leaf.dtype not in check.trusted:
                    leaf = self._looked_at(leaf, check, terminated)
                view[index] = leaf
        except (KeyError, IndexError, TypeError, ValueError):
            self.spec.codecs.observations.arrays(obs, False, OBSERVATION)  # It names the cause.
            raise
        self.rewards[index] = reward if type(reward) in NUMBERS else self.check.reward(reward)
        flags = (TERMINATED if terminated else 0) | (TRUNCATED if truncated else 0)
        self.flags[index] = flags
        if type(info) is not dict:
            info = self.check.info(info)
        if self.info_columns:
            self._write_info(NEXT, index, info, call)
        if flags:
            self._keep_final(index, info)

    def _keep_final(self, index: int, info: Mapping[str, Any]) -> None:
        final = copy_of_info(info)
        if self.spec.schema.agent_columns:  # The game has put these in.
            for name in (AGENT_INDEX, GLOBAL_STATE, ENV_EPS_ID):
                final.pop(name, None)
        self.final_infos[index].append(final)

    def _looked_at(self, leaf: Any, check: LeafCheck, terminated: bool) -> Any:
        if leaf.dtype.kind not in "biuf":
            leaf = self.check.numbers(leaf, check.name)
        check.look(leaf, terminated)
        return leaf

    def write_reset(self, index: int, obs: Any, info: Any, call: MethodCaller) -> None:
        """Check and write the first observation of a lane's episode."""
        leaves = self.check.first_observation(obs)
        for view, leaf in zip(self.views["obs"], leaves, strict=True):
            view[index] = leaf
        self._write_info("", index, info, call)
        self.flags[index] |= STARTS

    def _write_info(self, prefix: str, index: int, info: Any, call: MethodCaller) -> None:
        for name, source, view in self._info_views[prefix]:
            value = info.get(name)
            if value is None and source.method is not None:
                value = call(source.method)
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


class LaneSeat(Seat):
    """An agent whose actions a policy chooses."""

    def __init__(self, arrays: StepArrays, lane: int) -> None:
        self._flags, self._lane, schema = arrays.flags, lane, arrays.spec.schema
        self._codec, self._actions = arrays.spec.codecs.actions, arrays.actions
        self.columns = frozenset(schema.agent_columns)
        self.methods = {key: each.method for key, each in schema.info.items() if each.method}
        self.may_wait = not schema.other_reads.runs_teammates
        # With no call of Python between, as these run at every step.
        vars(self)["start"] = functools.partial(arrays.write_reset, lane)
        vars(self)["complete"] = functools.partial(arrays.write_step, lane)

    def mark(self, flag: int) -> None:
        self._flags[self._lane] |= flag

    def action(self, obs: Any = None, info: Any = None) -> Any:
        return self._codec.row(self._actions, self._lane)
