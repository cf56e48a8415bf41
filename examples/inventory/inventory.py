"""A shop that orders one product each day, and the base-stock rule that it has used so far."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

DAYS, SHELF, CASE, MOST_CASES = 56, 60, 5, 6
# The mean demand from Monday to Sunday.
DEMAND = (4, 4, 5, 6, 10, 14, 6)
MARGIN, HOLDING_COST, DELIVERY_COST = 1.0, 0.05, 3.0


class Inventory(gym.Env[Any, Any]):
    """An order is in cases, and comes after two nights. Demand that finds no stock is lost.

    It observes the stock, tomorrow's delivery and the weekday. The reward is the day's profit.
    """

    observation_space = spaces.Box(0, np.array([SHELF, SHELF, 6]), dtype=np.float32)
    action_space = spaces.Discrete(MOST_CASES + 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.day, self.stock, self.on_order, self.sold, self.asked = 0, 15, 0, 0, 0
        return self.observe()

    def observe(self) -> tuple[Any, dict[str, Any]]:
        room = SHELF - self.stock - self.on_order
        info = {
            "action_mask": CASE * np.arange(MOST_CASES + 1) <= room,
            "fill_rate": self.sold / self.asked if self.asked else 1.0,
        }
        return np.array([self.stock, self.on_order, self.day % 7], np.float32), info

    def step(self, action: Any) -> Any:
        if self.stock + self.on_order + CASE * action > SHELF:
            raise ValueError(f"There is no room for {action} cases.")
        demand = int(self.np_random.poisson(DEMAND[self.day % 7]))
        sold = min(demand, self.stock)
        self.sold, self.asked, self.day = self.sold + sold, self.asked + demand, self.day + 1
        profit = MARGIN * sold - HOLDING_COST * (self.stock - sold) - DELIVERY_COST * (action > 0)
        self.stock, self.on_order = self.stock - sold + self.on_order, CASE * int(action)
        obs, info = self.observe()
        return obs, float(profit), False, self.day == DAYS, info


def base_stock(level: int) -> Any:
    """The rule that orders as many cases as bring the stock and the orders closest to a level."""

    def act(obs: Any, info: dict[str, Any]) -> int:
        wanted = round((level - obs[0] - obs[1]) / CASE)
        return int(np.clip(wanted, 0, info["action_mask"].sum() - 1))

    return act


def play(act: Any, seed: int) -> tuple[list[tuple[Any, ...]], float]:
    """One episode's `(obs, info, action, profit)` for each day, and its fill rate.

    A seed gives the same demand whatever is ordered, so two rules can be compared on it.
    """
    env, days = Inventory(), []
    obs, info = env.reset(seed=seed)
    for _ in range(DAYS):
        action = act(obs, info)
        following, profit, _, _, next_info = env.step(action)
        days.append((obs, info, action, profit))
        obs, info = following, next_info
    return days, info["fill_rate"]
