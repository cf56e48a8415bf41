"""Measures the memory that dropped policies keep, and that saving and resuming replay takes."""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from memory import resident_mb

import hookrl
from hookrl.core.runs.session import slot_of
from hookrl.core.teams.team import roster_of

POLICIES, CAPACITY = 15, 250_000
# A step of two such observations takes about 2 kB, so that 500,000 steps take 1 GB.
WIDTH, GIGABYTE = 248, 500_000


class Wide(gym.Env[Any, Any]):
    observation_space = gym.spaces.Box(0, 1, (WIDTH,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self.np_random.random(WIDTH, np.float32), {}

    def step(self, action: Any) -> Any:
        obs = self.np_random.random(WIDTH, np.float32)
        return obs, float(action), bool(obs[0] < 0.01), False, {}


def make_policy(env: gym.Env[Any, Any], capacity: int, seed: int = 0) -> Any:
    config = {
        "seed": seed,
        "replay_buffer_config.capacity": capacity,
        "rollout_fragment_length": 64,
    }
    return hookrl.get_policy("simple_q")(env.observation_space, env.action_space, config)


def dropped(wide: bool) -> None:
    """Nothing here asks for a garbage collection."""
    factory: Any = Wide if wide else lambda: gym.make("CartPole-v1")
    sizes = []
    for seed in range(POLICIES):
        hookrl.train(make_policy(factory(), CAPACITY, seed), factory, CAPACITY)
        sizes.append(resident_mb())
        print(f"policy {seed + 1}: {sizes[-1]:,.0f} MB", flush=True)
    print(f"The last is {sizes[-1] - sizes[0]:,.0f} MB above the first.")


def mappings() -> None:
    """Each policy is another program, and the first one is kept and trained throughout."""
    env = gym.make("CartPole-v1")

    def small(width: int) -> Any:
        config = {"model.fcnet_hiddens": [width], "num_steps_sampled_before_learning_starts": 50}
        return hookrl.get_policy("simple_q")(env.observation_space, env.action_space, config)

    kept, counts = small(4), []
    for number in range(1, 301):
        hookrl.train(small(4 + number), env, 100)
        counts.append(Path("/proc/self/maps").read_bytes().count(b"\n"))
        if number % 50 == 0:
            hookrl.train(kept, "CartPole-v1", 100)
            span = f"{min(counts[-50:]):,} to {max(counts[-50:]):,} mappings"
            print(f"up to policy {number}: {span}, {resident_mb():,.0f} MB", flush=True)


def one_process(what: str, capacity: int, folder: str) -> None:
    if what == "train":
        result = hookrl.train(
            make_policy(Wide(), capacity), Wide, GIGABYTE, out=folder, eval_every=0
        )
    else:
        result = hookrl.resume(folder, GIGABYTE + 5000, env=Wide)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(slot_of(roster_of(result.policy)).session.groups["main"].store.bytes / 1e6, peak / 1e6)


def saved() -> None:
    peaks: dict[str, list[float]] = {"train": [], "resume": []}
    for capacity in (1000, GIGABYTE):
        with tempfile.TemporaryDirectory() as folder:
            for what, found in peaks.items():
                command = [
                    sys.executable,
                    __file__,
                    what,
                    "--capacity",
                    str(capacity),
                    "--out",
                    folder,
                ]
                done = subprocess.run(command, capture_output=True, text=True, check=True)
                buffer, peak = map(float, done.stdout.split())
                print(f"{what}, with a buffer of {buffer:,.0f} MB: peak {peak:,.0f} MB", flush=True)
                found.append(peak)
    for what, (tiny, large) in peaks.items():
        print(f"{what}: {large - tiny:,.0f} MB above the run with a tiny buffer")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    choices = ["dropped", "dropped-wide", "mappings", "saved", "train", "resume"]
    parser.add_argument("what", choices=choices)
    parser.add_argument("--capacity", type=int, help="for the processes that `saved` starts")
    parser.add_argument("--out", help="for the processes that `saved` starts")
    arguments = parser.parse_args()
    if arguments.what.startswith("dropped"):
        dropped(wide=arguments.what == "dropped-wide")
    elif arguments.what == "mappings":
        mappings()
    elif arguments.what == "saved":
        saved()
    else:
        one_process(arguments.what, arguments.capacity, arguments.out)
