"""Writes 100 periods of the rule's orders as the shop's system would: python write_logs.py FILE."""

import csv
import random
import sys

from inventory import DAYS, MOST_CASES, WEEKDAYS, Inventory, rule


def write_logs(path: str) -> None:
    """The manager overrules the rule on a tenth of the days, and a few stocks are not noted."""
    env, chance = Inventory(), random.Random(0)
    with open(path, "w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["period", "weekday", "stock", "arriving", "cases", "profit"])
        for period in range(100):
            obs, _ = env.reset(seed=period)
            for _ in range(DAYS):
                cases = chance.randint(0, MOST_CASES) if chance.random() < 0.1 else rule(obs)
                stock = "" if chance.random() < 0.01 else obs["stock"]
                cells = [period, WEEKDAYS[obs["weekday"]], stock, obs["arriving"], cases]
                obs, profit, *_ = env.step(cases)
                rows.writerow([*cells, round(profit, 2)])


if __name__ == "__main__":
    write_logs(sys.argv[1])
