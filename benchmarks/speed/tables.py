"""Times the reading of a CSV file of a million rows into a policy's columns, beside pandas."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from gymnasium import spaces

import hookrl
from hookrl.core.datasets.columns import read_steps
from hookrl.core.policy.policy import parts_of

ROWS, EPISODE_STEPS, ROUNDS = 1_000_000, 200, 9
DIALECTS = {"commas": {}, "semicolons, decimal commas": {"sep": ";", "decimal": ","}}


def log() -> pd.DataFrame:
    random, rows = np.random.default_rng(0), np.arange(ROWS)
    columns = {
        "episode": rows // EPISODE_STEPS,
        "t": rows % EPISODE_STEPS,
        **{f"obs_{i}": random.normal(size=ROWS).round(6) for i in range(4)},
        "action": random.integers(2, size=ROWS),
        "reward": random.normal(size=ROWS).round(6),
        "terminated": (rows + 1) % (2 * EPISODE_STEPS) == 0,
    }
    return pd.DataFrame(columns)


def cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def compare(name: str, path: Path) -> None:
    policy = hookrl.get_policy("dqn")(spaces.Box(-np.inf, np.inf, (4,)), spaces.Discrete(2))
    works = [
        lambda: pd.read_csv(path, **DIALECTS[name]),
        lambda: read_steps(parts_of(policy), hookrl.read_dataset(path)),
    ]
    rounds = [[cpu_seconds(work) for work in works] for _ in range(ROUNDS)]
    theirs, ours = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{name}, {path.stat().st_size / 1e6:.0f} MB: pandas {theirs:.2f} s of CPU time, "
        f"hookrl {ours:.2f} s, {ours / theirs:.2f} times as long"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name, dialect in DIALECTS.items():
            log().to_csv(Path(folder, "log.csv"), index=False, **dialect)
            compare(name, Path(folder, "log.csv"))
