"""Times twenty seeds of the small DQN: `hookrl sweep`, and then Stable-Baselines3 on every core."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

from work import LONG_DQN

SEEDS, EPISODES, CHOSEN = 20, 20, LONG_DQN


def peer(seeds: range) -> None:
    """One process takes its seeds in turn. It scores each final policy, as a sweep does."""
    import torch
    from stable_baselines3 import DQN
    from stable_baselines3.common.evaluation import evaluate_policy
    from worker import peer_env

    torch.set_num_threads(1)
    for seed in seeds:
        model = DQN("MlpPolicy", peer_env(CHOSEN), seed=seed, **CHOSEN.peer).learn(CHOSEN.steps)
        evaluate_policy(model, peer_env(CHOSEN), EPISODES, warn=False)


def seconds_of(*commands: list[str], **variables: str) -> float:
    started, env = time.perf_counter(), os.environ | variables
    processes = [subprocess.Popen(x, stdout=subprocess.DEVNULL, env=env) for x in commands]
    assert not any(process.wait() for process in processes)
    return time.perf_counter() - started


def sweep(*flags: str) -> float:
    """With an empty cache, so that each process compiles."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "hookrl", "sweep", CHOSEN.algorithm, CHOSEN.env, *flags]
        command += [f"--set={key}={json.dumps(value)}" for key, value in CHOSEN.config.items()]
        command += [f"--steps={CHOSEN.steps}", f"--seeds=0-{SEEDS - 1}", f"--out={folder}/sweep"]
        return seconds_of([*command, "--no-preset"], HOOKRL_CACHE=f"{folder}/cache")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="a Python that has Stable-Baselines3")
    parser.add_argument("--share", type=int, help=argparse.SUPPRESS)
    arguments, cores = parser.parse_args(), len(os.sched_getaffinity(0))
    if arguments.share is not None:
        peer(range(arguments.share, SEEDS, cores))
        return
    print(f"hookrl, with ten evaluations in each run: {sweep():.1f} s", flush=True)
    print(f"hookrl: {(plain := sweep('--eval-every=0')):.1f} s", flush=True)
    if arguments.peers:
        theirs = seconds_of(*([arguments.peers, __file__, f"--share={n}"] for n in range(cores)))
        print(f"Stable-Baselines3: {theirs:.1f} s, or {theirs / plain:.1f} times as long")


if __name__ == "__main__":
    main()
