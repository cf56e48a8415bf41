"""From the logs of a base-stock rule to a served policy that beats it: python run.py FOLDER."""

import contextlib
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from inventory import WEEKDAYS, Inventory, rule
from shop import call, trade
from write_logs import write_logs

import hookrl


@contextlib.contextmanager
def served(folder: Path, *flags: str) -> Iterator[str]:
    command = [sys.executable, "-m", "hookrl", "serve", str(folder), "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.findall(r"http://[\d.:]+", server.stdout.readline())[0]
        finally:
            server.terminate()


def main(out: Path) -> None:
    out.mkdir(parents=True)
    write_logs(str(out / "logs.csv"))
    columns = {"obs": {name: name for name in Inventory.observation_space}, "actions": "cases"}
    columns |= {"rewards": "profit", "eps_id": "period", "terminateds": False}
    words = {"weekday": WEEKDAYS}
    logs = hookrl.read_dataset(out / "logs.csv", columns, categories=words, drop_empty=True)
    spaces = Inventory.observation_space, Inventory.action_space
    policy = hookrl.get_policy("iql")(*spaces, {"seed": 0, "model.fcnet_hiddens": [64, 64]})
    hookrl.train(policy, logs, steps=10_000, out=out / "shop")
    with served(out / "shop", "--learn") as url:
        trade(url, periods=200)
    with served(out / "shop") as url:
        result = hookrl.evaluate(
            lambda obs: call(f"{url}/act", obs=obs)["action"],
            Inventory,
            100,
            seed=10_000,
            baseline=rule,
        )
    low, high = result.difference_interval
    print(
        f"the rule earns {result.baseline.mean_return:.1f}, and the server {result.mean_return:.1f}"
    )
    print(f"it gains {result.difference:.1f}, with a 95% interval from {low:.1f} to {high:.1f}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/inventory"))
