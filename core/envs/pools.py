"""EnvPool's environments as gymnasium's: one copy, or many that its threads step together."""

import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import tree

from hookrl.core.base.errors import HookRLError, did_you_mean, import_extra
from hookrl.core.base.redacting import without_secrets

POOL_PREFIX = "envpool/"
_SET_HERE = ("num_envs", "batch_size", "seed", "env_seed")
# EnvPool's own bookkeeping, which would show as metrics.
_NO_INFO = ("env_id", "players", "elapsed_step")


class PooledEnvs(gym.vector.VectorEnv[Any, Any, Any]):
    """A pool takes its seed only when it is made, so a `reset` with a seed makes a new one."""

    def __init__(self, name: str, keywords: Mapping[str, Any], count: int) -> None:
        self._name, self._keywords, self.num_envs = name, keywords, count
        self._open(seed=0)
        self.metadata, self.render_mode = dict(self._pool.metadata), self._pool.render_mode
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, count)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, count)

    def _open(self, seed: int) -> None:
        env_id = POOL_PREFIX + self._name
        envpool = import_extra("envpool", "envpool", env_id)
        if self._name not in (names := envpool.list_all_envs()):
            hint = did_you_mean(env_id, [POOL_PREFIX + name for name in names])
            raise HookRLError(f"There is no environment {env_id}.{hint}")
        for key in sorted(self._keywords.keys() & set(_SET_HERE)):
            raise HookRLError(f"{env_id} takes no {key}. Set num_envs and seed in the config.")
        # It gives its copies the seeds that follow, as int32.
        given = {"num_envs": self.num_envs, "seed": seed % (2**31 - self.num_envs)}
        try:
            self._pool = envpool.make_gymnasium(self._name, **given, **self._keywords)
        except (TypeError, ValueError) as error:
            shown, cause = without_secrets(dict(self._keywords)), without_secrets(str(error))
            raise HookRLError(f"{env_id} does not take {shown}: {cause}") from None
        with warnings.catch_warnings(action="ignore"):  # Of the precision of its own bounds.
            self.single_observation_space = self._pool.observation_space
            self.single_action_space = self._pool.action_space
        if self._pool.config["max_num_players"] > 1:
            raise HookRLError(f"{env_id} has several players. Use a PettingZoo game for those.")

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._pool.close()
            self._open(seed)
        obs, info = self._pool.reset()
        return obs, _own(info)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, rewards, terminated, truncated, info = self._pool.step(actions)
        return obs, rewards, terminated, truncated, _own(info)

    def render(self) -> Any:
        return self._pool.render()

    def close_extras(self, **_: Any) -> None:
        self._pool.close()


class PooledEnv(gym.Env[Any, Any]):
    """A pool of one, for wrappers, for processes, and for episodes that have seeds of their own."""

    def __init__(self, name: str, keywords: Mapping[str, Any]) -> None:
        self._name, self._keywords = name, keywords
        self._pool = pool = self.pool_of(1)
        self.observation_space = pool.single_observation_space
        self.action_space, self.render_mode = pool.single_action_space, pool.render_mode
        self.metadata = {"render_modes": pool.metadata["render_modes"]}

    def pool_of(self, count: int) -> PooledEnvs:
        return PooledEnvs(self._name, self._keywords, count)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return _first(self._pool.reset(seed=seed))

    def step(self, action: Any) -> Any:
        return _first(self._pool.step(tree.map_structure(lambda x: np.asarray(x)[None], action)))

    def render(self) -> Any:
        return _first(self._pool.render())

    def close(self) -> None:
        self._pool.close()


def _own(info: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in info.items() if key not in _NO_INFO}


def _first(values: Any) -> Any:
    return tree.map_structure(lambda x: None if x is None else x[0], values)
