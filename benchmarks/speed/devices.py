"""Times the same work on the CPU and on a GPU, and says which of them `auto` takes."""

import dataclasses
import sys
import time

import gymnasium as gym
import numpy as np
from work import WORK, Work
from worker import make_policy

import hookrl
from hookrl.core.ops.devices import has_gpu


class Frames(gym.Env[np.ndarray, int]):
    """Has Atari's shapes, and needs no emulator."""

    observation_space = gym.spaces.Box(0, 255, (84, 84), np.uint8)
    action_space = gym.spaces.Discrete(6)
    frame = np.random.default_rng(0).integers(256, size=(84, 84), dtype=np.uint8)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        return self.frame, {}

    def step(self, action: int) -> tuple:
        return self.frame, float(action == 0), False, False, {}


def rate(work: Work, device: str) -> str:
    policy, started = make_policy(work, device=device), time.perf_counter()
    hookrl.train(policy, work.env, work.warm_up)
    start = time.perf_counter() - started
    result = hookrl.train(policy, work.env, work.steps - work.warm_up, report_every=work.steps)
    return f"{result.steps / result.seconds:,.0f} ({result.execution}, {start:.0f} s to start)"


def main() -> None:
    if not has_gpu():
        sys.exit("TensorFlow finds no GPU.")
    gym.register("Frames-v0", Frames, max_episode_steps=1000)
    images = dataclasses.replace(WORK["atari"], title="DQN, 84×84 images", env="Frames-v0")
    print("| work | CPU (steps/s) | GPU | `auto` takes |\n|---|--:|--:|---|")
    for work in [WORK["dqn"], WORK["ppo"], WORK["sac"], WORK["tensor-ppo"], images]:
        rates = " | ".join(rate(work, device) for device in ("cpu", "gpu"))
        chosen = make_policy(work).model.weights[0].handle.device.split(":")[-2]
        print(f"| {work.title} | {rates} | {chosen} |", flush=True)


if __name__ == "__main__":
    main()
