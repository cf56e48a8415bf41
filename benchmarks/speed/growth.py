"""Shows what a larger buffer, more copies, a longer run and a run folder cost. Run it alone."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from memory import resident_mb
from work import WORK
from worker import make_policy

import hookrl

DQN = WORK["dqn"]


def ratio(base: Callable[[], Any], other: Callable[[], Any], rounds: int) -> float:
    """The median over interleaved rounds of the time of `other`, relative to `base`."""

    def seconds(function: Callable[[], Any]) -> float:
        started = time.perf_counter()
        function()
        return time.perf_counter() - started

    return statistics.median(seconds(other) / seconds(base) for _ in range(rounds))


def capacity(prioritized: bool) -> None:
    """Both buffers are full before they are timed."""

    def trainer(size: int) -> Callable[[], Any]:
        changes = {
            "replay_buffer_config": {"capacity": size, "prioritized_replay": prioritized},
            "num_steps_sampled_before_learning_starts": size,
        }
        policy = make_policy(DQN, **changes)
        hookrl.train(policy, DQN.env, size + 1000)
        return lambda: hookrl.train(policy, DQN.env, 6000, report_every=6000)

    kind = "prioritised" if prioritized else "uniform"
    print(f"{kind} replay, 10⁶ against 10⁴: {ratio(trainer(10**4), trainer(10**6), 11):.2f}×")


def copies() -> None:
    """The default `ppo`, whose rounds of 262,144 steps have 40,960 updates with either number."""
    env = gym.make("CartPole-v1")

    def trainer(count: int) -> Callable[[], Any]:
        config = {"num_envs": count, "seed": 0}
        policy = hookrl.get_policy("ppo")(env.observation_space, env.action_space, config)
        hookrl.train(policy, "CartPole-v1", 2**18)
        assert policy.num_grad_updates == 40_960
        return lambda: hookrl.train(policy, "CartPole-v1", 2**18)

    print(f"ppo, 1,024 copies against 64: {ratio(trainer(64), trainer(1024), 3):.2f}×")


def run_folder_and_memory() -> None:
    """Each round is a run of 100,000 steps with 50 reports, and the checkpoint at its end."""
    plain, kept, memory = make_policy(DQN), make_policy(DQN), []
    with tempfile.TemporaryDirectory() as folder:

        def without() -> None:
            hookrl.train(plain, DQN.env, 100_000, report_every=100_000)
            memory.append(resident_mb())

        def with_folder() -> None:
            hookrl.train(kept, DQN.env, 100_000, out=folder, eval_every=0)

        with_folder(), without()
        print(f"with a run folder against without: {ratio(without, with_folder, 9):.2f}×")
    print(f"memory after 100,000 and 1,000,000 steps: {memory[0]:,.0f} and {memory[-1]:,.0f} MB")


if __name__ == "__main__":
    os.environ["TF_NUM_INTRAOP_THREADS"] = "1"
    run_folder_and_memory()
    capacity(prioritized=False)
    capacity(prioritized=True)
    copies()
