"""Does one piece of work with one library, and prints what it measured as JSON.

hookrl and Stable-Baselines3 then do as much again for each line of their input.
"""

import argparse
import contextlib
import copy
import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
from work import Work, work_named


def timings(
    work: Work, started: float, warm: float, updates: float, steps: int = 0
) -> dict[str, Any]:
    """`updates` and `steps` are those after the warm-up."""
    steps = steps or work.steps - work.warm_up
    return {
        "steps_per_second": steps / (time.perf_counter() - warm),
        "compile_seconds": warm - started,
        "updates_per_step": updates / steps,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def goes_on(measured: dict[str, Any]) -> bool:
    print(json.dumps(measured), flush=True)
    return bool(sys.stdin.readline())


def example_env(work: Work) -> gym.Env[Any, Any]:
    """The first release has `make_env` elsewhere, and its rows need only gymnasium's."""
    if work.env in gym.registry and not work.env.startswith("ALE/"):
        return gym.make(work.env, disable_env_checker=True)
    from hookrl.core.envs.ids import make_env

    return make_env(work.env)


def make_policy(work: Work, **changes: Any) -> Any:
    import hookrl

    env, config = example_env(work), {**work.config, "seed": 0, **changes}
    policy_class = hookrl.get_policy(work.algorithm)
    return policy_class(env.observation_space, env.action_space, config)


def run_hookrl(work: Work, execution: str) -> None:
    from hookrl import train

    started = time.perf_counter()
    policy = make_policy(work, execution=execution or work.execution)
    train(policy, work.env, work.warm_up, report_every=work.steps)
    while True:
        warm, before, steps = time.perf_counter(), policy.num_grad_updates, 0
        more = unit = work.steps - work.warm_up
        while more:
            # The peers log nothing, and a report every 2,000 steps is that of a run of 100,000.
            period = more if work.seconds else max(2000, work.steps // 50)
            result = train(policy, work.env, more, report_every=period)
            steps, spent = steps + more, time.perf_counter() - warm
            more = round(max(0, work.seconds / spent - 1) * steps / unit) * unit
        measured = timings(work, started, warm, policy.num_grad_updates - before, steps)
        if not goes_on({**measured, "execution": result.execution}):
            return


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
    return timings(work, started, warm, int(learner.step) * (1 - work.warm_up / work.steps))


def run_rltools(work: Work) -> dict[str, Any]:
    """It doesn't count its updates, so those are what its settings say."""
    import rltools

    config, started = work.config, time.perf_counter()
    env: Any = {"path": str(Path(__file__).parent), "action_dim": 1, "observation_dim": 3}
    if not work.env.startswith("tensor/"):
        env = lambda: gym.wrappers.RescaleAction(example_env(work), -1, 1)  # noqa: E731
    name = f"{work.algorithm}_{isinstance(env, dict)}"
    common = {"enable_evaluation": False, "interface_name": name, "EPISODE_STEP_LIMIT": 200}
    batch, unit = work.peer["batch_size"], config["num_envs"] * config["rollout_fragment_length"]
    if work.algorithm == "sac":
        sizes = dict.fromkeys(("ACTOR_BATCH_SIZE", "CRITIC_BATCH_SIZE"), batch)
        module, updates = rltools.SAC(env, STEP_LIMIT=100_000, **sizes, **common), 1
    else:
        sizes = {"N_ENVIRONMENTS": config["num_envs"], "N_EPOCHS": config["num_epochs"]}
        sizes["ON_POLICY_RUNNER_STEPS_PER_ENV"] = config["rollout_fragment_length"]
        module = rltools.PPO(env, BATCH_SIZE=batch, TOTAL_STEP_LIMIT=10**7, **sizes, **common)
        updates = config["num_epochs"] * unit // batch
    state = module.State(0)
    for _ in range(max(work.warm_up, batch + 1) // unit):
        state.step()
    warm, iterations = time.perf_counter(), 0
    while time.perf_counter() - warm < work.seconds and not state.step():
        iterations += 1
    return timings(work, started, warm, iterations * updates, iterations * unit)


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


def peer_encoder(filters: Any, hiddens: Any) -> Any:
    """hookrl's layers for an image, for Stable-Baselines3."""
    import torch
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    class Encoder(BaseFeaturesExtractor):
        def __init__(self, space: Any) -> None:
            super().__init__(space, features_dim=1)
            # It moves the channels of bytes to the front by itself.
            self.order = (0, 1, 2, 3) if space.shape[0] < space.shape[2] else (0, 3, 1, 2)
            layers = [torch.nn.LazyConv2d(*each) for each in filters]
            layers += [torch.nn.Flatten(), *map(torch.nn.LazyLinear, hiddens)]
            self.layers = torch.nn.Sequential()
            for layer in layers:
                is_flat = isinstance(layer, torch.nn.Flatten)
                self.layers.extend([layer] if is_flat else [layer, torch.nn.ReLU()])
            self._features_dim = self(torch.zeros(1, *space.shape)).shape[1]

        def forward(self, images: Any) -> Any:
            return self.layers(images.permute(self.order))

    return Encoder


def peer_model(work: Work, library: str) -> Any:
    name, network = work.algorithm.upper().replace("SIMPLE_Q", "DQN"), "Mlp"
    settings, env = copy.deepcopy(work.peer), peer_env(work)
    if isinstance(env.observation_space, gym.spaces.Dict):
        network = "MultiInput"
    elif work.env.startswith("ALE/"):
        network = "Cnn"
    if work.config.get("model.use_lstm"):
        name, network = "RecurrentPPO", f"{network}Lstm"
    if work.encoder:
        settings["policy_kwargs"]["features_extractor_class"] = peer_encoder(*work.encoder)
    package = "sb3_contrib" if name in ("TQC", "RecurrentPPO") else "stable_baselines3"
    peer = __import__(package if library == "sb3" else "sbx")
    return getattr(peer, name)(f"{network}Policy", env, seed=0, **settings)


def run_baselines(work: Work, library: str) -> None:
    from stable_baselines3.common.callbacks import BaseCallback

    class Clock(BaseCallback):
        def _on_rollout_start(self) -> None:
            steps = model.num_timesteps
            if steps > work.warm_up:
                if steps - self.first < work.steps - work.warm_up:
                    return
                if time.perf_counter() - self.warm < work.seconds:
                    return
                if not goes_on(self.measured()):
                    raise TimeoutError
            self.warm, self.updates, self.first = time.perf_counter(), model._n_updates, steps

        def _on_step(self) -> bool:
            return True

        def measured(self) -> dict[str, Any]:
            updates = model._n_updates - self.updates
            if work.algorithm == "ppo":  # It counts epochs.
                updates *= model.n_steps * model.n_envs / model.batch_size
            return timings(work, started, self.warm, updates, model.num_timesteps - self.first)

    started, clock = time.perf_counter(), Clock()
    model = peer_model(work, library)
    with contextlib.suppress(TimeoutError):
        model.learn(10**9 if work.seconds else work.steps, callback=clock)
        goes_on(clock.measured())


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
    parser.add_argument("library", help="hookrl, hookrl+MODE, sb3, sbx, rejax, rltools, or limit")
    parser.add_argument("work", help="a row, or a cell of the grid")
    arguments = parser.parse_args()
    (library, _, mode), chosen = arguments.library.partition("+"), work_named(arguments.work)
    runners = {
        "hookrl": lambda work: run_hookrl(work, mode),
        "sb3": lambda work: run_baselines(work, "sb3"),
        "sbx": lambda work: run_baselines(work, "sbx"),
        "rejax": run_rejax,
        "rltools": run_rltools,
        "limit": limit,
    }
    if measured := runners[library](chosen):
        print(json.dumps(measured))
