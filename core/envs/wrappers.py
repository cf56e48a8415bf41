"""Reaches under an environment's wrappers: attributes, methods, time limits and statistics."""

import contextlib
import copy
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.wrappers.utils import RunningMeanStd

from hookrl.core.base.errors import DataError, HookRLError, warn
from hookrl.core.envs.ids import has_agents

# Where gymnasium's wrappers keep their statistics, and the config that does their work.
_KEYS = {"obs_rms": "observation_filter", "return_rms": "normalize_rewards"}
_MISSING = object()
# Called with one copy, wherever that lives.
Request = Callable[[Any], Any]


def wrappers_of(env: Any) -> Iterator[Any]:
    """An environment and all that it wraps, from the outside in. Copies come one after another."""
    yield env
    inner: Any = []
    if isinstance(env, gym.vector.SyncVectorEnv):
        inner = env.envs
    elif isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        inner = [env.env]
    elif has_agents(env) and env is not env.unwrapped:
        # PettingZoo's conversions between its two protocols have the second name.
        wrapped = filter(has_agents, map(vars(env).get, ("env", "aec_env")))
        inner = [next(wrapped, env.unwrapped)]
    for each in inner:
        yield from wrappers_of(each)


def owner_of(env: Any, name: str) -> Any:
    """The outermost layer that has an attribute itself, and does not only forward it."""
    owners = (
        x for x in wrappers_of(env) if inspect.getattr_static(x, name, _MISSING) is not _MISSING
    )
    return next(owners, env.unwrapped)


class Attributes:
    """A `gymnasium.Env`'s way to an attribute under wrappers, for environments that lack it."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def has_wrapper_attr(self, name: str) -> bool:
        return any(hasattr(layer, name) for layer in wrappers_of(self._env))

    def get_wrapper_attr(self, name: str) -> Any:
        if name.endswith("_wrapper_attr"):
            return getattr(self, name)
        return getattr(self._env if hasattr(self._env, name) else owner_of(self._env, name), name)

    def set_wrapper_attr(self, name: str, value: Any) -> None:
        setattr(owner_of(self._env, name), name, value)


def has_time_limit(env: Any) -> bool:
    """Whether an environment declares that its episodes end."""
    return any(
        isinstance(layer, gym.wrappers.TimeLimit)
        or getattr(getattr(layer, "spec", None), "max_episode_steps", None)
        for layer in wrappers_of(env)
    )


def _normalizers(envs: Iterable[Any]) -> Iterator[tuple[str, Any, str]]:
    """Each wrapper with statistics: a name that its copies share, itself and its attribute."""
    for env, attribute in itertools.product(envs, _KEYS):
        place = 0
        for layer in wrappers_of(env):
            if isinstance(vars(layer).get(attribute), RunningMeanStd):
                yield f"{attribute}/{place}", layer, attribute
                place += 1
            if isinstance(layer, gym.Env) and layer is layer.unwrapped:
                place = 0  # The next copy of a VectorEnv begins.


def _learns(layer: Any) -> bool:
    return bool(getattr(layer, "update_running_mean", True))


def _fitting(kept: dict[str, Any], name: str, own: Any) -> Any:
    return kept[name] if name in kept and kept[name].mean.shape == own.mean.shape else None


def has_statistics(env: Any) -> bool:
    return any(_normalizers([env]))


def share_statistics(kept: dict[str, Any], envs: Iterable[Any]) -> None:
    """All training copies go on with a policy's statistics, or else give it new ones."""
    shared: dict[str, Any] = {}
    for name, layer, attribute in _normalizers(envs):
        own = getattr(layer, attribute)
        if _learns(layer):
            setattr(layer, attribute, shared.setdefault(name, _fitting(kept, name, own) or own))
        else:
            shared.setdefault(name, own)
    kept.clear()
    kept.update(shared)


def refuse_statistics_elsewhere(env: Any, in_other_processes: bool = False) -> None:
    """For a copy that hookrl has made, whose statistics nobody else could keep."""
    attributes = [name for _, x, name in _normalizers([env]) if in_other_processes and _learns(x)]
    if isinstance(root := env.unwrapped, gym.vector.AsyncVectorEnv):
        attributes += [
            attribute
            for attribute in _KEYS
            if root.call("has_wrapper_attr", attribute)[0]
            and root.call("has_wrapper_attr", "update_running_mean")[0]
            and root.get_attr("update_running_mean")[0]
        ]
    for attribute in attributes:
        wrapper = "NormalizeObservation" if attribute == "obs_rms" else "NormalizeReward"
        raise HookRLError(
            f"The environment's {wrapper} would keep its statistics in other processes, where "
            f"checkpoints and evaluations cannot get them. Drop it, as {_KEYS[attribute]} does "
            "its job."
        )


@contextlib.contextmanager
def lent_statistics(kept: dict[str, Any], envs: Iterable[Any], is_trained: bool) -> Iterator[None]:
    """Meanwhile the wrappers of some copies have a policy's statistics, which stay as they are."""
    with contextlib.ExitStack() as stack:
        for name, layer, attribute in list(_normalizers(envs)):
            own = getattr(layer, attribute)
            if not _learns(layer):
                continue
            if statistics := _fitting(kept, name, own):
                stack.callback(setattr, layer, attribute, own)
                setattr(layer, attribute, copy.deepcopy(statistics))
                stack.callback(setattr, layer, "update_running_mean", True)
                layer.update_running_mean = False
            elif attribute == "obs_rms" and own.count < 1:
                _without_statistics(type(layer).__name__, is_trained)
        yield


def _without_statistics(wrapper: str, is_trained: bool) -> None:
    problem = f"The environment's {wrapper} has empty statistics, and the policy has none"
    advice = (
        "Pass an environment whose wrapper has the statistics of training, or train with "
        f"{_KEYS['obs_rms']} in place of the wrapper."
    )
    if is_trained:
        raise HookRLError(f"{problem}, so it would see other values than it learnt from. {advice}")
    warn(f"{problem}, which is right only if its weights are untrained. {advice}")


class TrainingEnvs:
    """The argument `envs` of a callback, with the methods of a gymnasium `VectorEnv`.

    Attributes:
        num_envs: how many copies of the environment are being trained on.
    """

    num_envs: int

    def __init__(self, num_envs: int, ask: Callable[[list[Request]], Sequence[Any]]) -> None:
        """`ask(requests)` passes each copy to its own request, and gives the results."""
        self.num_envs, self._ask = num_envs, ask

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each copy, and return the results. A plain attribute is only read."""
        return tuple(self._ask([CallMethod(name, args, kwargs)] * self.num_envs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """The same as `call`, as in gymnasium."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of each copy: to one value, or to its own in a list or a tuple."""
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise DataError(f"set_attr got {len(values)} values for {self.num_envs} environments.")
        self._ask([SetAttribute(name, value) for value in values])


@dataclasses.dataclass(frozen=True)
class CallMethod:
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, env: Any) -> Any:
        found = env.get_wrapper_attr(self.name)
        return found(*self.args, **self.kwargs) if callable(found) else found


@dataclasses.dataclass(frozen=True)
class SetAttribute:
    name: str
    value: Any

    def __call__(self, env: Any) -> None:
        env.set_wrapper_attr(self.name, self.value)
