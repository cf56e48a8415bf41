"""Times what the table doesn't: acting, growth with the buffer, run folders, the other mode.

Each figure is the median of interleaved rounds. Run it on an idle machine.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from work import WORK
from worker import make_policy

DQN, OBS = WORK["dqn"], np.zeros(4, np.float32)


def microseconds(functions: dict[str, Callable[[], Any]], calls: int, each: int = 1) -> None:
    """Print the time of one call, or of one of the `each` steps that a call takes."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(6):
        for name, function in functions.items():
            started = time.perf_counter()
            for _ in range(calls):
                function()
            times[name].append((time.perf_counter() - started) / calls / each * 1e6)
    for name, measured in times.items():
        print(f"{name}: {statistics.median(measured[1:]):,.1f} µs", flush=True)


def predict() -> None:
    import stable_baselines3

    model = stable_baselines3.DQN("MlpPolicy", DQN.env)
    microseconds(
        {"Stable-Baselines3's predict": lambda: model.predict(OBS, deterministic=True)}, 2000
    )


def acting(peers: str) -> None:
    from ai_edge_litert.interpreter import Interpreter

    policy = make_policy(DQN)
    with tempfile.TemporaryDirectory() as folder:
        policy.export(Path(folder, "policy"), format="litert")
        lite = Interpreter(model_content=Path(folder, "policy").read_bytes())
    lite.allocate_tensors()
    into, out = lite.get_input_details()[0]["index"], lite.get_output_details()[0]["index"]

    def invoke() -> Any:
        lite.set_tensor(into, OBS[None])
        lite.invoke()
        return lite.get_tensor(out)

    single = {"compute_single_action": lambda: policy.compute_single_action(OBS, explore=False)}
    microseconds({**single, "LiteRT": invoke}, 2000)
    subprocess.run([peers, __file__, "predict"], check=True)


def growth() -> None:
    import hookrl

    functions = {}
    for prioritized in (False, True):
        for capacity in (10**4, 10**6):
            buffer = {"capacity": capacity, "prioritized_replay": prioritized}
            start = {"num_steps_sampled_before_learning_starts": capacity}
            policy = make_policy(DQN, replay_buffer_config=buffer, **start)
            hookrl.train(policy, "tensor/CartPole-v1", capacity)  # The quick way to fill it.
            name = f"a step with {capacity:,} stored{', prioritised' * prioritized}"
            functions[name] = lambda p=policy: hookrl.train(p, DQN.env, 10_000, report_every=2000)
    microseconds(functions, 1, 10_000)


def folder_cost() -> None:
    import hookrl

    plain, logged = make_policy(DQN), make_policy(DQN)
    with tempfile.TemporaryDirectory() as out:
        functions = {
            "a step": lambda: hookrl.train(plain, DQN.env, 100_000),
            "a step with a run folder": lambda: hookrl.train(
                logged, DQN.env, 100_000, out=out, eval_every=0
            ),
        }
        microseconds(functions, 1, 100_000)


def modes() -> None:
    import hookrl

    for name, steps in {"dqn": 256, "wide-dqn": 256, "ppo": 256, "sac": 32, "atari": 8}.items():
        work, functions = WORK[name], {}
        start = {} if name == "ppo" else {"num_steps_sampled_before_learning_starts": 0}
        for mode in ("fused", "stepwise"):
            policy = make_policy(work, execution=mode, **start)
            functions[f"{work.title}, a step {mode}"] = lambda p=policy, env=work.env, n=steps: (
                hookrl.train(p, env, n, report_every=n)
            )
        microseconds(functions, 1, steps)


if __name__ == "__main__":
    parts = {"growth": growth, "folder": folder_cost, "modes": modes, "predict": predict}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["acting", *parts])
    parser.add_argument("--peers", help="for acting: a Python with Stable-Baselines3")
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", TF_NUM_INTRAOP_THREADS="1")
    if arguments.what == "acting":
        acting(arguments.peers)
    else:
        parts[arguments.what]()
