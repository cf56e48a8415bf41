"""What pointers, graphs and mixed actions gain, with default configs. It prints a table's rows."""

import argparse
import functools
import multiprocessing
import tempfile
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Jobs(gym.Env[Any, Any]):
    """One machine does jobs in turn. Each costs its weight for as long as it is not finished.

    The best order is by falling weight over duration (Smith 1956). An episode's return is minus its
    cost over the cost of that order. With `slots`, the jobs are the rows of a padded `Box`.
    """

    JOB = spaces.Box(0, 1, (2,))

    def __init__(self, count: int, slots: int = 0) -> None:
        self.count, self.slots, self.action_space = count, slots, spaces.Discrete(slots or count)
        self.observation_space = spaces.Dict(jobs=spaces.Sequence(self.JOB, stack=True))
        if slots:
            padded = spaces.Box(0, 1, (slots, 2))
            self.observation_space = spaces.Dict(jobs=padded, action_mask=spaces.MultiBinary(slots))

    def observe(self) -> Any:
        if not self.slots:
            return {"jobs": self.jobs}
        padded = np.pad(self.jobs, [(0, self.slots - len(self.jobs)), (0, 0)])
        return {"jobs": padded, "action_mask": np.int8(padded[:, 0] > 0)}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.jobs = np.float32(self.np_random.uniform(0.05, 1, (self.count, 2)))
        durations, weights = self.jobs[np.argsort(self.jobs[:, 0] / self.jobs[:, 1])].T
        self.least = float(np.cumsum(durations) @ weights)
        return self.observe(), {}

    def step(self, action: Any) -> Any:
        cost = self.jobs[action, 0] * self.jobs[:, 1].sum() / self.least
        self.jobs = np.delete(self.jobs, action, 0)
        return self.observe(), -float(cost), not len(self.jobs), False, {}


class Hops(gym.Env[Any, Any]):
    """Two chains of four nodes end in two colours. One start is marked. What is its colour?"""

    observation_space = spaces.Graph(spaces.Discrete(4), spaces.Discrete(1))
    action_space = spaces.Discrete(2)

    def __init__(self, has_edges: bool) -> None:
        self.links = np.array([[0, 1], [1, 2], [2, 3], [4, 5], [5, 6], [6, 7]])[: 6 * has_edges]

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.colour, order = int(self.np_random.integers(2)), self.np_random.permutation(8)
        nodes = np.array([1, 0, 0, 2 + self.colour, 0, 0, 0, 3 - self.colour])[order]
        edges, links = np.zeros(len(self.links), int), np.argsort(order)[self.links]
        self.graph = spaces.GraphInstance(nodes, edges, links)
        return self.graph, {}

    def step(self, action: Any) -> Any:
        return self.graph, 100.0 * (action == self.colour), True, False, {}


class Barge(gym.Env[Any, Any]):
    """At each step it speeds up, turns or brakes, by an amount. Its distance to a berth costs."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (1,))])

    def observe(self) -> Any:
        ahead = -self.place / self.heading
        return np.float32([ahead.real, ahead.imag, self.speed])

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.place, self.speed, self.steps = complex(*self.np_random.uniform(-1, 1, 2)), 0.0, 0
        self.heading = np.exp(2j * np.pi * self.np_random.random())
        return self.observe(), {}

    def step(self, action: Any) -> Any:
        kind, (amount,) = action
        if kind == 0:
            self.speed = min(self.speed + 0.015 * (1 + amount), 0.15)
        elif kind == 1:
            self.heading *= np.exp(0.8j * amount)
        else:
            self.speed *= (1 - amount) / 2
        self.place, self.steps = self.place + self.speed * self.heading, self.steps + 1
        return self.observe(), -min(abs(self.place), 3.0), False, self.steps == 50, {}


def trained(algorithm: str, env: Any, steps: int, seed: int, hooks: Any = (), **model: Any) -> Any:
    import hookrl

    both, config = (env().observation_space, env().action_space), {"seed": seed, "model": model}
    policy = hookrl.get_policy(algorithm)(*both, config, hooks=hooks)
    hookrl.train(policy, env, steps)
    return policy


def score(policy: Any, env: Any, episodes: int) -> float:
    import hookrl

    return float(hookrl.evaluate(policy, env, episodes, seed=1000).mean_return)


def excess(policy: Any, **size: int) -> float:
    """In percent of the best order's cost."""
    return -100 * (score(policy, functools.partial(Jobs, **size), 200) + 1)


def pointer(seed: int) -> list[float]:
    import hookrl

    policy = trained("ppo", functools.partial(Jobs, 10), 100_000, seed, points_at="jobs")
    with tempfile.TemporaryDirectory() as folder:
        policy.save(f"{folder}/saved")
        larger = hookrl.load(f"{folder}/saved", config={"model.max_items": 30})
    return [excess(policy, count=10), excess(larger, count=30)]


def dense(seed: int) -> list[float]:
    policy = trained("ppo", functools.partial(Jobs, 10, 30), 100_000, seed, ["action_mask"])
    return [excess(policy, count=count, slots=30) for count in (10, 30)]


def hops(seed: int, has_edges: bool = True) -> list[float]:
    env = functools.partial(Hops, has_edges)
    return [score(trained("ppo", env, 20_000, seed), env, 1000)]


def barge(algorithm: str, steps: int, seed: int) -> list[float]:
    return [score(trained(algorithm, Barge, steps, seed), Barge, 200)]


ROWS = {
    "pointer": pointer,
    "dense": dense,
    "hops": hops,
    "no-edges": functools.partial(hops, has_edges=False),
    "barge-ppo": functools.partial(barge, "ppo", 200_000),
    "barge-sac": functools.partial(barge, "sac", 40_000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, help=", ".join(ROWS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(arguments.workers, maxtasksperchild=1) as pool:
        started = {x: pool.map_async(ROWS[x], arguments.seeds, 1) for x in arguments.rows}
        for name, results in started.items():
            cells = [
                f"{x.mean():.1f} ({x.min():.1f} to {x.max():.1f})"
                for x in np.transpose(results.get())
            ]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
