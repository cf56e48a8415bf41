"""What it takes to bring an environment back to mid-episode without pickle."""

import dataclasses
from typing import Any

import gymnasium as gym

# An episode that never ends must not grow without limit.
_MAX_ACTIONS = 100_000


@dataclasses.dataclass
class Journal:
    """An open episode: how its reset was seeded, and the actions since, or `None` if too many."""

    seed: int | None
    random_state: Any
    actions: list[Any] | None

    @classmethod
    def before_reset(cls, env: gym.Env[Any, Any], seed: int | None) -> "Journal":
        generator = getattr(env.unwrapped.np_random, "bit_generator", None)
        return cls(seed, generator.state if generator and seed is None else None, [])

    def add(self, action: Any) -> None:
        if self.actions is not None:
            self.actions.append(action)
            if len(self.actions) > _MAX_ACTIONS:
                self.actions = None

    def replay(self, env: gym.Env[Any, Any]) -> Any:
        """The observation that the actions lead to, or `None` if they cannot all be taken."""
        if self.actions is None:
            return None
        if self.random_state is not None:
            env.unwrapped.np_random.bit_generator.state = self.random_state
        obs, _ = env.reset(seed=self.seed)
        for action in self.actions:
            obs, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                return None
        return obs
