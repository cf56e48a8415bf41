"""Does one piece of work with one library, and prints what it measured as JSON."""

import argparse
import json
import resource
import time
from typing import Any

import gymnasium as gym
from work import WORK, Work


def timings(work: Work, started: float, warm: float, updates: int) -> dict[str, Any]:
    return {
        "steps_per_second": (work.steps - work.warm_up) / (time.perf_counter() - warm),
        "compile_seconds": warm - started,
        "updates": updates,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def make_policy(work: Work, hooks: Any = (), **changes: Any) -> Any:
    import hookrl
    from hookrl.core.base.env_ids import make_env

    env, config = make_env(work.env), {**work.config, "seed": 0, **changes}
    policy_class = hookrl.get_policy(work.algorithm)
    return policy_class(env.observation_space, env.action_space, config, hooks=hooks)


def run_hookrl(work: Work, variant: str) -> dict[str, Any]:
    """`variant` is nothing, `ShrinkQ`, or an execution mode."""
    import tensorflow as tf

    import hookrl

    class ShrinkQ:
        @hookrl.hookimpl
        def extra_loss(self, outputs: dict[str, Any]) -> Any:
            return 1e-3 * tf.reduce_mean(tf.square(outputs["q_values"]))

    train, hooks = hookrl.train, [ShrinkQ()] if variant == "ShrinkQ" else []
    started = time.perf_counter()
    policy = make_policy(work, hooks, execution=variant if variant and not hooks else "auto")
    train(policy, work.env, work.warm_up, report_every=work.steps)
    warm = time.perf_counter()
    # The peers log nothing, and a report every 2,000 steps is that of a run of 100,000.
    result = train(
        policy, work.env, work.steps - work.warm_up, report_every=max(2000, work.steps // 50)
    )
    return {**timings(work, started, warm, policy.num_grad_updates), "execution": result.execution}


def peer_env(work: Work) -> Any:
    from stable_baselines3.common.vec_env import DummyVecEnv

    def make() -> gym.Env[Any, Any]:
        name = work.env.removeprefix("tensor/")
        if not name.startswith("ALE/"):
            return gym.make(name, disable_env_checker=True)
        gym.register_envs(__import__("ale_py"))
        frames = gym.wrappers.AtariPreprocessing(gym.make(name, frameskip=1))
        return gym.wrappers.FrameStackObservation(frames, 4)

    return DummyVecEnv([make] * work.config.get("num_envs", 1))


def run_baselines(work: Work, library: str) -> dict[str, Any]:
    from stable_baselines3.common.callbacks import BaseCallback

    class Clock(BaseCallback):
        def _on_rollout_start(self) -> None:
            if self.num_timesteps <= work.warm_up:
                self.warm = time.perf_counter()

        def _on_step(self) -> bool:
            return True

    peer = __import__("stable_baselines3" if library == "sb3" else "sbx")
    algorithm = getattr(peer, work.algorithm.upper().replace("SIMPLE_Q", "DQN"))
    started, clock = time.perf_counter(), Clock()
    network = "CnnPolicy" if work.env.startswith("ALE/") else "MlpPolicy"
    model = algorithm(network, peer_env(work), seed=0, **work.peer)
    model.learn(work.steps, callback=clock)
    # For PPO this counts epochs, and the work has one minibatch in each.
    return timings(work, started, clock.warm, model._n_updates)


def limit(work: Work) -> dict[str, Any]:
    """The rate if only `env.step` and the updates' matrix products, at their best, took time."""
    import tensorflow as tf

    from hookrl.core.base.env_ids import make_env

    env, count = make_env(work.env), min(work.steps, 5000)
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(count)]
    actions = [action if action.shape else int(action) for action in actions]
    started = time.perf_counter()
    for action in actions:
        if any(env.step(action)[2:4]):
            env.reset()
    step_seconds = (time.perf_counter() - started) / count
    product, matrix, times = tf.function(tf.matmul, jit_compile=True), tf.ones([1024, 1024]), []
    for _ in range(12):
        started = time.perf_counter()
        product(matrix, matrix).numpy()
        times.append(time.perf_counter() - started)
    return {
        "env_seconds": step_seconds,
        "arithmetic_seconds": work.flops * min(times) / (2 * 1024**3),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", help="hookrl, hookrl+VARIANT, sb3, sbx, or limit")
    parser.add_argument("work", choices=WORK)
    arguments = parser.parse_args()
    (library, _, variant), chosen = arguments.library.partition("+"), WORK[arguments.work]
    if library == "hookrl":
        print(json.dumps(run_hookrl(chosen, variant)))
    elif library in ("sb3", "sbx"):
        print(json.dumps(run_baselines(chosen, library)))
    else:
        print(json.dumps(limit(chosen)))
