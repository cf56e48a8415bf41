"""The shop, which asks a server for each day's order: python shop.py URL PERIODS."""

import json
import sys
import time
import urllib.request
from typing import Any

from inventory import DAYS, Inventory


def call(url: str, **body: Any) -> Any:
    with urllib.request.urlopen(url, json.dumps(body).encode() if body else None) as answer:
        return json.load(answer)


def trade(url: str, periods: int) -> list[float]:
    """The profits are booked at the end of each week."""
    env, profits, first = Inventory(), [], call(f"{url}/status")["timestep"]
    for period in range(periods):
        (obs, _), unbooked = env.reset(seed=1000 + period), []
        profits.append(0.0)
        for day in range(1, DAYS + 1):
            decision = call(f"{url}/act", obs=obs, episode=period)
            obs, profit, *_ = env.step(decision["action"])
            unbooked.append({"id": decision["id"], "reward": profit})
            profits[-1] += profit
            while unbooked and day % 7 == 0:
                call(f"{url}/report", **unbooked.pop())
        call(f"{url}/end", obs=obs, episode=period, truncated=True)
        # Real days would leave the learner time enough.
        while call(f"{url}/status")["timestep"] < first + DAYS * period:
            time.sleep(0.01)
    return profits


if __name__ == "__main__":
    made = trade(sys.argv[1], int(sys.argv[2]))
    print(f"mean profit {sum(made[:10]) / 10:.1f} at first, and {sum(made[-10:]) / 10:.1f} at last")
