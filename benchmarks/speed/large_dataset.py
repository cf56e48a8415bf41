"""Trains on Parquet files of four times the memory that the process may take. Linux only."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ALLOWED, WIDTH, ROWS = 2 * 10**9, 62, 500_000


def write(folder: Path) -> int:
    """The action is whether the first number is positive. Returns the bytes on disk."""
    import pandas as pd  # Not in the limited process, where its allocator would reserve 1 GB.

    rng, size = np.random.default_rng(0), 0
    while size < 4 * ALLOWED:
        frame = pd.DataFrame(rng.standard_normal((ROWS, WIDTH), np.float32)).add_prefix("obs_")
        frame["action"] = (frame["obs_0"] > 0).astype(int)
        frame.to_parquet(path := folder / f"{size}.parquet", compression=None, use_dictionary=False)
        size += path.stat().st_size
    return size


def train(folder: str) -> None:
    from gymnasium import spaces

    import hookrl

    policy = hookrl.get_policy("bc")(spaces.Box(-9, 9, (WIDTH,)), spaces.Discrete(2), {"seed": 0})
    started = time.perf_counter()
    hookrl.train(policy, folder, 10_000)
    seconds, obs = (
        time.perf_counter() - started,
        np.random.default_rng(1).normal(size=(5000, WIDTH)),
    )
    right = np.mean(policy.compute_actions(obs, explore=False)[0] == (obs[:, 0] > 0))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"10,000 updates in {seconds:.0f} s, {right:.1%} right, with a peak of {peak:.2f} GB")


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(train(sys.argv[1]))
    with tempfile.TemporaryDirectory() as scratch:
        print(f"{write(Path(scratch)) / 1e9:.1f} GB of files", flush=True)
        subprocess.run(
            [sys.executable, __file__, scratch],
            check=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (ALLOWED, ALLOWED)),
        )
