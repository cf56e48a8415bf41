"""The rows of the learning table, and one run of one of them."""

import dataclasses
import time
from typing import Any

import gymnasium as gym
import numpy as np


@dataclasses.dataclass(frozen=True)
class Task:
    """Without a `config`, a task runs on the algorithm's preset for its environment."""

    algorithm: str
    env: str
    steps: int
    target: float | None
    published: str = ""
    config: dict[str, Any] | None = None
    note: str = ""

    @property
    def name(self) -> str:
        return f"{self.algorithm}{self.note} {self.env}"


HIDDEN = "CartPole, velocities hidden"
_HIDDEN_CONFIG = {
    "clip_param": [[0, 0.2], [200_000, 0.05]],
    "rollout_fragment_length": 64,
    "minibatch_size": 256,
    "lr_schedule": [[0, 2e-3], [200_000, 0]],
    "observation_filter": "MeanStdFilter",
    "normalize_rewards": True,
    "model.fcnet_hiddens": [32],
}
_LSTM = {"model.use_lstm": True, "model.lstm_cell_size": 32, "model.max_seq_len": 8}

TASKS = [
    Task("dqn", "CartPole-v1", 50_000, 475, "500"),
    Task("dqn", "Acrobot-v1", 100_000, -85, "-76.6"),
    Task("dqn", "MountainCar-v0", 120_000, -115, "-100.8"),
    Task("dqn", "LunarLander-v3", 100_000, 154, "154"),
    Task("ppo", "CartPole-v1", 100_000, 495, "500"),
    Task("ppo", "Pendulum-v1", 100_000, -190, "-172"),
    Task("ppo", "LunarLander-v3", 1_000_000, 230, "242"),
    Task("ppo", "Hopper-v5", 500_000, 2100, "2410 (on v3)"),
    Task("sac", "Pendulum-v1", 20_000, -170, "-157"),
    Task("td3", "Pendulum-v1", 20_000, -170, "-152"),
    Task("pqn", "CartPole-v1", 500_000, 475),
    Task("a2c", "CartPole-v1", 500_000, 475),
    Task("ppo", HIDDEN, 200_000, 450, config={**_HIDDEN_CONFIG, **_LSTM}, note=" with an LSTM"),
    Task("ppo", HIDDEN, 200_000, None, config=_HIDDEN_CONFIG),
]


def hidden_velocities() -> gym.Env[Any, Any]:
    env = gym.make("CartPole-v1")
    space = gym.spaces.Box(-5, 5, (2,), np.float32)
    return gym.wrappers.TransformObservation(env, lambda obs: obs[::2], space)


def run(task: Task, seed: int) -> dict[str, Any]:
    """Train, then play 50 episodes with the final policy."""
    import hookrl
    from hookrl.core.config.presets import find_preset

    started = time.perf_counter()
    env = hidden_velocities if task.env == HIDDEN else task.env
    probe = hidden_velocities() if task.env == HIDDEN else gym.make(task.env)
    policy_class = hookrl.get_policy(task.algorithm)
    config = task.config or find_preset(policy_class.algorithm.presets, task.env).config
    policy = policy_class(probe.observation_space, probe.action_space, {**config, "seed": seed})
    result = hookrl.train(policy, env, task.steps)
    assert result.steps == task.steps
    seconds = time.perf_counter() - started
    means = [(row["timestep"], row["episode_return_mean"]) for row in result.metrics]
    return {
        "return": round(hookrl.evaluate(policy, env, episodes=50).mean_return, 2),
        "seconds": round(seconds, 1),
        "curve": [[step, round(mean, 1)] for step, mean in means if not np.isnan(mean)],
    }
