"""The one check of what an environment returns, in training, evaluation and runners alike."""

import contextlib
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from hookrl.core.base.errors import DataError, WarnOnce, did_you_mean
from hookrl.core.ops.nests import path_name
from hookrl.core.spaces.encodings import check_cast
from hookrl.core.spaces.reader import SpaceReader

OBSERVATION = "The observation from step()"
# Values of these types need no closer look.
NUMBERS = frozenset([float, int, bool, np.float64, np.float32, np.int64, np.int32])
FLAGS = frozenset([bool, np.bool_])
# Bytes are dim if they never reach this share of their space's upper bound.
_DIM = 1 / 16


class LeafCheck:
    """One leaf of the observations. Call `look` at each array whose dtype is not `trusted`."""

    def __init__(self, reader: SpaceReader, path: tuple[Any, ...], is_scaled: bool) -> None:
        self.path, self.name = path, path_name(OBSERVATION, path)
        self._encoding = encoding = reader.encodings[path]
        self.shape = encoding.space.shape
        is_bytes = isinstance(encoding.space, spaces.Box) and encoding.dtype == np.uint8
        self._top = int(encoding.space.high.max()) if is_bytes and is_scaled else 0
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

    def __init__(self, reader: SpaceReader, info_keys: list[str], is_scaled: bool) -> None:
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
        array = _one_value(value, name)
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
        space = self._reader.space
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


def read_flag(value: Any, field: str) -> bool:
    """Python's own `bool` would make `[False]` and `"False"` true."""
    if type(value) in FLAGS or value is None:
        return bool(value)
    with contextlib.suppress(ValueError):
        item = np.asarray(value).item()
        if isinstance(item, int | np.bool_) or (isinstance(item, float) and item in (0, 1)):
            return bool(item)
    raise DataError(f"{field} from step() must be one bool, and is {reprlib.repr(value)}.")


def _one_value(value: Any, name: str) -> Any:
    try:
        return np.asarray(value).reshape(())
    except ValueError:
        raise DataError(f"{name} must be one number, and is {value!r}.") from None
