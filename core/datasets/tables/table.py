"""A dataset whose steps are the rows of a table."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tree

from hookrl.core.base.errors import DataError, warn
from hookrl.core.batch.sample_batch import NEXT
from hookrl.core.datasets.dataset import Dataset, Parts
from hookrl.core.datasets.episodes import ENDS, episode_columns, read_flags
from hookrl.core.datasets.tables.cells import Cells
from hookrl.core.datasets.tables.headings import Wanted, find_columns


class _WhenAsked(Mapping[str, Any]):
    """Columns that are made only if they are read, as a log has others that hold text."""

    def __init__(self, makers: Mapping[str, Callable[[], Any]]) -> None:
        self._makers = {name: functools.cache(make) for name, make in makers.items()}

    def __getitem__(self, name: str) -> Any:
        return self._makers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)


@dataclasses.dataclass(frozen=True)
class Table(Dataset):
    """`rows` has each step's row as its user sees it, and `headings` those of each column."""

    label: str = ""
    rows: Any = None
    headings: Wanted = dataclasses.field(default_factory=dict)

    def shaped(self, name: str, specs: Any) -> Any:
        return _reshaped(self.column(name), specs)

    def fault(self, message: str) -> DataError:
        def with_headings(found: re.Match[str]) -> str:
            own = self.headings.get(found[0])
            return f"{found[0]} ({', '.join(map(repr, own))})" if own else found[0]

        message = re.sub(r"\w+", with_headings, message, count=1)
        message = re.sub(r"row (\d+)", lambda found: f"row {self.rows[int(found[1])]}", message)
        return DataError(f"In {self.label}: {message}")

    def completed(self, names: Collection[str]) -> "Table":
        """A log often has only each step's own observation, and only the ids of its episodes."""
        table = self
        has_ends = self.spelling("terminateds") or self.spelling("dones")
        knows_episodes = self.spelling("eps_id") or self.spelling("truncateds")
        if "terminateds" in names and not has_ends and knows_episodes:
            warn(
                f"{self.label} has no column terminateds, so each of its episodes counts as cut "
                "short by a time limit. If any ends by itself, add that column."
            )
            table = self._with({"terminateds": lambda: np.zeros(len(self.rows), bool)})
        following = [x for x in names if x.startswith(NEXT) and not self.spelling(x)]
        following = [x for x in following if self.spelling(x.removeprefix(NEXT))]
        return _with_next_rows(table, following) if following else table

    def _with(self, makers: Mapping[str, Callable[[], Any]]) -> "Table":
        own = {name: functools.partial(self.columns.__getitem__, name) for name in self.columns}
        return dataclasses.replace(self, columns=_WhenAsked(own | dict(makers)))


def _reshaped(column: Any, specs: Any) -> Any:
    """A row's cells are flat. What doesn't fit is left for the policy's own check to name."""
    if isinstance(column, Parts) and tree.is_nested(specs):
        pairs = specs.items() if isinstance(specs, Mapping) else enumerate(specs)
        known = {str(key): spec for key, spec in pairs}
        return Parts({key: _reshaped(part, known.get(key)) for key, part in column.items()})
    fits = isinstance(column, np.ndarray) and hasattr(specs, "shape")
    if fits and column[0].size == specs.shape.num_elements():
        return column.reshape(len(column), *specs.shape)
    return column


def _at(column: Any, index: Any) -> Any:
    if isinstance(column, Parts):
        return Parts({key: _at(part, index) for key, part in column.items()})
    return column[index]


def _with_next_rows(table: Table, names: list[str]) -> Table:
    """Each `new_x` is `x` of the next row. A step that has none and needs one is left out."""
    ends = {name: table.column(name) for name in ENDS if table.spelling(name)}
    try:
        flags = {name: read_flags(name, column) for name, column in ends.items()}
    except DataError as error:
        raise table.fault(str(error)) from None
    known = {x: table.column(x) for x in ("obs", "new_obs", "eps_id") if table.spelling(x)}
    episodes = episode_columns(known, flags, len(table.rows))
    terminated = episodes["terminateds"]
    is_kept = terminated | ~episodes["truncateds"]
    kept = np.flatnonzero(is_kept)
    if not len(kept):
        raise DataError(
            f"In {table.label}, no row is followed by one of its episode. Add {names[0]}."
        )
    # Nothing is read after a termination, so that step's own values will do.
    following = np.where(terminated[kept], kept, kept + 1)

    def rows_of(name: str, index: Any) -> Callable[[], Any]:
        return lambda: _at(table.column(name), index)

    makers = {name: rows_of(name, kept) for name in table.columns if name not in ENDS}
    makers |= {name: rows_of(name.removeprefix(NEXT), following) for name in names}
    if "terminateds" in flags or "dones" in flags:
        makers["terminateds"] = lambda: terminated[kept]
    makers["truncateds"] = lambda: ~is_kept[following]
    return dataclasses.replace(table, columns=_WhenAsked(makers), rows=table.rows[kept])


def table_of(frame: Any, wanted: Wanted, path: Path | None) -> Table:
    """The columns in `wanted` are checked now, and any others when they are read."""
    label = str(path) if path else "the data frame"
    frame = frame.set_axis([str(each).strip() for each in frame.columns], axis=1)
    headings = find_columns(list(frame.columns), wanted, label)
    if not len(frame):
        raise DataError(f"There are no rows in {label}.")
    cells = Cells(frame, label)
    episodes = _episode_numbers(cells, headings.get("eps_id", []))
    order = _order(cells, episodes, headings["t"] if "t" in wanted else [])

    def column(name: str) -> Any:
        if name == "eps_id":
            return episodes[order]
        if name in headings:
            return _joined(cells, headings[name], name)[order]
        parts = {
            key.split("/")[name.count("/") + 1] for key in headings if key.startswith(f"{name}/")
        }
        return Parts({part: column(f"{name}/{part}") for part in sorted(parts)})

    names = dict.fromkeys(name.partition("/")[0] for name in headings)
    columns = _WhenAsked({name: functools.partial(column, name) for name in names})
    for name in wanted:
        columns[name.partition("/")[0]]
    return Table(columns, path=path, label=label, rows=frame.index[order], headings=headings)


def _joined(cells: Cells, headings: list[str], name: str) -> Any:
    values = np.column_stack([cells.numbers(heading) for heading in headings])
    is_whole = (values == values.round()).all() and np.abs(values).max() < 2**53
    if is_whole:
        values = values.astype(np.int64)
    is_vector = not is_whole and name.partition("/")[0] in ("obs", "new_obs", "actions")
    return values[:, 0] if values.shape[1] == 1 and not is_vector else values


def _episode_numbers(cells: Cells, headings: list[str]) -> Any:
    """Their ids may be text, and may take several columns. They are numbered as they appear."""
    ids = [cells.filled(heading).to_numpy() for heading in headings]
    if not ids:
        return np.zeros(len(cells.frame), np.int64)
    return cells.frame.groupby(ids, sort=False).ngroup().to_numpy()


def _order(cells: Cells, episodes: Any, time_headings: list[str]) -> Any:
    """Episodes may be interleaved, as in a log of several machines that is kept by the clock."""
    if not time_headings:
        return np.argsort(episodes, kind="stable")
    times = cells.numbers(time_headings[0])
    order = np.lexsort((times, episodes))
    repeats = (np.diff(times[order]) == 0) & (np.diff(episodes[order]) == 0)
    if repeats.any():
        problem = "its episode has that step twice. Is the column eps_id right?"
        raise cells.fault(time_headings[0], order[repeats.argmax() + 1], problem)
    return order
