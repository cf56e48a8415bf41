"""The rows of the learning table."""

import dataclasses
from collections.abc import Callable
from typing import Any

from environments import (
    BITS,
    BLIND_CARTPOLE,
    BLIND_PENDULUM,
    BREAKOUT,
    CONNECT_FOUR,
    CONTROL,
    DOOR_KEY,
    MAZE,
    POPGYM,
    SPEEDING_CHEETAH,
    SPREAD,
    TALK,
    TIC_TAC_TOE,
    TWO_STEPS,
)

# Gives the mean of another row, by its name.
MeanOf = Callable[[str], float]


@dataclasses.dataclass(frozen=True)
class Task:
    """One row. Its `config` lies over the algorithm's preset for `env`, if there is one.

    Attributes:
        target: the least that the mean should be, or a function that works it out from other rows.
        ceiling: the most that it should be.
        measure: `"return"`, `"success"`, `"cost"`, or against random moves `"wins"` or `"losses"`.
        episodes: how many are played to measure it.
        halfway_target: the least that it should be after half of the steps, as a second row.
        replayed_with: other keys for the final weights to play with, as a second row, by its note.
        learners: if given, each agent has its own policy, and these learn.
        is_offline: whether it learns from nine parts random steps and one part expert.
        in_other_units: whether each seed draws other units, from which returns are converted back.
    """

    algorithm: str
    env: str
    steps: int
    target: float | Callable[[MeanOf], float] | None = None
    published: str = ""
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    note: str = ""
    hooks: tuple[str, ...] = ()
    ceiling: float | None = None
    measure: str = "return"
    episodes: int = 50
    halfway_target: float | None = None
    replayed_with: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    learners: tuple[str, ...] = ()
    is_offline: bool = False
    in_other_units: bool = False
    seeds: int = 3

    @property
    def label(self) -> str:
        return " + ".join([self.algorithm, *self.hooks]) + self.note

    @property
    def has_curve(self) -> bool:
        """Self-play's returns add up to zero, and the two-step game is learnt from random moves."""
        is_flat = self.is_offline or "self_play" in self.hooks or self.env == TWO_STEPS
        return not (is_flat or self.in_other_units)

    @property
    def name(self) -> str:
        steps = f" {self.steps}" if self.algorithm == "auto" else ""
        return f"{self.label} {self.env}{steps}" + (
            ", in other units" if self.in_other_units else ""
        )


def two_thirds_from_bc_to_the_expert(mean_of: MeanOf) -> float:
    return (mean_of("bc Pendulum-v1") + 2 * mean_of("sac Pendulum-v1")) / 3


def two_thirds_of_the_cost_with_a_frozen_speaker(mean_of: MeanOf) -> float:
    return 2 / 3 * mean_of(f"ppo + central_critic, speaker untrained {TALK}")


PENDULUM, CHEETAH_RUN = "Pendulum-v1", f"{CONTROL}cheetah-run-v0"
_BLIND = {
    "gamma": 0.99,
    "clip_param": [[0, 0.2], [200_000, 0.05]],
    "rollout_fragment_length": 64,
    "minibatch_size": 256,
    "lr_schedule": [[0, 2e-3], [200_000, 0]],
    "model.fcnet_hiddens": [32],
}
_LSTM = {"model.use_lstm": True, "model.lstm_cell_size": 32, "model.max_seq_len": 8}
NARROW = {"model.fcnet_hiddens": [128, 128]}
_MEMORY = {"model.use_lstm": True}
_NO_PLANS = {"iterations": 0}
_OFF_AT_THE_END = {", planner off after training": _NO_PLANS}
_FEW_UPDATES = {"target_network_update_freq": 100}
_BITS = {"gamma": 0.9, "n_step": 1, "model.fcnet_hiddens": [256]}
_MAZE = {
    "gamma": 0.98,
    "lr": 1e-3,
    "n_step": 3,
    "train_batch_size": 128,
    "model.fcnet_hiddens": [128, 128],
}
_CHEETAH = {
    "gamma": 0.95,
    "num_envs": 2,
    "rollout_fragment_length": 1000,
    "minibatch_size": 200,
    "lr_schedule": [[0, 1e-3], [400_000, 1e-4]],
}
_LIMIT = {**_CHEETAH, "extensions.lagrangian.cost_limit": 500}
# As in examples/two_step_game.py.
_TWO_STEPS = {
    "exploration_config.final_epsilon": 1.0,
    "lr": 5e-4,
    "target_network_update_freq": 400,
    "num_steps_sampled_before_learning_starts": 100,
    "rollout_fragment_length": 2,
}
_VDN = {**_TWO_STEPS, "extensions.qmix.mixer": "vdn"}
_MIXED = ("agent_id", "qmix")
_SELF_PLAY = ("action_mask", "self_play")
# Published for SAC, and for SimbaV2.
_ON_CONTROL = {
    "cheetah-run": ("310", "642"),
    "walker-run": ("340", "680"),
    "reacher-hard": ("161", "919"),
    "quadruped-walk": ("55", "804"),
}

# Each has a table in docs/learning.md, in this order.
SECTIONS = {
    "Standard tasks": [
        Task("simple_q", "CartPole-v1", 100_000, 475),
        Task("dqn", "CartPole-v1", 100_000, 475, "500"),
        Task("dqn", "Acrobot-v1", 200_000, -85, "-76.6"),
        Task("dqn", "MountainCar-v0", 240_000, -115, "-100.8"),
        Task("dqn", "LunarLander-v3", 200_000, 154, "154"),
        Task("pqn", "CartPole-v1", 500_000, 475),
        Task("a2c", "CartPole-v1", 500_000, 475),
        Task("ppo", "CartPole-v1", 200_000, 495, "500"),
        Task("ppo", PENDULUM, 200_000, -190, "-172"),
        Task("ppo", "LunarLander-v3", 2_000_000, 230, "242"),
        Task("ppo", "Hopper-v5", 1_000_000, 2100, "2410 (on v3)"),
        Task("sac", PENDULUM, 40_000, -170, "-157"),
        Task("sac", "Walker2d-v5", 100_000, None, "about 700 (on v4)"),
        Task("td3", PENDULUM, 40_000, -170, "-152"),
        Task("ddpg", PENDULUM, 20_000),
        Task("tqc", PENDULUM, 20_000, -170),
        Task("crossq", PENDULUM, 20_000, -170),
        Task("crossq", "Walker2d-v5", 100_000, 2200, "about 3,900 (on v4)"),
    ],
    "DeepMind Control": [
        Task(algorithm, f"{CONTROL}{name}-v0", 50_000, published=published[place], episodes=10)
        for place, algorithm in enumerate(["sac", "simba"])
        for name, published in _ON_CONTROL.items()
    ],
    "Other units": [],  # Filled in below.
    "Chosen by auto": [],  # Likewise.
    "Images": [
        Task("dqn", BREAKOUT, 1_000_000, 9),
        Task("ppo", DOOR_KEY, 200_000, 0.9),
    ],
    "Memory": [
        Task("ppo", BLIND_CARTPOLE, 200_000, 450, "", _BLIND | _LSTM, " with an LSTM"),
        Task("ppo", BLIND_CARTPOLE, 200_000, config=_BLIND),
        Task("sac", BLIND_PENDULUM, 50_000, -200, "", _MEMORY, " with an LSTM"),
        Task("sac", BLIND_PENDULUM, 50_000, ceiling=-400),
        Task("ppo", f"{POPGYM}RepeatPreviousEasy-v0", 400_000, 0.95, hooks=("gru",)),
        Task("ppo", f"{POPGYM}RepeatPreviousEasy-v0", 400_000, 0.95, hooks=("transformer",)),
        Task("ppo", f"{POPGYM}RepeatFirstEasy-v0", 400_000, 0.95, hooks=("gru",)),
        Task("ppo", f"{POPGYM}RepeatFirstEasy-v0", 400_000, 0.95, hooks=("transformer",)),
        Task("ppo", f"{POPGYM}RepeatPreviousMedium-v0", 400_000, 0.5, hooks=("transformer",)),
    ],
    "Goals": [
        Task("dqn", BITS, 50_000, 90, config=_BITS, hooks=("her",), measure="success"),
        Task("dqn", BITS, 50_000, ceiling=10, config=_BITS, measure="success"),
        Task("sac", MAZE, 40_000, 90, config=_MAZE, hooks=("her",), measure="success"),
    ],
    "Exploration": [
        Task("ppo", "MountainCar-v0", 300_000, -150, hooks=("rnd",)),
        Task("ppo", "MountainCar-v0", 300_000),
    ],
    "Constraints": [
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
    ],
    "Offline": [
        Task("iql", PENDULUM, 15_000, two_thirds_from_bc_to_the_expert, is_offline=True),
        Task("bc", PENDULUM, 15_000, is_offline=True),
        Task(
            "dqn", "CartPole-v1", 20_000, 450, config=_FEW_UPDATES, hooks=("cql",), is_offline=True
        ),
    ],
    "A learnt model": [
        Task("tdmpc2", PENDULUM, 3000, -200, replayed_with=_OFF_AT_THE_END),
        Task("tdmpc2", PENDULUM, 3000, config=_NO_PLANS, note=", planner off"),
        Task(
            "tdmpc2",
            CHEETAH_RUN,
            50_000,
            400,
            "519",
            episodes=10,
            seeds=2,
            replayed_with=_OFF_AT_THE_END,
        ),
        Task(
            "tdmpc2",
            CHEETAH_RUN,
            50_000,
            None,
            "",
            _NO_PLANS,
            ", planner off",
            episodes=10,
            seeds=2,
        ),
    ],
    "Many agents": [
        Task(
            "ppo",
            SPREAD,
            2_000_000,
            -18.5,
            "-19.8, then -18.1 (on v3)",
            hooks=("central_critic",),
            episodes=1000,
            halfway_target=-20,
        ),
        Task(
            "ppo",
            TALK,
            400_000,
            two_thirds_of_the_cost_with_a_frozen_speaker,
            hooks=("central_critic",),
            episodes=500,
            learners=("speaker_0", "listener_0"),
        ),
        Task(
            "ppo",
            TALK,
            400_000,
            note=", speaker untrained",
            hooks=("central_critic",),
            episodes=500,
            learners=("listener_0",),
        ),
        Task("simple_q", TWO_STEPS, 10_000, 8, "8", _TWO_STEPS, hooks=_MIXED, episodes=1),
        Task("simple_q", TWO_STEPS, 10_000, 7, "7", _VDN, " (vdn)", _MIXED, ceiling=7, episodes=1),
        Task(
            "dqn",
            TIC_TAC_TOE,
            200_000,
            hooks=_SELF_PLAY,
            ceiling=3,
            measure="losses",
            episodes=1000,
        ),
        Task("dqn", CONNECT_FOUR, 400_000, 90, hooks=_SELF_PLAY, measure="wins", episodes=1000),
    ],
}
_ALSO_IN_OTHER_UNITS = [
    *(f"dqn {env}" for env in ("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "LunarLander-v3")),
    *(f"ppo {env}" for env in ("CartPole-v1", PENDULUM, "LunarLander-v3", "Hopper-v5")),
    *(f"{algorithm} {PENDULUM}" for algorithm in ("sac", "td3", "iql", "bc")),
    "dqn + cql CartPole-v1",
    f"dqn + her {BITS}",
    "ppo + rnd MountainCar-v0",
    f"ppo + lagrangian {SPEEDING_CHEETAH}",
    f"ppo + central_critic {TALK}",
    f"simple_q + agent_id + qmix {TWO_STEPS}",
]
_BY_NAME = {task.name: task for tasks in SECTIONS.values() for task in tasks}
SECTIONS["Other units"] += [
    dataclasses.replace(_BY_NAME[name], in_other_units=True, published="")
    for name in _ALSO_IN_OTHER_UNITS
]
_ALSO_BY_AUTO = [
    *(f"dqn {env}" for env in ("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "LunarLander-v3")),
    *(f"ppo {env}" for env in (PENDULUM, "LunarLander-v3", "Hopper-v5", DOOR_KEY)),
    *(f"{algorithm} {PENDULUM}" for algorithm in ("tdmpc2", "tqc")),
    f"tdmpc2 {CHEETAH_RUN}",
    f"dqn {BREAKOUT}",
    f"dqn + her {BITS}",
    f"sac + her {MAZE}",
]
SECTIONS["Chosen by auto"] += [
    Task(
        "auto",
        task.env,
        2 * task.steps,
        task.target,
        measure=task.measure,
        episodes=task.episodes,
        in_other_units=True,
    )
    for task in map(_BY_NAME.__getitem__, _ALSO_BY_AUTO)
]
TASKS = [task for tasks in SECTIONS.values() for task in tasks]
