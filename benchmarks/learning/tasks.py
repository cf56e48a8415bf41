"""The rows of the learning table."""

import dataclasses
from collections.abc import Callable
from typing import Any

from environments import BITS, BLIND_CARTPOLE, BLIND_PENDULUM, MAZE, SPEEDING_CHEETAH

# Gives the mean of another row, by its name.
MeanOf = Callable[[str], float]


@dataclasses.dataclass(frozen=True)
class Task:
    """One row. Its `config` lies over the algorithm's preset for `preset`, or else for `env`.

    Attributes:
        target: the least that the mean should be, or a function that works it out from other rows.
        ceiling: the most that it should be.
        measure: `"return"`, `"success"` or `"cost"`.
        is_offline: whether it learns from nine parts random steps and one part expert.
    """

    algorithm: str
    env: str
    steps: int
    target: float | Callable[[MeanOf], float] | None = None
    published: str = ""
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    note: str = ""
    hooks: tuple[str, ...] = ()
    preset: str = ""
    ceiling: float | None = None
    measure: str = "return"
    is_offline: bool = False

    @property
    def label(self) -> str:
        return " + ".join([self.algorithm, *self.hooks]) + self.note

    @property
    def name(self) -> str:
        return f"{self.label} {self.env}"


def twice_sac(mean_of: MeanOf) -> float:
    return 2 * mean_of("sac Walker2d-v5")


def two_thirds_from_bc_to_the_expert(mean_of: MeanOf) -> float:
    return (mean_of("bc Pendulum-v1") + 2 * mean_of("sac Pendulum-v1")) / 3


PENDULUM = "Pendulum-v1"
_BLIND = {
    "clip_param": [[0, 0.2], [200_000, 0.05]],
    "rollout_fragment_length": 64,
    "minibatch_size": 256,
    "lr_schedule": [[0, 2e-3], [200_000, 0]],
    "observation_filter": "MeanStdFilter",
    "normalize_rewards": True,
    "model.fcnet_hiddens": [32],
}
_LSTM = {"model.use_lstm": True, "model.lstm_cell_size": 32, "model.max_seq_len": 8}
_MEMORY = {"model.use_lstm": True}
_BITS = {"gamma": 0.9, "lr": 1e-3, "train_batch_size": 128, "model.fcnet_hiddens": [256]}
_MAZE = {
    "gamma": 0.98,
    "lr": 1e-3,
    "n_step": 3,
    "train_batch_size": 128,
    "model.fcnet_hiddens": [128, 128],
    "observation_filter": "MeanStdFilter",
}
_CHEETAH = {
    "gamma": 0.95,
    "num_envs": 2,
    "rollout_fragment_length": 1000,
    "minibatch_size": 200,
    "lr_schedule": [[0, 1e-3], [400_000, 1e-4]],
    "observation_filter": "MeanStdFilter",
}
_LIMIT = {**_CHEETAH, "extensions.lagrangian.limit": 500}

TASKS = [
    Task("dqn", "CartPole-v1", 50_000, 475, "500"),
    Task("dqn", "Acrobot-v1", 100_000, -85, "-76.6"),
    Task("dqn", "MountainCar-v0", 120_000, -115, "-100.8"),
    Task("dqn", "LunarLander-v3", 100_000, 154, "154"),
    Task("ppo", "CartPole-v1", 100_000, 495, "500"),
    Task("ppo", PENDULUM, 100_000, -190, "-172"),
    Task("ppo", "LunarLander-v3", 1_000_000, 230, "242"),
    Task("ppo", "Hopper-v5", 500_000, 2100, "2410 (on v3)"),
    Task("sac", PENDULUM, 20_000, -170, "-157"),
    Task("td3", PENDULUM, 20_000, -170, "-152"),
    Task("pqn", "CartPole-v1", 500_000, 475),
    Task("a2c", "CartPole-v1", 500_000, 475),
    Task("ppo", BLIND_CARTPOLE, 200_000, 450, "", _BLIND | _LSTM, " with an LSTM"),
    Task("ppo", BLIND_CARTPOLE, 200_000, config=_BLIND),
    Task("tqc", PENDULUM, 20_000, -170),
    Task("crossq", PENDULUM, 20_000, -170),
    Task("crossq", "Walker2d-v5", 100_000, twice_sac, "about 3,900 (on v4)"),
    Task("sac", "Walker2d-v5", 100_000, None, "about 700 (on v4)"),
    Task("sac", BLIND_PENDULUM, 50_000, -200, "", _MEMORY, " with an LSTM", preset=PENDULUM),
    Task("sac", BLIND_PENDULUM, 50_000, ceiling=-400, preset=PENDULUM),
    Task("sac", PENDULUM, 1500, -200, hooks=("dyna",)),
    Task("sac", PENDULUM, 3000, ceiling=-200, note=", stopped early"),
    Task("sac", PENDULUM, 1500, config={"updates_per_iteration": 10}, note=", 10 updates a step"),
    Task("iql", PENDULUM, 15_000, two_thirds_from_bc_to_the_expert, is_offline=True),
    Task("bc", PENDULUM, 15_000, is_offline=True),
    Task("dqn", BITS, 50_000, 90, config=_BITS, hooks=("her",), measure="success"),
    Task("dqn", BITS, 50_000, ceiling=10, config=_BITS, measure="success"),
    Task("sac", MAZE, 40_000, 90, config=_MAZE, hooks=("her",), measure="success"),
    Task(
        "ppo",
        SPEEDING_CHEETAH,
        400_000,
        450,
        "",
        _LIMIT,
        hooks=("lagrangian",),
        ceiling=550,
        measure="cost",
    ),
    Task("ppo", SPEEDING_CHEETAH, 400_000, config=_CHEETAH, measure="cost"),
]
