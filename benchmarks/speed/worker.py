"""Does one piece of work with one library, and prints what it measured as JSON."""

import argparse
import json
import resource
import time
from typing import Any

from work import WORK, Work


def run_hookrl(work: Work, shrink_q: bool) -> dict[str, Any]:
    import gymnasium as gym
    import tensorflow as tf

    import hookrl

    class ShrinkQ:
        @hookrl.hookimpl
        def extra_loss(self, outputs: dict[str, Any]) -> Any:
            return 1e-3 * tf.reduce_mean(tf.square(outputs["q_values"]))

    env = gym.make(work.env)
    started = time.perf_counter()
    policy = hookrl.get_policy(work.algorithm)(
        env.observation_space,
        env.action_space,
        {**work.config, "seed": 0},
        hooks=[ShrinkQ()] if shrink_q else [],
    )
    hookrl.train(policy, work.env, work.warm_up)
    warm = time.perf_counter()
    hookrl.train(policy, work.env, work.steps - work.warm_up)
    return _timings(work, started, warm, policy.num_grad_updates)


def run_sb3(work: Work) -> dict[str, Any]:
    import stable_baselines3 as peer
    from stable_baselines3.common.callbacks import BaseCallback

    class Clock(BaseCallback):
        def _on_rollout_start(self) -> None:
            if self.num_timesteps <= work.warm_up:
                self.warm = time.perf_counter()

        def _on_step(self) -> bool:
            return True

    started, clock = time.perf_counter(), Clock()
    model = peer.DQN("MlpPolicy", work.env, seed=0, device="cpu", **work.peer)
    model.learn(work.steps, callback=clock)
    return _timings(work, started, clock.warm, model._n_updates)


def _timings(work: Work, started: float, warm: float, updates: int) -> dict[str, Any]:
    return {
        "steps_per_second": (work.steps - work.warm_up) / (time.perf_counter() - warm),
        "compile_seconds": warm - started,
        "updates": updates,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["hookrl", "hookrl+ShrinkQ", "sb3"])
    parser.add_argument("work", choices=WORK)
    arguments = parser.parse_args()
    chosen = WORK[arguments.work]
    if arguments.library == "sb3":
        print(json.dumps(run_sb3(chosen)))
    else:
        print(json.dumps(run_hookrl(chosen, arguments.library.endswith("ShrinkQ"))))
