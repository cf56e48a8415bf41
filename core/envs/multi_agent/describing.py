"""Reads the agents of a PettingZoo environment, and its state."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from hookrl.core.base.env_ids.pettingzoo_ids import has_agents, is_turn_based
from hookrl.core.base.errors import DataError, HookRLError, SpaceError, warn
from hookrl.core.envs.opening import first_copy
from hookrl.core.spaces.agents import Agents, id_to_json
from hookrl.core.spaces.reader import check_space


def describe_agents(env: Any) -> Agents:
    """Each agent's id and spaces, and the space of the state, for `Policy(..., agents=...)`.

    `env` is a PettingZoo environment, its id, or a function that makes one. One that has a
    `state()` and no `state_space` is reset, to see how large that is.
    """
    env, factory = first_copy(env)
    with contextlib.closing(env) if factory else contextlib.nullcontext():
        if not has_agents(env):
            raise HookRLError(f"describe_agents takes a PettingZoo environment, not {env}.")
        ids = tuple(getattr(env, "possible_agents", ()))
        if not ids:
            raise SpaceError(f"{env} must list all its agents in possible_agents.")
        observations = {agent: env.observation_space(agent) for agent in ids}
        actions = {agent: env.action_space(agent) for agent in ids}
        for agent in ids:
            id_to_json(agent)
            check_space(observations[agent], f"The observation space of {agent!r}")
            check_space(actions[agent], f"The action space of {agent!r}")
        return Agents(
            ids, observations, actions, _state_space(env, observations), is_turn_based(env)
        )


def gives_state(env: Any) -> bool:
    """PettingZoo's own `state` only raises, and many environments have an array of that name."""
    import pettingzoo

    root = env.unwrapped
    inherited = pettingzoo.AECEnv.state, pettingzoo.ParallelEnv.state
    return callable(root.state) and type(root).state not in inherited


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
        flat: Any = spaces.flatten_space(spaces.Tuple(observations.values()))
        # An agent that is not there has zeros.
        low, high = np.minimum(flat.low, 0), np.maximum(flat.high, 0)
    elif declared is not None:
        flat = spaces.flatten_space(declared)
        low, high = flat.low, flat.high
    else:
        env.reset(seed=0)
        high = np.full(np.size(env.state()), np.inf)
        low = -high
    return spaces.Box(low.astype(np.float32), high.astype(np.float32))


def flat_state(env: Any, agents: Agents) -> Any:
    """`env.state()` as a vector."""
    space = getattr(env, "state_space", None)
    if space is None or isinstance(space, spaces.Box):
        state = np.array(env.state(), np.float32).ravel()
    else:
        state = np.array(spaces.flatten(space, env.state()), np.float32)
    if state.shape != agents.state_space.shape:
        raise DataError(
            f"The environment's state() gave {state.size} values, and its state_space or its "
            f"first state has {agents.state_space.shape[0]}."
        )
    return state


def joined_observations(agents: Agents, observations: Mapping[Any, Any]) -> Any:
    """What stands for the state of an environment that gives none."""
    parts: list[Any] = []
    for agent, space in agents.observation_spaces.items():
        if observations.get(agent) is None:
            parts.append(np.zeros(spaces.flatdim(space)))
        else:
            try:
                parts.append(spaces.flatten(space, observations[agent]))
            except (LookupError, TypeError, ValueError) as error:
                raise DataError(f"The observation of {agent!r} is outside {space}.") from error
    return np.concatenate(parts, dtype=np.float32)
