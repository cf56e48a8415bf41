"""Times the wait from the imports to the first step, with a cold cache and with a warm one."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

from work import WORK

ROWS, PAIRS = ("dqn", "ppo", "sac"), 3


def first_step(name: str, seed: int) -> None:
    """Print the wait, in a process of its own. The learning rate changes with the seed."""
    import gymnasium as gym

    import hookrl

    work = WORK[name]
    policy_class, train = hookrl.get_policy(work.algorithm), hookrl.train
    started = time.perf_counter()

    class Timed(gym.Wrapper[Any, Any, Any, Any]):
        def step(self, action: Any) -> Any:
            print(time.perf_counter() - started, flush=True)
            os._exit(0)

    env, config = gym.make(work.env), {**work.config, "seed": seed, "lr": 1e-3 / (1 + seed)}
    policy = policy_class(env.observation_space, env.action_space, config)
    train(policy, lambda: Timed(gym.make(work.env)), work.steps)


def waits(name: str) -> list[float]:
    """Those of two runs with different seeds, which share a new cache."""
    with tempfile.TemporaryDirectory() as cache:
        env = {**os.environ, "HOOKRL_CACHE": cache}
        commands = [[sys.executable, __file__, name, str(seed)] for seed in (0, 1)]
        runs = [subprocess.run(x, env=env, check=True, capture_output=True) for x in commands]
    return [float(run.stdout.split()[-1]) for run in runs]


def main() -> None:
    print("| work | first (s) | second (s) | share |\n|---|--:|--:|--:|")
    for name in ROWS:
        pairs = [waits(name) for _ in range(PAIRS)]
        first, second = (statistics.median(each) for each in zip(*pairs, strict=True))
        print(f"| {WORK[name].title} | {first:.1f} | {second:.1f} | **{second / first:.0%}** |")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        first_step(sys.argv[1], int(sys.argv[2]))
    else:
        main()
