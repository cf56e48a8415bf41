"""Draws one episode of a trace: a panel for each quantity, with every player's line in it."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hookrl.core.base.errors import HookRLError
from hookrl.core.datasets.tables.headings import find_columns
from hookrl.core.datasets.tables.reading import read_cells

# A column with more elements than this has them all in one panel.
_MOST_APART, _MOST_PANELS, _ROWS = 8, 36, 7
_SO_FAR = "return so far"


def _episodes(path: Path, label: str | None) -> dict[str, dict[str, Any]]:
    """Each player's first episode, as `[steps, lines]` values by the title of their panel."""
    cells = read_cells(path, {})
    headings = find_columns(cells.headings, {}, cells.label)
    if not len(cells) or not {"rewards", "eps_id"} <= headings.keys():
        raise HookRLError(f"{path} is no trace. Write one with: hookrl eval DIR --trace FILE.csv")
    panels: dict[str, list[str]] = {}
    for name, own in headings.items():
        if name.partition("/")[0] in ("obs", "actions", "rewards", "value"):
            panels |= {x: [x] for x in own} if len(own) <= _MOST_APART else {name: own}
    players = cells.column(headings["player"][0]).astype(str) if "player" in headings else None
    episodes, found = cells.ids(headings["eps_id"][0])[0], {}
    for player in ["policy"] if players is None else players.unique():
        is_own = np.ones(len(cells), bool) if players is None else (players == player).to_numpy()
        rows = cells.changed({}, episodes == episodes[is_own.argmax()])
        given = {x: own for x, own in panels.items() if not rows.column(own[0]).isna().all()}
        values = {x: np.stack(list(map(rows.numbers, own)), 1) for x, own in given.items()}
        values[_SO_FAR] = np.cumsum(rows.numbers(headings["rewards"][0]))[:, None]
        found[f"{label}: {player}" if label else player] = values
    return found


def draw_traces(paths: Sequence[Path], labels: Sequence[str] | None, new_figure: Any) -> Any:
    names: Sequence[str | None] = labels or ([x.stem for x in paths] if paths[1:] else [None])
    players = {k: x for pair in zip(paths, names, strict=True) for k, x in _episodes(*pair).items()}
    titles = list(dict.fromkeys(title for values in players.values() for title in values))
    hidden = titles[: max(0, len(titles) - _MOST_PANELS)]
    titles, columns = titles[len(hidden) :], math.ceil((len(titles) - len(hidden)) / _ROWS)
    rows = math.ceil(len(titles) / columns)
    figure, lines = new_figure(2 + 5.5 * columns, 1 + 1.3 * rows), {}
    grid = figure.subplots(rows, columns, sharex=True, squeeze=False).T.ravel()
    for axes, title in zip(grid, titles, strict=False):
        for place, (player, values) in enumerate(players.items()):
            if title in values:
                style = {"color": f"C{place}", "lw": 1.2, "linestyle": ("-", "--")[place % 2]}
                style["drawstyle"] = "steps-post" if title.startswith("actions") else "default"
                marker = "o" if len(values[title]) == 1 else ""
                lines[player] = axes.plot(values[title], marker=marker, **style)[0]
        axes.set_title(title, fontsize="medium", loc="left")
        axes.grid(alpha=0.3)
    for axes in grid[len(titles) :]:
        axes.remove()
    grid[len(titles) - 1].tick_params(labelbottom=True)
    figure.legend(lines.values(), lines, loc="outside upper right", ncols=len(lines))
    left_out = f", without the first {len(hidden)} quantities" if hidden else ""
    figure.supxlabel(f"steps of the first episode{left_out}", fontsize="medium")
    return figure
