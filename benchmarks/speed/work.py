"""The work that every library is given, once in hookrl's words and once in the peers'."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Work:
    """`warm_up` steps are taken untimed: they fill replay, and they compile."""

    title: str
    algorithm: str
    env: str
    steps: int
    warm_up: int
    config: dict[str, Any]
    peer: dict[str, Any]


def _dqn(
    title: str, steps: int, width: int, batch: int, period: int, updates: int, start: int
) -> Work:
    config = {
        "lr": 1e-3,
        "grad_clip": 10,
        "model.fcnet_hiddens": [width, width],
        "train_batch_size": batch,
        "rollout_fragment_length": period,
        "updates_per_iteration": updates,
        "num_steps_sampled_before_learning_starts": start,
        "target_network_update_freq": 512,
        "exploration_config": {"epsilon_timesteps": 1000, "final_epsilon": 0.05},
    }
    peer = {
        "learning_rate": 1e-3,
        "policy_kwargs": {"net_arch": [width, width]},
        "batch_size": batch,
        "buffer_size": 100_000,
        "train_freq": period,
        "gradient_steps": updates,
        "learning_starts": start,
        "target_update_interval": 512,
        "exploration_fraction": 1000 / steps,
        "exploration_final_eps": 0.05,
    }
    return Work(title, "simple_q", "CartPole-v1", steps, start + 256, config, peer)


WORK = {
    "dqn": _dqn("DQN, CartPole, 64×64", 100_000, 64, 32, 4, 1, 1024),
}
