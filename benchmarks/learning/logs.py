"""What demonstrations, gail, dagger and a start from logs gain. It prints a table's rows."""

import argparse
import multiprocessing
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

sys.path.append(str(Path(__file__).parents[2] / "examples/inventory"))
import inventory


class Ledge(gym.Env[Any, Any]):
    """A walk along three narrow ledges. Only its far end pays, and a fall ends it."""

    observation_space = gym.spaces.Box(-1, 2, (2,))
    MOVES = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])
    CORNERS = np.array([[0, 0], [1, 0], [1, 1], [2, 1]]) / 2

    def __init__(self, is_discrete: bool) -> None:
        self.action_space = gym.spaces.Discrete(4) if is_discrete else gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.place, self.steps = self.np_random.uniform(-0.03, 0.03, 2), 0
        return np.float32(self.place), {}

    def step(self, action: Any) -> Any:
        move = action if np.ndim(action) else self.MOVES[action]
        self.place = self.place + 0.04 * move + self.np_random.normal(0, 0.005, 2)
        self.steps += 1
        nearest = np.clip(self.place, self.CORNERS[:-1], self.CORNERS[1:])
        has_fallen = np.abs(nearest - self.place).max(1).min() > 0.1
        has_arrived = np.abs(self.place - self.CORNERS[-1]).max() < 0.08
        return (
            np.float32(self.place),
            float(has_arrived),
            has_fallen or has_arrived,
            self.steps == 100,
            {},
        )

    def guide(self, obs: Any) -> Any:
        way = self.CORNERS[3 if obs[1] > 0.47 else 2 if obs[0] > 0.47 else 1] - obs
        return (
            np.clip(way / 0.04, -1, 1) if self.action_space.shape else np.argmax(self.MOVES @ way)
        )


def swing_up(obs: Any) -> float:
    """Pumps energy into the pendulum, and balances it near the top."""
    angle, spin = np.arctan2(obs[1], obs[0]), obs[2]
    if obs[0] > 0.85:
        return -10 * angle - 2 * spin
    return 2 * np.sign(spin + 1e-6) * np.clip(15 * (1 - obs[0]) - spin**2 / 2, -1, 1)


class Road(gym.Env[Any, Any]):
    """A car sees its offset, its heading and the bend. Each of 300 steps on the road pays 1."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (3,)), gym.spaces.Box(-1, 1, ())

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.offset, self.heading, self.steps = 0.0, 0.0, 0
        self.bends = 0.5 * np.sin(np.cumsum(self.np_random.uniform(0, 0.2, 301)))
        return np.float32([0, 0, self.bends[0]]), {}

    def step(self, action: Any) -> Any:
        self.heading += 0.2 * (float(action) - self.bends[self.steps])
        self.offset, self.steps = self.offset + 0.2 * self.heading, self.steps + 1
        obs = np.float32([self.offset, self.heading, self.bends[self.steps]])
        return obs, 1.0, abs(self.offset) > 1, self.steps == 300, {}


def drive(obs: Any) -> float:
    return obs[2] - obs[0] - 2 * obs[1]


def build(algorithm: str, env: Any, seed: int, hooks: Any = ()) -> Any:
    import hookrl

    spaces = env.observation_space, env.action_space
    return hookrl.get_policy(algorithm)(*spaces, {"seed": seed}, hooks=hooks)


def score(player: Any, env: Any) -> float:
    import hookrl

    return hookrl.evaluate(player, env, 50, seed=10**6).mean_return


def on_the_ledge(algorithm: str, steps: int, episodes: int) -> Callable[[int], dict[str, float]]:
    def measure(seed: int) -> dict[str, float]:
        import hookrl

        def env() -> Ledge:
            return Ledge(algorithm == "dqn")

        shown = hookrl.collect(env().guide, env, episodes, seed=100 * seed) if episodes else None
        hookrl.train(policy := build(algorithm, env(), seed), env, steps, demonstrations=shown)
        return {"% of goals": 100 * score(policy, env)}

    return measure


def with_gail(algorithm: str, steps: int) -> Callable[[int], dict[str, float]]:
    def measure(seed: int) -> dict[str, float]:
        import hookrl

        def unpaid() -> Any:
            return gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda reward: 0.0)

        shown = hookrl.collect(swing_up, "Pendulum-v1", 5, seed=100 * seed)
        gail = hookrl.get_extension("gail")({name: shown[name] for name in ("obs", "actions")})
        hookrl.train(policy := build(algorithm, unpaid(), seed, [gail]), unpaid, steps)
        chance = np.random.default_rng(0)
        players = policy, swing_up, lambda obs: chance.uniform(-2, 2)
        own, best, worst = (score(each, "Pendulum-v1") for each in players)
        return {
            "return": own,
            "expert": best,
            "% of its gain": 100 * (own - worst) / (best - worst),
        }

    return measure


def with_labels(labels: int, on_policy: bool) -> Callable[[int], dict[str, float]]:
    def measure(seed: int) -> dict[str, float]:
        import hookrl

        if on_policy:
            policy = build("bc", Road(), seed, [hookrl.get_extension("dagger")(drive)])
            hookrl.train(policy, Road, labels)
        else:
            shown = hookrl.collect(drive, Road, labels // 300, seed=100 * seed)
            hookrl.train(policy := build("bc", Road(), seed), shown, labels)
        return {"return": score(policy, Road), "expert": score(drive, Road)}

    return measure


def from_logs_to_online(seed: int) -> dict[str, float]:
    import hookrl

    class Returns(list[float]):
        @hookrl.hookimpl
        def on_episode_end(self, episode: Any) -> None:
            self.append(episode.episode_return)

    shop, returns = inventory.Inventory, Returns()
    policy = build("iql", shop(), seed, [returns])
    hookrl.train(policy, hookrl.collect(inventory.rule, shop, 100, seed=100 * seed), 5000)
    offline = score(policy, shop)
    hookrl.train(policy, shop, 15_000)
    worst = np.convolve(returns, np.ones(10) / 10, "valid").min()
    scores = {"rule": score(inventory.rule, shop), "from the logs": offline}
    return scores | {"worst ten episodes": worst, "at the end": score(policy, shop)}


ROWS = {
    "`dqn` on the ledge, 100,000 steps": on_the_ledge("dqn", 100_000, 0),
    "`dqn` with ten demonstrations": on_the_ledge("dqn", 100_000, 10),
    "`sac` on the ledge, 10,000 steps": on_the_ledge("sac", 10_000, 0),
    "`sac` with ten demonstrations": on_the_ledge("sac", 10_000, 10),
    "`ppo` + `gail` on Pendulum, 300,000 steps": with_gail("ppo", 300_000),
    "`sac` + `gail` on Pendulum, 15,000 steps": with_gail("sac", 15_000),
    "`bc` on the road, 3,000 labels": with_labels(3000, on_policy=False),
    "`bc` + `dagger` on the road, 3,000 labels": with_labels(3000, on_policy=True),
    "`iql` on the shop's logs, then 15,000 steps": from_logs_to_online,
}


def _measure(name: str, seed: int) -> dict[str, float]:
    return ROWS[name](seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="measure only the rows that match this")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(3))
    parser.add_argument("--jobs", type=int)
    arguments = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(arguments.jobs) as pool:
        names = [name for name in ROWS if re.search(arguments.only, name)]
        runs = {
            x: [pool.apply_async(_measure, (x, seed)) for seed in arguments.seeds] for x in names
        }
        for name, own in runs.items():
            results = [run.get() for run in own]
            for key in results[0]:
                each = [result[key] for result in results]
                cells = f"{np.mean(each):.0f} | {', '.join(f'{x:.0f}' for x in each)}"
                print(f"| {name} | {key} | {cells} |", flush=True)
                name = ""


if __name__ == "__main__":
    main()
