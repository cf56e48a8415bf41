"""The door: turns whatever a user gives as `env` into copies whose agents are known."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from hookrl.core.base.errors import ConfigError, HookRLError, SpaceError, did_you_mean, warn
from hookrl.core.config.engine_keys import AlgorithmConfig, steps_in_processes
from hookrl.core.envs.agent_games import gives_state
from hookrl.core.envs.classic_control import TWINS
from hookrl.core.envs.host_envs import AsyncEnvs, HostEnvs, LocalEnvs
from hookrl.core.envs.ids import TENSOR_PREFIX, EnvId, has_agents, is_env, is_turn_based, record_env
from hookrl.core.envs.pools import PooledEnv
from hookrl.core.envs.tensor_env import TensorEnv, gymnasium_factory
from hookrl.core.envs.vector_envs import VectorEnvs
from hookrl.core.envs.wrappers import refuse_statistics_elsewhere, share_statistics
from hookrl.core.spaces.agents import Agents, id_to_json, nameless_agent
from hookrl.core.spaces.padding import padded_space
from hookrl.core.spaces.reader import check_space


class FirstCopy(NamedTuple):
    """An environment and its agents, with the factory that made it if hookrl is its owner."""

    env: Any
    agents: Agents
    factory: Callable[[], Any] | None


@contextlib.contextmanager
def first_copy(
    env: Any, observation_space: Any = None, in_graph: bool = False
) -> Iterator[FirstCopy]:
    """Only a copy shows what an id or a factory stands for. A failure in the block closes it.

    A `TensorEnv` stays what it is if it is to run `in_graph`.
    """
    if in_graph and (tensor_env := _tensor_env(env)):
        yield FirstCopy(tensor_env, _agents_of(tensor_env), None)
        return
    env = gymnasium_factory(env) if isinstance(env, TensorEnv) else env
    if record := record_env(env):
        env = functools.partial(EnvId.of(record), observation_space)
    factory = env if callable(env) and not is_env(env) else None
    first = factory() if factory else env
    if not is_env(first):
        raise HookRLError(
            "env must be an id, an Env, a VectorEnv, a TensorEnv, a PettingZoo environment, or a "
            f"function that makes one; got {first!r}."
        )
    with closed_on_failure(first if factory else None):
        yield FirstCopy(first, _agents_of(first), factory)


def _tensor_env(env: Any) -> TensorEnv | None:
    """The one that `env` is or names."""
    record = record_env(env)
    if record is not None and record["id"].startswith(TENSOR_PREFIX):
        name = record["id"].removeprefix(TENSOR_PREFIX)
        if name not in TWINS:
            hint = did_you_mean(record["id"], [TENSOR_PREFIX + twin for twin in TWINS])
            raise HookRLError(f"There is no environment {record['id']}.{hint}")
        if record["keywords"] or "wrappers" in record:
            raise HookRLError(f"{record['id']} takes no keywords and no wrappers.")
        env = TWINS[name]()
    return env if isinstance(env, TensorEnv) else None


@contextlib.contextmanager
def closed_on_failure(envs: Any) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if envs is not None:
            envs.close()
        raise


def open_envs(first: FirstCopy, copies: int, configs: Sequence[AlgorithmConfig] = ()) -> HostEnvs:
    """`copies` of an environment that has a factory, or the one object that was given.

    They are in other processes if any of the `configs` says so.
    """
    env, agents, factory = first
    if isinstance(env, gym.vector.VectorEnv):
        return VectorEnvs(env, agents, factory)
    if factory and any(map(steps_in_processes, configs)):
        workers = max(config.num_env_processes or 0 for config in configs) or None
        envs = AsyncEnvs(env, agents, copies, factory, workers)
        env.close()
        return envs
    made = [env]
    with contextlib.ExitStack() as on_failure:
        while factory and len(made) < copies:
            made.append(factory())
            on_failure.enter_context(closed_on_failure(made[-1]))
        if len({id(each.unwrapped) for each in made}) < len(made):
            raise HookRLError("The factory must make a new environment each time it is called.")
        return LocalEnvs(made, agents, factory)


def training_copies(first: FirstCopy, configs: Sequence[AlgorithmConfig]) -> int:
    """As many as any learner asks for. An object's own size wins over an algorithm's default."""
    if isinstance(first.env, gym.vector.VectorEnv):
        count = int(first.env.num_envs)
    elif first.factory or isinstance(first.env, TensorEnv):
        return max(config.num_envs for config in configs)
    else:
        count = 1
    for config in configs:
        if config.num_envs not in (count, type(config)().num_envs):
            raise ConfigError(
                f"num_envs is {config.num_envs}, and the environment given has {count}. "
                "Pass an id or a factory, which can be copied.",
                "num_envs",
            )
    return count


def overlaps(configs: Sequence[AlgorithmConfig]) -> bool:
    """Whether the environment steps while these learners update."""
    answers = {bool(config.get("overlap_updates")) for config in configs}
    if len(answers) > 1:
        raise ConfigError("All policies of a team that learn need overlap_updates, or none.")
    if any(answers) and any(config.num_env_runners for config in configs):
        raise ConfigError("With runners, set async_env_runners in place of overlap_updates.")
    return any(answers)


def open_training_envs(
    first: FirstCopy, configs: Sequence[AlgorithmConfig], statistics: dict[str, Any]
) -> HostEnvs | TensorEnv:
    """`open_envs` as the learners' configs say. Its wrappers go on with those `statistics`."""
    processes, copies = any(map(steps_in_processes, configs)), training_copies(first, configs)
    key = "overlap_updates" if overlaps(configs) else "gym_env_vectorize_mode async"
    if processes and first.factory is None:
        kind = "a TensorEnv" if isinstance(first.env, TensorEnv) else "an object"
        raise ConfigError(f"{key} needs an id or a factory, not {kind}.")
    if overlaps(configs) and isinstance(first.env, gym.vector.VectorEnv):
        raise ConfigError(f"{key} needs a factory of single environments, not of a VectorEnv.")
    restarts = max(config.max_env_restarts for config in configs)
    if restarts and not is_replaceable(first):
        raise ConfigError(
            "max_env_restarts needs an id or a factory of single environments, to make new copies "
            "from.",
            "max_env_restarts",
        )
    if (
        first.factory
        and isinstance(first.env, PooledEnv)
        and copies > 1
        and not (processes or restarts)
    ):
        first.env.close()
        make = functools.partial(first.env.pool_of, copies)
        return VectorEnvs(make(), first.agents, make)
    if isinstance(first.env, TensorEnv):
        return first.env
    if first.factory:
        is_async = processes and not isinstance(first.env, gym.vector.VectorEnv)
        refuse_statistics_elsewhere(first.env, is_async or any(x.num_env_runners for x in configs))
    envs = open_envs(first, copies, configs)
    share_statistics(statistics, envs.local)
    envs.restarts.most = restarts
    envs.restarts.prepare = lambda env: share_statistics(statistics, [env])
    return envs


def is_replaceable(first: FirstCopy) -> bool:
    return first.factory is not None and not isinstance(first.env, gym.vector.VectorEnv)


def describe_agents(env: Any) -> Agents:
    """Each agent's id and spaces, and the space of the state, for `Policy(..., agents=...)`.

    `env` is a PettingZoo environment, its id, or a function that makes one. One that has a
    `state()` and no `state_space` is reset, to see how large that is.
    """
    with first_copy(env) as first:
        if not has_agents(first.env):
            raise HookRLError(f"describe_agents takes a PettingZoo environment, not {first.env}.")
    if first.factory:
        first.env.close()
    return first.agents


def _agents_of(env: Any) -> Agents:
    if isinstance(env, gym.vector.VectorEnv):
        return nameless_agent(env.single_observation_space, env.single_action_space)
    if not has_agents(env):
        return nameless_agent(env.observation_space, env.action_space)
    ids = tuple(getattr(env, "possible_agents", ()))
    if not ids:
        raise SpaceError(f"{env} must list all its agents in possible_agents.")
    observations = {agent: env.observation_space(agent) for agent in ids}
    actions = {agent: env.action_space(agent) for agent in ids}
    for agent in ids:
        id_to_json(agent)
        check_space(padded_space(observations[agent]), f"The observation space of {agent!r}")
        check_space(actions[agent], f"The action space of {agent!r}")
    return Agents(ids, observations, actions, _state_space(env, observations), is_turn_based(env))


def _state_space(env: Any, observations: Mapping[Any, Any]) -> spaces.Box:
    declared = getattr(env, "state_space", None)
    if not isinstance(declared, spaces.Space | None):
        raise SpaceError(f"The state_space of {env} must be a gymnasium space, not {declared!r}.")
    if not gives_state(env):
        if declared is not None:
            warn(
                f"{env} has a state_space, but no state() method. All observations joined will "
                "stand for its state."
            )
        if not all(space.is_np_flattenable for space in observations.values()):
            return spaces.Box(0, 0, (0,))
        flat: Any = spaces.flatten_space(spaces.Tuple(observations.values()))
        # An agent that is not there has zeros.
        low, high = np.minimum(flat.low, 0), np.maximum(flat.high, 0)
    elif declared is not None:
        if not declared.is_np_flattenable:
            return spaces.Box(0, 0, (0,))
        flat = spaces.flatten_space(declared)
        low, high = flat.low, flat.high
    else:
        env.reset(seed=0)
        high = np.full(np.size(env.state()), np.inf)
        low = -high
    return spaces.Box(low.astype(np.float32), high.astype(np.float32))
