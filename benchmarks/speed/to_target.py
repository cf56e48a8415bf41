"""Times `hookrl train auto` and the RL Zoo's tuned PPO, from the command to a target return.

Both play five episodes without exploration every 25,000 steps, which is the Zoo's default, and the
first of those means that reaches the target stops the clock. Run it on an idle machine. It keeps
each result in to_target.json, and makes only the runs that are missing there.
"""

import argparse
import csv
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).with_suffix(".json")
# The ids are those that the Zoo has settings for.
TARGETS = {"LunarLander-v3": 230, "Hopper-v4": 2100, "Walker2d-v4": 3000}
SEEDS, STEPS, EVERY = range(3), 1_000_000, 25_000
Evaluations = list[tuple[int, float]]


def of_hookrl(folder: Path) -> Evaluations:
    path = folder / "run/metrics.csv"
    rows = csv.DictReader(path.read_text().split("\n")[:-1] if path.exists() else [])
    return [
        (int(x["timestep"]), float(x["eval_return_mean"])) for x in rows if x["eval_return_mean"]
    ]


def of_zoo(folder: Path) -> Evaluations:
    pattern = r"Eval num_timesteps=(\d+), episode_reward=(\S+) "
    return [(int(t), float(x)) for t, x in re.findall(pattern, (folder / "log").read_text())]


def timed(command: list[str], read: Callable[[Path], Evaluations], target: float) -> dict[str, Any]:
    """`steps` is None if the run ended first. hookrl's cache is empty."""
    with tempfile.TemporaryDirectory() as name, open(Path(name, "log"), "w") as log:
        env = os.environ | {"HOOKRL_CACHE": f"{name}/cache", "PYTHONUNBUFFERED": "1"}
        started = time.perf_counter()
        with subprocess.Popen(command, cwd=name, env=env, stdout=log, stderr=log) as process:
            while True:
                has_ended = process.poll() is not None
                steps = next((t for t, mean in read(Path(name)) if mean >= target), None)
                if steps or has_ended:
                    break
                time.sleep(0.2)
            seconds = time.perf_counter() - started
            process.kill()
        if not steps and process.returncode:
            sys.exit(Path(name, "log").read_text()[-2000:])
        return {"seconds": round(seconds, 1), "steps": steps}


def table(results: dict[str, Any]) -> str:
    lines, ratios = [], []
    for env, target in TARGETS.items():
        cells, medians = [env, target], []
        for library in ("hookrl", "zoo"):
            runs = [results[f"{library} {env} {seed}"] for seed in SEEDS]
            medians.append(statistics.median(x["seconds"] for x in runs))
            cells.append(
                ", ".join(f"{'' if x['steps'] else 'over '}{x['seconds']:.0f}" for x in runs)
            )
        ratios.append(medians[0] / medians[1])
        lines.append(f"| {' | '.join(map(str, cells))} | **{ratios[-1]:.2f}** |")
    return "\n".join([*lines, f"geometric mean: {statistics.geometric_mean(ratios):.2f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="a Python that has rl_zoo3")
    peers = os.path.abspath(parser.parse_args().peers)
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for seed in SEEDS:
        for env, target in TARGETS.items():
            ours = [sys.executable, "-m", "hookrl", "train", "auto", env, f"--steps={STEPS}"]
            ours += [f"--eval-every={EVERY}", "--out=run"]
            # A second thread does not make it faster.
            theirs = [peers, "-m", "rl_zoo3.train", "--algo=ppo", f"--env={env}", "--num-threads=1"]
            for library, command, read in (("hookrl", ours, of_hookrl), ("zoo", theirs, of_zoo)):
                if (key := f"{library} {env} {seed}") not in results:
                    results[key] = timed([*command, f"--seed={seed}"], read, target)
                    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
                    print(key, results[key], flush=True)
    print(table(results))


if __name__ == "__main__":
    main()
