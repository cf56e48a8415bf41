"""A shop that orders one product each day, and the base-stock rule that it has used so far."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

DAYS, SHELF, CASE, MOST_CASES = 56, 60, 5, 6
WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
DEMAND = (4, 4, 5, 6, 10, 14, 6)
MARGIN, HOLDING_COST, DELIVERY_COST = 1.0, 0.05, 3.0
# The best odd level for the rule, over the periods with the seeds 0 to 99.
LEVEL = 33


class Inventory(gym.Env[Any, Any]):
    """An order is in cases, and comes after two nights. Demand that finds no stock is lost.

    The reward is the day's profit. A seed gives the same demand whatever is ordered.
    """

    observation_space = spaces.Dict(
        stock=spaces.Box(0, SHELF, ()),
        arriving=spaces.Box(0, SHELF, ()),
        weekday=spaces.Discrete(7),
    )
    action_space = spaces.Discrete(MOST_CASES + 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.day, self.stock, self.arriving = 0, 15, 0
        return self.observe(), {}

    def observe(self) -> dict[str, int]:
        return {"stock": self.stock, "arriving": self.arriving, "weekday": self.day % 7}

    def step(self, action: Any) -> Any:
        cases = min(int(action), (SHELF - self.stock - self.arriving) // CASE)
        sold = min(int(self.np_random.poisson(DEMAND[self.day % 7])), self.stock)
        profit = MARGIN * sold - HOLDING_COST * (self.stock - sold) - DELIVERY_COST * (cases > 0)
        self.stock, self.arriving = self.stock - sold + self.arriving, CASE * cases
        self.day += 1
        return self.observe(), profit, False, self.day == DAYS, {}


def rule(obs: Any, level: int = LEVEL) -> int:
    """Orders as many cases as bring the stock and the orders closest to a level."""
    return int(np.clip(round((level - obs["stock"] - obs["arriving"]) / CASE), 0, MOST_CASES))
