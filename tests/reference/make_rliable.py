"""Writes rliable.json. It needs the package rliable, and not hookrl."""

import json
from importlib import metadata
from pathlib import Path

import numpy as np
from rliable import library, metrics

THRESHOLDS = [0.2, 0.5, 0.8]


def case(runs, tasks):
    rng = np.random.default_rng(runs)
    first = rng.beta(2, 2, (runs, tasks)).round(2)  # Rounded, so that some are tied.
    second = (rng.beta(2, 2, (runs, tasks)) + 0.1).round(2)
    np.random.seed(0)
    iqm = library.get_interval_estimates(
        {"": second}, lambda x: np.array([metrics.aggregate_iqm(x)]), reps=20_000
    )
    better = library.get_interval_estimates(
        {"": (second, first)}, metrics.probability_of_improvement, reps=2000
    )
    profile = library.create_performance_profile({"": second}, THRESHOLDS, reps=2000)
    found = {"iqm": iqm, "improvement": better, "profile": profile}
    found = {name: [np.squeeze(part[""]).tolist() for part in x] for name, x in found.items()}
    return {"first": first.T.tolist(), "second": second.T.tolist(), "above": THRESHOLDS, **found}


if __name__ == "__main__":
    content = {
        "rliable": metadata.version("rliable"),
        "cases": [case(10, 3), case(5, 1), case(7, 2)],
    }
    Path(__file__).with_name("rliable.json").write_text(json.dumps(content) + "\n")
