"""Does one piece of work with one library, and prints what it measured as JSON."""

import argparse
import contextlib
import copy
import io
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


def example_env(work: Work) -> gym.Env[Any, Any]:
    """The first release has `make_env` elsewhere, and its rows need only gymnasium's."""
    if work.env in gym.registry and not work.env.startswith("ALE/"):
        return gym.make(work.env, disable_env_checker=True)
    from hookrl.core.envs.ids import make_env

    return make_env(work.env)


def make_policy(work: Work, hooks: Any = (), learns: bool = True, **changes: Any) -> Any:
    import hookrl

    env, config = example_env(work), {**work.config, "seed": 0, **changes}
    policy_class = hookrl.get_policy(work.algorithm)
    if not learns:

        class Idle(policy_class.algorithm.source):
            def begin(self, seed: Any) -> None:
                self.learning_starts = 2**62

        hookrl.register_policy("idle", type("Idle", (policy_class.algorithm,), {"source": Idle}))
        policy_class = hookrl.get_policy("idle")
    return policy_class(env.observation_space, env.action_space, config, hooks=hooks)


def run_hookrl(work: Work, variant: str) -> dict[str, Any]:
    """`variant` is nothing, `ShrinkQ`, `idle` for no updates, or an execution mode."""
    import tensorflow as tf

    import hookrl

    class ShrinkQ:
        @hookrl.hookimpl
        def extra_loss(self, outputs: dict[str, Any]) -> Any:
            return 1e-3 * tf.reduce_mean(tf.square(outputs["q_values"]))

    train, hooks = hookrl.train, [ShrinkQ()] if variant == "ShrinkQ" else []
    started = time.perf_counter()
    execution = variant if variant in ("fused", "stepwise") else work.execution
    policy = make_policy(work, hooks, variant != "idle", execution=execution)
    train(policy, work.env, work.warm_up, report_every=work.steps)
    warm = time.perf_counter()
    # The peers log nothing, and a report every 2,000 steps is that of a run of 100,000.
    result = train(
        policy, work.env, work.steps - work.warm_up, report_every=max(2000, work.steps // 50)
    )
    return {**timings(work, started, warm, policy.num_grad_updates), "execution": result.execution}


def run_command(work: Work) -> dict[str, Any]:
    """`hookrl train`, whose rate has the warm-up in it."""
    from hookrl._cli.main import main

    settings = [f"--set={key}={json.dumps(value)}" for key, value in work.config.items()]
    flags = [f"--steps={work.steps}", "--seed=0", "--no-preset", "--json", *settings]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["train", work.algorithm, work.env, *flags])
    result = json.loads(printed.getvalue())
    return {
        **timings(work, 0, result["compile_seconds"], result["num_grad_updates"]),
        "steps_per_second": result["steps"] / result["seconds"],
    }


def run_rejax(work: Work) -> dict[str, Any]:
    """Its iterations as its `train` loops over them, without the evaluations."""
    import jax
    import rejax

    started = time.perf_counter()
    name = work.env.removeprefix("tensor/")
    agent = rejax.get_algo(work.algorithm).create(env=name, total_timesteps=work.steps, **work.peer)

    @jax.jit
    def train(state: Any, iterations: int) -> Any:
        return jax.lax.fori_loop(0, iterations, lambda _, s: agent.train_iteration(s), state)

    # Weakly typed first values would make the second call compile again.
    state = jax.tree.map(
        lambda x: jax.numpy.asarray(x, jax.numpy.result_type(x)),
        agent.init_state(jax.random.PRNGKey(0)),
    )
    state = jax.block_until_ready(train(state, work.warm_up // agent.iteration_size))
    warm = time.perf_counter()
    state = jax.block_until_ready(train(state, (work.steps - work.warm_up) // agent.iteration_size))
    assert train._cache_size() == 1 and state.global_step == work.steps
    learner = state.actor_ts if work.algorithm == "ppo" else state.q_ts
    return timings(work, started, warm, int(learner.step))


def peer_env(work: Work) -> Any:
    from stable_baselines3.common.vec_env import DummyVecEnv

    def make() -> gym.Env[Any, Any]:
        name = work.env.removeprefix("tensor/")
        if name.startswith("MinAtar/"):
            __import__("minatar.gym").gym.register_envs()
        if not name.startswith("ALE/"):
            return gym.make(name, disable_env_checker=True)
        gym.register_envs(__import__("ale_py"))
        frames = gym.wrappers.AtariPreprocessing(gym.make(name, frameskip=1))
        return gym.wrappers.FrameStackObservation(frames, 4)

    return DummyVecEnv([make] * work.config.get("num_envs", 1))


def minatar_convolution() -> Any:
    """The layer that hookrl gives a small image, for Stable-Baselines3."""
    import torch
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    class Convolution(BaseFeaturesExtractor):
        def __init__(self, space: Any) -> None:
            super().__init__(space, features_dim=8 * 8 * 16)
            self.layer = torch.nn.Conv2d(space.shape[-1], 16, 3)

        def forward(self, images: Any) -> Any:
            return torch.relu(self.layer(images.permute(0, 3, 1, 2))).flatten(1)

    return Convolution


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
    settings = copy.deepcopy(work.peer)
    if work.env.startswith("MinAtar/"):
        settings["policy_kwargs"]["features_extractor_class"] = minatar_convolution()
    model = algorithm(network, peer_env(work), seed=0, **settings)
    model.learn(work.steps, callback=clock)
    # For PPO this counts epochs, and the work has one minibatch in each.
    return timings(work, started, clock.warm, model._n_updates)


def limit(work: Work) -> dict[str, Any]:
    """The rate if only `env.step` and the updates' matrix products, at their best, took time."""
    import tensorflow as tf

    env, count = example_env(work), min(work.steps, 5000)
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(count)]
    actions = [action if action.shape else int(action) for action in actions]
    started = time.perf_counter()
    for action in actions:
        if any(env.step(action)[2:4]):
            env.reset()
    step_seconds = (time.perf_counter() - started) / count
    if work.env.startswith("tensor/"):  # Its steps are a few multiplications inside the program.
        step_seconds = 0.0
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
    parser.add_argument(
        "library", help="hookrl, hookrl+VARIANT, command, sb3, sbx, rejax, or limit"
    )
    parser.add_argument("work", choices=WORK)
    arguments = parser.parse_args()
    (library, _, variant), chosen = arguments.library.partition("+"), WORK[arguments.work]
    runners = {
        "hookrl": lambda work: run_hookrl(work, variant),
        "command": run_command,
        "sb3": lambda work: run_baselines(work, "sb3"),
        "sbx": lambda work: run_baselines(work, "sbx"),
        "rejax": run_rejax,
        "limit": limit,
    }
    print(json.dumps(runners[library](chosen)))
