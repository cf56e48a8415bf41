"""The work that every library is given, once in hookrl's words and once in the peers'."""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

from gymnasium import spaces
from synthetic import SPACES, synthetic_id

_NATURE_CNN, _SMALL_CNN = ((32, 8, 4), (64, 4, 2), (64, 3, 1)), ((16, 3, 1),)


@dataclasses.dataclass(frozen=True)
class Work:
    """The first `warm_up` of the steps are not in the rate: they fill replay, and they compile.

    `flops` is the matrix arithmetic of the updates, for each environment step. With `seconds`, the
    steps after the warm-up are repeated for that long. `encoder` has the convolutions and the dense
    layers that all of a peer's heads share.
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
    seconds: float = 0
    encoder: tuple[Any, Any] | None = None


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
        encoder=(_SMALL_CNN, ()),
    )


class Cell(NamedTuple):
    """One point of the grid. Its `str` is its name, as in ppo/84x84x4/lstm/16/256."""

    algorithm: str
    observations: str
    memory: str
    copies: int
    batch: int

    def __str__(self) -> str:
        return "/".join(map(str, self))


def _encoder(kind: str) -> tuple[Any, int, int, int]:
    """Its convolutions, its features, its operations for a row, and those of its first layer."""
    space = SPACES[kind]
    if len(space.shape or ()) < 3:
        return (), spaces.flatdim(space), 0, 0
    (side, _, channels), costs = space.shape, []
    filters = _NATURE_CNN if side > 10 else _SMALL_CNN
    for count, kernel, stride in filters:
        side = (side - kernel) // stride + 1
        costs.append(side**2 * _pass(kernel**2 * channels, count))
        channels = count
    return filters, side**2 * channels, sum(costs), costs[0]


def cell_work(cell: Cell, epochs: int = 4, length: int = 0, width: int = 0, lstm: int = 64) -> Work:
    """Each algorithm has Stable-Baselines3's default layers, unless they have a `width`."""
    algorithm, kind, memory, copies, batch = cell
    filters, features, convolving, first = _encoder(kind)
    has_critics, is_large = algorithm in ("sac", "td3", "tqc"), filters == _NATURE_CNN
    hiddens = [512] if is_large and not has_critics else [width or (256 if has_critics else 64)] * 2
    dense, first = _pass(features, *hiddens), first or _pass(features, hiddens[0])
    config: dict[str, Any] = {"num_envs": copies, "model.fcnet_hiddens": hiddens}
    peer: dict[str, Any] = {"batch_size": batch, "policy_kwargs": {"net_arch": hiddens}}
    shared: list[int] = []
    if memory == "lstm":
        config |= {"model.use_lstm": True, "model.lstm_cell_size": lstm}
        dense += _pass(hiddens[-1] + lstm, 4 * lstm)
    if algorithm == "a2c":  # One update, on the whole rollout.
        length, epochs = max(1, peer.pop("batch_size") // copies), 1
    if algorithm in ("ppo", "a2c"):
        length = length or max(math.ceil(max(batch, 256) / copies), 16 if memory == "lstm" else 1)
        config |= {"rollout_fragment_length": length, "minibatch_size": batch, "num_epochs": epochs}
        peer |= {"n_steps": length} | ({"n_epochs": epochs} if algorithm == "ppo" else {})
        flops = (3 * (convolving + dense) - first) * epochs * (1 if filters else 2)
        if filters:
            config |= {"vf_share_layers": True, "model.fcnet_activation": "relu"}
            peer["policy_kwargs"]["net_arch"], shared = [], hiddens
        if memory == "lstm":
            peer["policy_kwargs"] |= {"lstm_hidden_size": lstm}
        if memory == "lstm" and filters:
            peer["policy_kwargs"] |= {"shared_lstm": True, "enable_critic_lstm": False}
        start = 0
    else:
        length, start = (4 if (algorithm, copies) == ("dqn", 1) else 1), 64 * min(copies, 16)
        config |= {"train_batch_size": batch, "rollout_fragment_length": length, "n_step": 1}
        config |= {"num_steps_sampled_before_learning_starts": start}
        config |= {"replay_buffer_config.capacity": 20_480, "model.fcnet_use_layernorm": False}
        peer |= {"train_freq": length, "learning_starts": start, "buffer_size": 20_480}
        flops = 4 * (convolving + dense) - first
        if has_critics:
            config |= {"exploration_config.random_timesteps": start}
            # td3's actor and the critic that it asks learn at every other update.
            flops = 12 * dense - 1.5 * first * (not filters)
            flops += 0 if algorithm == "td3" else 4 * dense - 1.5 * first * (not filters)
            flops += (6 * convolving - first) if filters else 0
        else:
            config |= {"exploration_config": {"epsilon_timesteps": 1, "final_epsilon": 0.05}}
            peer |= {"exploration_fraction": 1e-12, "target_update_interval": 2048}
            config |= {"grad_clip": 10, "target_network_update_freq": 2048}
        if has_critics and filters:
            config["model.share_encoder"] = peer["policy_kwargs"]["share_features_extractor"] = True
        flops *= batch / (length * copies)
    return Work(
        str(cell),
        "simple_q" if algorithm == "dqn" else algorithm,
        synthetic_id(kind, is_discrete=not has_critics),
        start + 3 * length * copies if start else 2 * length * copies,
        start + length * copies,
        config,
        peer,
        flops,
        ("sb3",) if algorithm == "ppo" or memory != "lstm" else (),
        seconds=1,
        encoder=(filters, shared) if filters else None,
    )


def _row(title: str, cell: Cell, env: str | None = None, **sizes: int) -> Work:
    work = cell_work(cell, **sizes)
    return dataclasses.replace(work, title=title, env=env or work.env, seconds=6)


def work_named(name: str) -> Work:
    """A row, or any cell of the grid."""
    if name in WORK:
        return WORK[name]
    algorithm, kind, memory, copies, batch = name.split("/")
    return cell_work(Cell(algorithm, kind, memory, int(copies), int(batch)))


def _stepwise(work: Work) -> Work:
    """As on Windows."""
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


def _on_pendulum(algorithm: str, in_graph: bool) -> Work:
    """The sizes of RLtools' own benchmark. In the graph, it has its Pendulum in C++."""
    cell = Cell(algorithm, "vector", "none", *((1, 100) if algorithm == "sac" else (4, 256)))
    work = cell_work(cell, epochs=2, length=1024, width=64)
    passes = 16 * 100 if algorithm == "sac" else 2 * 3 * 2
    return dataclasses.replace(
        work,
        title=f"{algorithm.upper()}, 64×64, Pendulum{' in the graph' * in_graph}",
        env=f"{'tensor/' * in_graph}Pendulum-v1",
        flops=passes * _pass(3, 64, 64, 1),
        peers=("rltools",) if in_graph else ("sb3", "sbx", "rltools"),
    )


_SMALL_DQN = _dqn("DQN, CartPole, 64×64", 16_384, 64, 32, 4, 1)
LONG_DQN = _dqn("DQN, CartPole, 64×64, 100,000 steps", 100_000, 64, 32, 4, 1)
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
    "td3": _row("TD3, HalfCheetah", Cell("td3", "vector", "none", 1, 256), "HalfCheetah-v5"),
    "tqc": _row("TQC, HalfCheetah", Cell("tqc", "vector", "none", 1, 256), "HalfCheetah-v5"),
    "wide-ppo": _row(
        "PPO, 2,835 floats", Cell("ppo", "wide", "none", 8, 64), epochs=10, length=128
    ),
    "lstm-ppo": _row(
        "PPO with LSTMs of 256, CartPole",
        Cell("ppo", "vector", "lstm", 8, 128),
        "CartPole-v1",
        epochs=10,
        length=128,
        lstm=256,
    ),
    "image-ppo": _row("PPO, 84×84×4 images", Cell("ppo", "84x84x4", "none", 8, 256), length=128),
    "minatar": _minatar(),
    "atari": _atari(),
    "stepwise-dqn": _stepwise(_SMALL_DQN),
    "tensor-dqn": dataclasses.replace(
        _dqn("DQN, 64×64, CartPole in the graph", 49_152, 64, 32, 4, 1),
        env="tensor/CartPole-v1",
        peers=("sb3",),
    ),
    "small-sac": _on_pendulum("sac", in_graph=False),
    "tensor-sac": _on_pendulum("sac", in_graph=True),
    "pendulum-ppo": _on_pendulum("ppo", in_graph=False),
    "tensor-pendulum-ppo": _on_pendulum("ppo", in_graph=True),
    "tensor-ppo": _on_64_copies("ppo", {}, {"agent_kwargs": {"activation": "tanh"}}),
    "tensor-pqn": _on_64_copies("pqn", {}, {}),
}
