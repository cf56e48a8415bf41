"""Turns an id, an `Env`, a `VectorEnv` or a factory into environments that fit a policy."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from hookrl.core.base.env_ids.ids import TENSOR_PREFIX, EnvId, is_env, record_env
from hookrl.core.base.errors import ConfigError, HookRLError, SpaceError, did_you_mean
from hookrl.core.config.engine_keys import AlgorithmConfig
from hookrl.core.envs.classic_control import TWINS
from hookrl.core.envs.host_envs import AsyncEnvs, EnvList, HostEnvs
from hookrl.core.envs.tensor_env import TensorEnv, gymnasium_factory
from hookrl.core.envs.vector_envs import VectorEnvs
from hookrl.core.envs.wrappers import refuse_statistics_elsewhere, share_statistics
from hookrl.core.spaces.as_json import same_space
from hookrl.core.spaces.codecs import Codecs


class FirstCopy(NamedTuple):
    """An environment, with the factory that made it if hookrl is its owner."""

    env: Any
    factory: Callable[[], Any] | None


def first_copy(env: Any, observation_space: Any = None) -> FirstCopy:
    """Only a copy shows what kind of environment an id or a factory stands for."""
    env = gymnasium_factory(env) if isinstance(env, TensorEnv) else env
    if record := record_env(env):
        env = functools.partial(EnvId.of(record), observation_space)
    owned = callable(env) and not is_env(env)
    first = env() if owned else env
    if not is_env(first):
        raise HookRLError(
            "env must be an id, an Env, a VectorEnv, a TensorEnv, a PettingZoo environment, or a "
            f"function that makes one; got {first!r}."
        )
    return FirstCopy(first, env if owned else None)


@contextlib.contextmanager
def first_closed_on_failure(first: FirstCopy) -> Iterator[None]:
    with closed_on_failure(first.env if first.factory else None):
        yield


def open_envs(first: FirstCopy, codecs: Codecs, copies: int, processes: bool = False) -> HostEnvs:
    """`copies` of a gymnasium environment that has a factory, or the one object that was given."""
    env = first.factory
    envs = _one(first.env, env)
    with closed_on_failure(envs):
        _check_spaces(codecs, envs.observation_space, envs.action_space)
        if env is None or not isinstance(envs, EnvList):
            return envs
        if not processes:
            return _with_copies(envs.envs, env, copies)
    envs.close()
    return AsyncEnvs(env, envs.example, copies)


def _one(env: Any, factory: Any) -> HostEnvs:
    if isinstance(env, gym.vector.VectorEnv):
        return VectorEnvs(env, factory)
    return EnvList([env], owned=factory is not None)


def _with_copies(made: list[Any], factory: Callable[[], Any], copies: int) -> EnvList:
    """Each copy joins `made` at once, so that a failure closes it."""
    while len(made) < copies:
        made.append(factory())
    check_all_differ(made)
    return EnvList(made, owned=True)


def check_all_differ(made: list[Any]) -> None:
    if len({id(env.unwrapped) for env in made}) < len(made):
        raise HookRLError("The factory must make a new environment each time it is called.")


def refuse_async(config: AlgorithmConfig) -> None:
    if config.gym_env_vectorize_mode == "async":
        raise ConfigError("gym_env_vectorize_mode async is for gymnasium's environments only.")


@contextlib.contextmanager
def closed_on_failure(envs: Any) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if envs is not None:
            envs.close()
        raise


def open_training_envs(first: FirstCopy, codecs: Codecs, config: AlgorithmConfig) -> HostEnvs:
    """`open_envs` as the config says. An object's own size wins over the algorithm's default."""
    processes = config.gym_env_vectorize_mode == "async"
    envs = open_envs(first, codecs, config.num_envs, processes)
    with closed_on_failure(envs):
        check_num_envs(config, envs.num_envs)
        if processes and not envs.owned:
            raise ConfigError(
                "gym_env_vectorize_mode async needs an id or a factory, not an object."
            )
        if envs.owned:
            is_async = isinstance(envs, AsyncEnvs)
            refuse_statistics_elsewhere(envs.example, is_async or config.num_env_runners > 0)
        share_statistics(codecs.statistics, envs.local)
    return envs


def check_num_envs(config: AlgorithmConfig, count: int) -> None:
    if config.num_envs not in (count, type(config)().num_envs):
        raise ConfigError(
            f"num_envs is {config.num_envs}, and the environment given has {count}. "
            "Pass an id or a factory, which can be copied.",
            "num_envs",
        )


def tensor_env_for(env: Any, codecs: Codecs, config: AlgorithmConfig) -> TensorEnv | None:
    """The `TensorEnv` that `env` is or names, if it fits the policy; `None` for any other env."""
    record = record_env(env)
    if record is not None and record["id"].startswith(TENSOR_PREFIX):
        name = record["id"].removeprefix(TENSOR_PREFIX)
        if name not in TWINS:
            hint = did_you_mean(record["id"], [TENSOR_PREFIX + twin for twin in TWINS])
            raise HookRLError(f"There is no environment {record['id']}.{hint}")
        if record["keywords"] or "wrappers" in record:
            raise HookRLError(f"{record['id']} takes no keywords and no wrappers.")
        env = TWINS[name]()
    if not isinstance(env, TensorEnv):
        return None
    refuse_async(config)
    _check_spaces(codecs, env.observation_space, env.action_space)
    return env


def _check_spaces(codecs: Codecs, observation_space: Any, action_space: Any) -> None:
    for role, theirs, ours in (
        ("observation", observation_space, codecs.observation_space),
        ("action", action_space, codecs.action_space),
    ):
        if not same_space(theirs, ours):
            raise SpaceError(
                f"The policy's {role} space is {ours}, and the environment's {theirs}."
            )


def env_seeds(count: int, *entropy: int) -> list[int]:
    """Seeds for `reset` that don't overlap between runs with neighbouring seeds."""
    return [int(seed) for seed in np.random.SeedSequence(entropy).generate_state(count) >> 1]
