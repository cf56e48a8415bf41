"""Measures what the check of each environment step costs, as a share of the first DQN row."""

import statistics
import timeit
from typing import Any

import gymnasium as gym
from work import WORK
from worker import make_policy

import hookrl
from hookrl.core.runs.session import slot_of
from hookrl.core.teams.team import roster_of

ROUNDS, CALLS, STEPS = 9, 100_000, 20_000


def main() -> None:
    work = next(iter(WORK.values()))
    policy, env = make_policy(work), gym.make(work.env)
    hookrl.train(policy, work.env, work.warm_up)
    (arrays,) = slot_of(roster_of(policy)).session.feed.envs.lanes
    env.reset(seed=0)
    (obs, reward, *ends, info), (view,) = env.step(0), arrays.views["new_obs"]

    def unchecked(index: int, obs: Any, reward: Any, ends: Any, info: Any, call: Any) -> None:
        view[index], arrays.rewards[index], (terminated, truncated) = obs, reward, ends
        arrays.flags[index] = (1 if terminated else 0) | (2 if truncated else 0)

    def microseconds(write: Any) -> float:
        return (
            timeit.timeit(lambda: write(0, obs, reward, ends, info, None), number=CALLS)
            / CALLS
            * 1e6
        )

    checks, steps = [], []
    for _ in range(ROUNDS):
        checks.append(microseconds(arrays.write_step) - microseconds(unchecked))
        steps.append(hookrl.train(policy, work.env, STEPS, report_every=2000).seconds / STEPS * 1e6)
    check, step = statistics.median(checks), statistics.median(steps)
    print(f"The check takes {check:.2f} µs of a step of {step:.1f} µs: {check / step:.1%}.")


if __name__ == "__main__":
    main()
