"""From the logs of a base-stock rule to a tuned policy in an ONNX file: python run.py FOLDER."""

import csv
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from inventory import MOST_CASES, SHELF, Inventory, base_stock, play

import hookrl

HERE = Path(__file__).parent
# The rule is tuned and logged on other demand than it is compared on.
LOGGED_SEEDS, COMPARED_SEEDS = range(100), range(10_000, 10_200)
STEPS, TRIALS, SEEDS = 200_000, 8, 3


def profits_and_fill_rate(act: Any, seeds: range) -> tuple[Any, float]:
    episodes = [play(act, seed) for seed in seeds]
    profits = np.array([sum(day[3] for day in days) for days, _ in episodes])
    return profits, float(np.mean([fill_rate for _, fill_rate in episodes]))


def best_level() -> int:
    """A fair comparison needs the rule at its best."""

    def mean_profit(level: int) -> float:
        return profits_and_fill_rate(base_stock(level), LOGGED_SEEDS)[0].mean()

    return max(range(5, SHELF + 1), key=mean_profit)


def write_logs(rule: Any, path: Path) -> None:
    allowed = [f"may order {cases}" for cases in range(MOST_CASES + 1)]
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(
            ["period", "stock", "on order", "weekday", "cases", "profit", *allowed, "terminated"]
        )
        for seed in LOGGED_SEEDS:
            for obs, info, action, profit in play(rule, seed)[0]:
                cells = [*obs.astype(int), action, round(profit, 2), *info["action_mask"]]
                writer.writerow([seed, *cells, False])  # A period ends only by its time limit.


def clone(logs: Path, folder: Path) -> Any:
    columns = {
        "obs": ["stock", "on order", "weekday"],
        "actions": "cases",
        "action_mask": "may order *",
        "eps_id": "period",
    }
    spaces = Inventory.observation_space, Inventory.action_space
    policy = hookrl.get_policy("bc")(*spaces, {"seed": 0}, hooks=["action_mask"])
    # Not for long: a clone that is sure of itself leaves ppo nothing to explore with.
    hookrl.train(policy, hookrl.read_dataset(logs, columns), steps=300, out=folder)
    return policy


def tune(start: Path, folder: Path) -> list[Path]:
    """Returns the winner's runs, each on a new seed."""
    command = [sys.executable, "-m", "hookrl", "tune", "ppo", f"{HERE / 'inventory.py'}:Inventory"]
    command += ["--hook", "action_mask", "--init-from", start, "--info-key", "fill_rate"]
    command += ["--set", "minibatch_size=256"]
    command += ["--steps", STEPS, "--trials", TRIALS, "--final-seeds", SEEDS, "--out", folder]
    subprocess.run([str(word) for word in command], check=True)
    return sorted(folder.glob("trial-*/seed-*"))


def greedy(policy: Any) -> Any:
    return lambda obs, info: int(policy.compute_single_action(obs, info=info, explore=False)[0])


def compare(rule: Any, others: dict[str, Any]) -> None:
    print(f"\nOn the same {len(COMPARED_SEEDS)} periods, with 95% intervals over the periods:")
    base, fill_rate = profits_and_fill_rate(rule, COMPARED_SEEDS)
    print(f"{'the rule':20}profit {base.mean():6.1f}  fill rate {fill_rate:.3f}")
    for name, policy in others.items():
        profits, fill_rate = profits_and_fill_rate(greedy(policy), COMPARED_SEEDS)
        gains = profits - base
        margin = 1.96 * gains.std(ddof=1) / np.sqrt(len(gains))
        gain = f"against the rule {gains.mean():+.1f} ± {margin:.1f}"
        print(f"{name:20}profit {profits.mean():6.1f}  fill rate {fill_rate:.3f}  {gain}")


def deploy(policy: Any, path: Path) -> None:
    policy.export(path, format="onnx")
    seeds = COMPARED_SEEDS[:20]
    command = [sys.executable, str(HERE / "deployed.py"), str(path), *map(str, seeds)]
    found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    own = [[day[2] for day in play(greedy(policy), seed)[0]] for seed in seeds]
    same = int(np.equal(own, found["actions"]).sum())
    how = "with" if found["has_tensorflow"] else "without"
    print(f"\n{path.name} gives the same order on {same} of {np.size(own)} days, {how} TensorFlow.")


def main(out: Path) -> None:
    out.mkdir(parents=True)
    level = best_level()
    print(f"The best base-stock level is {level}.", flush=True)
    write_logs(base_stock(level), out / "logs.csv")
    cloned = clone(out / "logs.csv", out / "clone")
    runs = tune(out / "clone", out / "tuning")
    tuned = {f"ppo, {run.name}": hookrl.load(run) for run in runs}
    compare(base_stock(level), {"its clone": cloned, **tuned})
    hookrl.plot(runs[0].parent, labels="ppo", health=True).savefig(out / "health.png")
    deploy(next(iter(tuned.values())), out / "policy.onnx")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/inventory"))
