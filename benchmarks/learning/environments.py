"""The environments of the learning table that have no id, and what is measured in them."""

import runpy
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

BLIND_CARTPOLE = "CartPole, velocities hidden"
BLIND_PENDULUM = "Pendulum, velocity hidden"
SPEEDING_CHEETAH = "HalfCheetah-v5, speed costs"
BITS = "15-bit flipping"
BREAKOUT = "MinAtar/Breakout-v1"
DOOR_KEY = "MiniGrid-DoorKey-5x5-v0"
MAZE = "PointMaze_UMaze-v3"
SPREAD = "mpe/simple_spread-v4"
TALK = "mpe/simple_speaker_listener-v4"
TWO_STEPS = "two-step game"
TIC_TAC_TOE = "classic/tictactoe-v3"
CONNECT_FOUR = "classic/connect_four-v3"
CONTROL, POPGYM = "dm_control/", "popgym-"
EXAMPLES = Path(__file__).parents[2] / "examples"


class BitFlipping(gym.Env[Any, Any]):
    """Flip one bit a step until all match the goal's (Andrychowicz et al. 2017, section 3.1)."""

    def __init__(self, bits: int = 15) -> None:
        self.bits = bits
        self.action_space = spaces.Discrete(bits)
        vector = spaces.Box(0, 1, (bits,), np.float32)
        self.observation_space = spaces.Dict(achieved_goal=vector, desired_goal=vector)

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def observe(self) -> dict[str, Any]:
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits)).astype(np.float32)
        self.steps = 0
        return self.observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.state[action] = 1 - self.state[action]
        self.steps += 1
        success = bool(self.compute_terminated(self.state, self.goal, {}))
        return self.observe(), success - 1.0, success, self.steps == self.bits, {"success": success}


class SpeedCosts(gym.Wrapper[Any, Any, Any, Any]):
    """A step costs the square of its speed."""

    def step(self, action: Any) -> Any:
        *rest, info = self.env.step(action)
        return *rest, {**info, "cost": info["x_velocity"] ** 2}


class PaidIn(gym.Wrapper[Any, Any, Any, Any]):
    """Makes an episode's return its `"cost"`, or for `"success"` 100 if it reaches its goal."""

    def __init__(self, env: gym.Env[Any, Any], key: str) -> None:
        super().__init__(env)
        self.key = key

    def step(self, action: Any) -> Any:
        obs, _, terminated, truncated, info = self.env.step(action)
        if self.key == "success":
            return obs, 100.0 * info["success"], terminated or info["success"], truncated, info
        return obs, info[self.key], terminated, truncated, info


def showing(env_id: str, shown: list[int]) -> gym.Env[Any, Any]:
    space = spaces.Box(-5, 5, (len(shown),), np.float32)
    return gym.wrappers.TransformObservation(gym.make(env_id), lambda obs: obs[shown], space)


def make(name: str) -> Any:
    from hookrl.core.envs.ids import EnvId

    if name.startswith(CONTROL):
        return EnvId(name, {})()
    if name.startswith(POPGYM):
        return gym.make(f"popgym:{name}", disable_env_checker=True)
    makers = {
        BLIND_CARTPOLE: lambda: showing("CartPole-v1", [0, 2]),
        BLIND_PENDULUM: lambda: showing("Pendulum-v1", [0, 1]),
        SPEEDING_CHEETAH: lambda: SpeedCosts(gym.make("HalfCheetah-v5")),
        BITS: BitFlipping,
        BREAKOUT: EnvId(BREAKOUT, {}),
        DOOR_KEY: EnvId(DOOR_KEY, {}),
        MAZE: lambda: gym.make(f"gymnasium_robotics:{MAZE}", disable_env_checker=True),
        SPREAD: EnvId(f"mpe2:{SPREAD}", {}),
        TALK: EnvId(f"mpe2:{TALK}", {}),
        TWO_STEPS: lambda: runpy.run_path(str(EXAMPLES / "two_step_game.py"))["TwoStepGame"](),
        TIC_TAC_TOE: EnvId(f"pettingzoo:{TIC_TAC_TOE}", {}),
        CONNECT_FOUR: EnvId(f"pettingzoo:{CONNECT_FOUR}", {}),
    }
    return makers[name]() if name in makers else gym.make(name, disable_env_checker=True)
