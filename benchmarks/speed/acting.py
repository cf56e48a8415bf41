"""Times one greedy action, as the median of five rounds. Run it on an idle machine."""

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


def microseconds(functions: dict[str, Callable[[], Any]], calls: int) -> None:
    """Print the time of one call of each, from interleaved rounds less the first."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(6):
        for name, function in functions.items():
            started = time.perf_counter()
            for _ in range(calls):
                function()
            times[name].append((time.perf_counter() - started) / calls * 1e6)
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
    subprocess.run([peers, __file__], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="a Python with Stable-Baselines3 (default: time only that)")
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", TF_NUM_INTRAOP_THREADS="1")
    if arguments.peers:
        acting(arguments.peers)
    else:
        predict()
