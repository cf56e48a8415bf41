"""Puts an environment into other units, which a seed draws.

Each element of an observation is scaled by 10⁻³ to 10³, and shifted by up to 30 of its scales. The
reward is scaled likewise.
"""

import zlib
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo.utils import BaseParallelWrapper


class Units:
    """A part of an observation is known by a name, so that goals can share their units."""

    def __init__(self, seed: int) -> None:
        self._seed, self._drawn = seed, dict[Any, tuple[Any, Any]]()
        self.reward = float(self._of("reward", ())[0])

    def _of(self, name: str, shape: tuple[int, ...]) -> tuple[Any, Any]:
        if name not in self._drawn:
            rng = np.random.default_rng([self._seed, zlib.crc32(name.encode())])
            scale = 10 ** rng.uniform(-3, 3, shape)
            self._drawn[name] = scale, scale * rng.uniform(-30, 30, shape)
        return self._drawn[name]

    def space(self, space: Any, name: str = "") -> Any:
        if isinstance(space, spaces.Dict):
            return spaces.Dict({key: self.space(space[key], _part(name, key)) for key in space})
        if not isinstance(space, spaces.Box):
            return space
        return spaces.Box(self.value(space.low, space, name), self.value(space.high, space, name))

    def value(self, value: Any, space: Any, name: str = "") -> Any:
        if isinstance(space, spaces.Dict):
            return {key: self.value(value[key], space[key], _part(name, key)) for key in space}
        if not isinstance(space, spaces.Box):
            return value
        scale, shift = self._of(name, space.shape)
        return (value * scale + shift).astype(np.float32)

    def original_goal(self, goal: Any, space: Any) -> Any:
        scale, shift = self._of(_part("", "desired_goal"), space.shape)
        found = (goal - shift) / scale
        # Bits must be exact again after float32. To round a position would move it over an edge.
        is_whole = (abs(found - np.round(found)) < 1e-4).all(-1, keepdims=True)
        return np.where(is_whole, np.round(found), found)


def _part(name: str, key: str) -> str:
    return f"{name}/{key.replace('achieved_goal', 'desired_goal')}"


class InOtherUnits(gym.Wrapper[Any, Any, Any, Any]):
    """For gymnasium's environments, with goals or without."""

    def __init__(self, env: gym.Env[Any, Any], units: Units) -> None:
        super().__init__(env)
        self._units, self._space = units, env.observation_space
        self.observation_space = units.space(self._space)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        obs, info = self.env.reset(seed=seed, options=options)
        return self._units.value(obs, self._space), info

    def step(self, action: Any) -> Any:
        obs, reward, *rest = self.env.step(action)
        return self._units.value(obs, self._space), float(reward) * self._units.reward, *rest

    def _ask(self, method: str, achieved: Any, desired: Any, info: Any) -> Any:
        space = self._space["desired_goal"]  # type: ignore[index]
        goals = [self._units.original_goal(x, space) for x in (achieved, desired)]
        return self.env.get_wrapper_attr(method)(*goals, info)

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return self._ask("compute_reward", achieved_goal, desired_goal, info) * self._units.reward

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return self._ask("compute_terminated", achieved_goal, desired_goal, info)


class GameInOtherUnits(BaseParallelWrapper[Any, Any, Any]):
    """For PettingZoo's parallel environments. All agents with one space get the same units."""

    def __init__(self, env: Any, units: Units) -> None:
        super().__init__(env)
        self._units = units
        if hasattr(env, "state_space"):
            self.state_space = units.space(env.state_space, "state")
        self._spaces = {
            agent: units.space(env.observation_space(agent), self._name(agent))
            for agent in env.possible_agents
        }

    def _name(self, agent: Any) -> str:
        return str(self.env.observation_space(agent).shape)

    def observation_space(self, agent: Any) -> Any:
        return self._spaces[agent]

    def state(self) -> Any:
        return self._units.value(self.env.state(), self.env.state_space, "state")

    def _observations(self, observations: dict[Any, Any]) -> dict[Any, Any]:
        return {
            agent: self._units.value(obs, self.env.observation_space(agent), self._name(agent))
            for agent, obs in observations.items()
        }

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        observations, infos = self.env.reset(seed=seed, options=options)
        return self._observations(observations), infos

    def step(self, actions: Any) -> Any:
        observations, rewards, *rest = self.env.step(actions)
        rewards = {agent: reward * self._units.reward for agent, reward in rewards.items()}
        return self._observations(observations), rewards, *rest


def in_other_units(env: Any, units: Units) -> Any:
    wrapper = GameInOtherUnits if hasattr(env, "possible_agents") else InOtherUnits
    return wrapper(env, units)
