"""Looks for slow work in short runs, and writes its table to grid.md. Run it on an idle machine.

A cell is named as in ppo/84x84x4/lstm/16/256, and any such name can be given. The usual cells have
each kind of observation with each family, and spread the other choices over those.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from report import grid_table
from run import check_same_work, in_turns, measure
from work import work_named

RESULTS = Path(__file__).with_name("grid.json")
CELLS = """
    ppo/vector/none/1/32        dqn/vector/none/16/4096     sac/vector/none/1/32
    ppo/wide/none/1024/4096     dqn/wide/none/1/32          td3/wide/none/16/256
    ppo/dict/none/16/256        dqn/dict/none/1024/256      tqc/dict/none/1024/4096
    ppo/10x10x4/none/1024/4096  dqn/10x10x4/none/16/256     sac/10x10x4/none/1/256
    ppo/84x84x4/none/1/32       dqn/84x84x4/none/1024/256   td3/84x84x4/none/1/32
    ppo/128x128x3/none/16/256   dqn/128x128x3/none/1/32     sac/128x128x3/none/16/256
    a2c/vector/none/1024/4096   a2c/84x84x4/none/16/256
    ppo/vector/lstm/1024/4096   ppo/dict/lstm/1/32          ppo/84x84x4/lstm/16/256
    dqn/wide/lstm/16/256        sac/vector/lstm/1/256
"""
ROUNDS = 7
CHOICES = [(mode, threads) for mode in ("fused", "stepwise") for threads in (1, 2)]


def measure_cell(name: str, peers: str, every_choice: bool) -> dict[str, Any]:
    """The peer has the better of one thread and two."""
    sides: dict[str, tuple[Any, ...]] = {"auto": (sys.executable, "hookrl", name)}
    for threads in (1, 2) if work_named(name).peers else ():
        sides[f"sb3 on {threads}"] = peers, "sb3", name, threads
    for mode, threads in CHOICES if every_choice else ():
        sides[f"{mode} on {threads}"] = sys.executable, f"hookrl+{mode}", name, threads
    cell = in_turns(sides, ROUNDS)
    check_same_work(list(cell.values()))
    return cell | {"limit": measure(sys.executable, "limit", name)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="*", default=CELLS.split())
    parser.add_argument("--peers", required=True, help="a Python with sb3-contrib")
    parser.add_argument("--choices", action="store_true", help="try each mode and thread count")
    arguments = parser.parse_args()
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in arguments.cells:
        results[name] = measure_cell(name, arguments.peers, arguments.choices)
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")
        print(grid_table({name: results[name]}).splitlines()[-1], flush=True)
        RESULTS.with_suffix(".md").write_text(grid_table(results))


if __name__ == "__main__":
    main()
