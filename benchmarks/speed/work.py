"""The work that every library is given, once in hookrl's words and once in the peers'."""

import dataclasses
import itertools
from typing import Any


@dataclasses.dataclass(frozen=True)
class Work:
    """The first `warm_up` of the steps are not in the rate: they fill replay, and they compile.

    `flops` is the matrix arithmetic of the updates, for each environment step.
    """

    title: str
    algorithm: str
    env: str
    steps: int
    warm_up: int
    config: dict[str, Any]
    peer: dict[str, Any]
    flops: float = 0
    peers: tuple[str, ...] = ("sb3", "sbx")
    execution: str = "auto"


def _pass(*widths: int) -> int:
    """The operations of one row's forward pass. A backward pass costs two of them."""
    return 2 * sum(a * b for a, b in itertools.pairwise(widths))


def _dqn(title: str, steps: int, width: int, batch: int, period: int, updates: int) -> Work:
    config = {
        "lr": 1e-3,
        "grad_clip": 10,
        "model.fcnet_hiddens": [width, width],
        "train_batch_size": batch,
        "rollout_fragment_length": period,
        "updates_per_iteration": updates,
        "num_steps_sampled_before_learning_starts": 1024,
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
        "learning_starts": 1024,
        "target_update_interval": 512,
        "exploration_fraction": 1000 / steps,
        "exploration_final_eps": 0.05,
    }
    flops = 4 * _pass(4, width, width, 2) * batch * updates / period
    return Work(title, "simple_q", "CartPole-v1", steps, 1280, config, peer, flops)


def _atari() -> Work:
    base = _dqn("DQN, Atari Pong", 1000, 512, 32, 4, 1)
    config = {**base.config, "model.fcnet_hiddens": [512], "model.framestack": 4}
    config.update({"replay_buffer_config.capacity": 10_000})
    config["num_steps_sampled_before_learning_starts"] = 200
    peer = {**base.peer, "policy_kwargs": {}, "buffer_size": 10_000, "learning_starts": 200}
    convolutions = 400 * _pass(256, 32) + 81 * _pass(512, 64) + 49 * _pass(576, 64)
    flops = 4 * (convolutions + _pass(3136, 512, 6)) * 32 / 4
    return Work(base.title, "simple_q", "ALE/Pong-v5", 1000, 240, config, peer, flops, ("sb3",))


def _minatar() -> Work:
    base = _dqn("DQN, MinAtar Breakout", 6144, 128, 32, 4, 1)
    flops = 4 * (64 * _pass(36, 16) + _pass(1024, 128, 3)) * 32 / 4
    return dataclasses.replace(
        base,
        env="MinAtar/Breakout-v1",
        config={**base.config, "model.fcnet_hiddens": [128]},
        peer={**base.peer, "policy_kwargs": {"net_arch": [128]}},
        flops=flops,
        peers=("sb3",),
    )


def _stepwise(work: Work) -> Work:
    """As on Windows, and with runners or a GPU."""
    title = f"{work.title}, stepwise"
    return dataclasses.replace(work, title=title, peers=("sb3",), execution="stepwise")


def _on_64_copies(algorithm: str, config: dict[str, Any], peer: dict[str, Any]) -> Work:
    config |= {"num_envs": 64, "rollout_fragment_length": 64, "minibatch_size": 256}
    peer |= {"num_envs": 64, "num_steps": 64, "num_minibatches": 16, "num_epochs": 4}
    title = f"{algorithm.upper()}, 64 CartPoles in the graph"
    steps, config["num_epochs"] = (51 * 4096, 4096), 4
    models = _pass(4, 64, 64, 2) + (_pass(4, 64, 64, 1) if algorithm == "ppo" else 0)
    flops = 3 * models * config["num_epochs"]
    return Work(title, algorithm, "tensor/CartPole-v1", *steps, config, peer, flops, ("rejax",))


_SMALL_DQN = _dqn("DQN, CartPole, 64×64", 16_384, 64, 32, 4, 1)
_PPO = Work(
    "PPO, CartPole",
    "ppo",
    "CartPole-v1",
    16_384,
    512,
    {"num_envs": 8, "rollout_fragment_length": 32, "minibatch_size": 256, "num_epochs": 20},
    {"n_steps": 32, "batch_size": 256, "n_epochs": 20},
    3 * (_pass(4, 64, 64, 2) + _pass(4, 64, 64, 1)) * 20,
)
WORK = {
    "dqn": _SMALL_DQN,
    "wide-dqn": _dqn("DQN, CartPole, 256×256", 5120, 256, 64, 256, 128),
    "ppo": _PPO,
    "sac": Work(
        "SAC, Pendulum",
        "sac",
        "Pendulum-v1",
        600,
        110,
        {
            "num_steps_sampled_before_learning_starts": 100,
            "exploration_config.random_timesteps": 100,
            "model.fcnet_use_layernorm": False,
            "train_batch_size": 256,
            "n_step": 1,
        },
        {"learning_starts": 100, "buffer_size": 100_000},
        # The actor: 1 pass for the target and 3 to learn. Each critic: 1, 3, and 2 for the actor.
        256 * (4 * _pass(3, 256, 256, 2) + 12 * _pass(4, 256, 256, 1)),
    ),
    "minatar": _minatar(),
    "atari": _atari(),
    "stepwise-dqn": _stepwise(_SMALL_DQN),
    "stepwise-ppo": _stepwise(_PPO),
    "tensor-dqn": dataclasses.replace(
        _dqn("DQN, 64×64, CartPole in the graph", 49_152, 64, 32, 4, 1),
        env="tensor/CartPole-v1",
        peers=("sb3",),
    ),
    "tensor-ppo": _on_64_copies("ppo", {}, {"agent_kwargs": {"activation": "tanh"}}),
    "tensor-pqn": _on_64_copies("pqn", {}, {}),
    "long-dqn": dataclasses.replace(
        _dqn("DQN, CartPole, 64×64, 100,000 steps", 100_000, 64, 32, 4, 1), peers=("sb3",)
    ),
}
