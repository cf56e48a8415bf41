"""Turns an id, an `Env`, a `VectorEnv` or a factory into environments that fit a policy."""

import functools
from typing import Any

import gymnasium as gym
import numpy as np

from hookrl.core.base.env_ids import TENSOR_PREFIX, make_env, record_env
from hookrl.core.base.errors import ConfigError, HookRLError, SpaceError, did_you_mean
from hookrl.core.base.space_json import same_space
from hookrl.core.graph.engine import Engine
from hookrl.core.training.classic_control import TWINS
from hookrl.core.training.host_envs import EnvList, HostEnvs, VectorEnvs
from hookrl.core.training.tensor_env import TensorEnv, gymnasium_factory


def open_envs(engine: Engine, env: Any, copies: int, processes: bool = False) -> HostEnvs:
    """`copies` of an id or a factory, or the one object that was given."""
    env = gymnasium_factory(env) if isinstance(env, TensorEnv) else env
    factory = functools.partial(make_env, env) if isinstance(env, str) else env
    owned = callable(factory) and not isinstance(env, gym.Env | gym.vector.VectorEnv)
    first = factory() if owned else env
    envs: HostEnvs
    if isinstance(first, gym.vector.VectorEnv):
        envs = VectorEnvs(first, owned)
    elif not isinstance(first, gym.Env):
        raise HookRLError(
            "env must be an id, an Env, a VectorEnv, a TensorEnv, or a function that makes one; "
            f"got {first!r}."
        )
    elif owned and processes:
        first.close()
        # A forked worker hangs if the environment uses TensorFlow.
        mode = gym.vector.AutoresetMode.DISABLED
        vector = gym.vector.AsyncVectorEnv([factory] * copies, context="spawn", autoreset_mode=mode)
        envs = VectorEnvs(vector, owned)
    else:
        envs = EnvList([first, *(factory() for _ in range(copies - 1 if owned else 0))], owned)
        if len(set(map(id, envs.roots))) < envs.num_envs:
            raise HookRLError("The factory must make a new environment each time it is called.")
    try:
        check_spaces(engine, envs.observation_space, envs.action_space)
    except SpaceError:
        envs.close()
        raise
    return envs


def open_training_envs(engine: Engine, env: Any) -> HostEnvs:
    """`open_envs` as the config says. An object's own size wins over the algorithm's default."""
    config = engine.config
    processes = config.gym_env_vectorize_mode == "async"
    envs = open_envs(engine, env, config.num_envs, processes)
    if config.num_envs not in (envs.num_envs, type(config)().num_envs):
        raise ConfigError(
            f"num_envs is {config.num_envs}, and the environment given has {envs.num_envs}. "
            "Pass an id or a factory, which can be copied.",
            "num_envs",
        )
    if processes and not envs.owned:
        raise ConfigError("gym_env_vectorize_mode async needs an id or a factory, not an object.")
    return envs


def tensor_env_for(engine: Engine, env: Any) -> TensorEnv | None:
    """The `TensorEnv` that `env` is or names, if it fits the policy; `None` for any other env."""
    record = record_env(env)
    if record is not None and record["id"].startswith(TENSOR_PREFIX):
        name = record["id"].removeprefix(TENSOR_PREFIX)
        if name not in TWINS:
            hint = did_you_mean(record["id"], [TENSOR_PREFIX + twin for twin in TWINS])
            raise HookRLError(f"There is no environment {record['id']}.{hint}")
        if record["keywords"]:
            raise HookRLError(f"{record['id']} takes no keywords.")
        env = TWINS[name]()
    if not isinstance(env, TensorEnv):
        return None
    if engine.config.gym_env_vectorize_mode == "async":
        raise ConfigError("gym_env_vectorize_mode async is for gymnasium's environments only.")
    check_spaces(engine, env.observation_space, env.action_space)
    return env


def check_spaces(engine: Engine, observation_space: Any, action_space: Any) -> None:
    for role, theirs, ours in (
        ("observation", observation_space, engine.observations.space),
        ("action", action_space, engine.actions.reader.space),
    ):
        if not same_space(theirs, ours):
            raise SpaceError(
                f"The policy's {role} space is {ours}, and the environment's {theirs}."
            )


def env_seeds(count: int, *entropy: int) -> list[int]:
    """Seeds for `reset` that don't overlap between runs with neighbouring seeds."""
    return [int(seed) for seed in np.random.SeedSequence(entropy).generate_state(count) >> 1]
