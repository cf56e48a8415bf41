"""What other processes, overlapping updates and EnvPool gain. Run it on an idle machine."""

import statistics
import time
from typing import Any

from synthetic import synthetic_id

ROUNDS = 3
ASYNC = {"gym_env_vectorize_mode": "async"}
AT_ONCE = {"num_steps_sampled_before_learning_starts": 100}
WAITING = synthetic_id("vector", is_discrete=False, seconds=0.004)
OVERLAP, LARGE = {"overlap_updates": True}, {**AT_ONCE, "train_batch_size": 256}
ROLLOUTS = {"num_envs": 16, "rollout_fragment_length": 128, "num_epochs": 1}
# Each has its algorithm, its steps, and the environments and configs that it compares.
COMPARISONS: dict[str, tuple[str, int, dict[str, tuple[str, dict[str, Any]]]]] = {
    "`sac`, a simulator that waits 4 ms": (
        "sac",
        600,
        {"in turn": (WAITING, AT_ONCE), "`overlap_updates`": (WAITING, AT_ONCE | OVERLAP)},
    ),
    "the same with batches of 256": (
        "sac",
        600,
        {"in turn": (WAITING, LARGE), "`overlap_updates`": (WAITING, LARGE | OVERLAP)},
    ),
    "`ppo`, 16 copies of Ant": (
        "ppo",
        16_384,
        {
            "in turn": ("Ant-v5", ROLLOUTS),
            "`async`, a process for each copy": (
                "Ant-v5",
                ROLLOUTS | ASYNC | {"num_env_processes": 16},
            ),
            "`async`": ("Ant-v5", ROLLOUTS | ASYNC),
            "EnvPool": ("envpool/Ant-v5", ROLLOUTS),
        },
    ),
}


def rates(algorithm: str, steps: int, ways: dict[str, tuple[str, Any]]) -> dict[str, float]:
    """The median of some rounds in which the ways take turns, after one that warms them up."""
    import hookrl
    from hookrl.core.envs.ids import make_env

    policies, found = {}, {name: list[float]() for name in ways}
    for name, (env_id, config) in ways.items():
        env = make_env(env_id)
        spaces = env.observation_space, env.action_space
        policies[name] = hookrl.get_policy(algorithm)(*spaces, {"seed": 0, **config})
    for _ in range(1 + ROUNDS):
        for name, policy in policies.items():
            started = time.perf_counter()
            hookrl.train(policy, ways[name][0], steps, report_every=steps)
            found[name].append(steps / (time.perf_counter() - started))
    return {name: statistics.median(own[1:]) for name, own in found.items()}


if __name__ == "__main__":
    print("| work | how the copies step | steps/s | |\n|---|---|--:|--:|")
    for title, comparison in COMPARISONS.items():
        measured = rates(*comparison)
        for name, rate in measured.items():
            ratio = f"**{rate / measured['in turn']:.2f}×**" if name != "in turn" else ""
            print(f"| {'' if ratio else title} | {name} | {rate:,.0f} | {ratio} |", flush=True)
