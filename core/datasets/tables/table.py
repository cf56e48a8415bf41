"""A dataset whose steps are the rows of a table."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tree

from hookrl.core.base.errors import DataError
from hookrl.core.batch.sample_batch import NEXT
from hookrl.core.datasets.dataset import Dataset, Parts
from hookrl.core.datasets.episodes import ENDS, episode_ends, read_flags
from hookrl.core.datasets.tables.cells import Cells
from hookrl.core.datasets.tables.headings import Wanted, find_columns, how_to_map
from hookrl.core.datasets.tables.order import order_of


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
    """A table's steps, in the order of their episodes.

    Attributes:
        places: where each step is among the cells.
        headings: those of each column. One that the user says is absent has none.
        doubt: why it is not clear which steps follow one another, if it is not.
    """

    cells: Cells = dataclasses.field(kw_only=True)
    places: Any = None
    headings: Wanted = dataclasses.field(default_factory=dict)
    doubt: DataError | None = None

    def gives(self, name: str) -> bool:
        return any(key.partition("/")[0] == name for key in self.headings)

    def near_misses(self, name: str) -> list[str]:
        groups = [x for x in self.cells.groups if x in self.columns and name == "eps_id"]
        return [*groups, *super().near_misses(name)]

    def labels(self, name: str) -> Any:
        return self.cells.column(self.headings[name][0]).astype(str).factorize()[0][self.places]

    def remedy(self, name: str, column: str) -> str:
        heading = self.headings[column][0]
        return f"If it is {name}, {how_to_map(name, heading)}. If not, {how_to_map(name, False)}."

    def check_episodes(self) -> None:
        if self.doubt:
            raise self.doubt

    def shaped(self, name: str, specs: Any) -> Any:
        return _reshaped(self.column(name), specs)

    def fault(self, message: str) -> DataError:
        def with_headings(found: re.Match[str]) -> str:
            own = self.headings.get(found[0])
            return f"{found[0]} ({', '.join(map(repr, own))})" if own else found[0]

        message = re.sub(r"\w+", with_headings, message, count=1)
        message = re.sub(r"(?<=row )\d+", lambda x: self.cells.row(self.places[int(x[0])]), message)
        return DataError(f"In {self.cells.label}: {message}")

    def completed(self, names: Collection[str]) -> "Table":
        """A log often has only each step's own observation, and only the ids of its episodes."""
        table = self
        if "terminateds" in names and not (self.spelling("terminateds") or self.spelling("dones")):
            if not self.gives("terminateds"):
                raise self._no_terminations()
            table = self._with({"terminateds": lambda: np.zeros(len(self.places), bool)})
        following = [x for x in names if x.startswith(NEXT) and not self.spelling(x)]
        following = [x for x in following if self.spelling(x.removeprefix(NEXT))]
        return _with_next_rows(table, following) if following else table

    def _no_terminations(self) -> DataError:
        near = [*self.near_misses("terminateds"), *self.near_misses("dones")]
        heading = self.headings[near[0]][0] if near else "HEADING"
        named, absent = how_to_map("terminateds", heading), how_to_map("terminateds", False)
        return DataError(
            f"There is no column terminateds in {self.cells.label}, to tell an episode that ends "
            f"by itself from one that is cut short. To name it, {named}. If no episode ends by "
            f"itself, {absent}."
        )

    def _with(self, makers: Mapping[str, Callable[[], Any]]) -> "Table":
        own = {name: functools.partial(self.columns.__getitem__, name) for name in self.columns}
        return dataclasses.replace(self, columns=_WhenAsked(own | dict(makers)))


def _reshaped(column: Any, specs: Any) -> Any:
    """A flat row takes any shape. What doesn't fit is left for the policy's own check to name."""
    if isinstance(column, Parts) and tree.is_nested(specs):
        pairs = specs.items() if isinstance(specs, Mapping) else enumerate(specs)
        known = {str(key): spec for key, spec in pairs}
        return Parts({key: _reshaped(part, known.get(key)) for key, part in column.items()})
    fits = isinstance(column, np.ndarray) and hasattr(specs, "shape")
    if fits and column[0].size == specs.shape.num_elements():
        ours, theirs = ([n for n in shape if n > 1] for shape in (column.shape[1:], specs.shape))
        if ours == theirs or min(len(ours), len(theirs)) < 2:
            return column.reshape(len(column), *specs.shape)
    return column


def _at(column: Any, index: Any) -> Any:
    if isinstance(column, Parts):
        return Parts({key: _at(part, index) for key, part in column.items()})
    return column.take(index, axis=0)


def _with_next_rows(table: Table, names: list[str]) -> Table:
    """Each `new_x` is `x` of the next row. A step that has none and needs one is left out."""
    ends = {name: table.column(name) for name in ENDS if table.spelling(name)}
    try:
        flags = {name: read_flags(name, column) for name, column in ends.items()}
    except DataError as error:
        raise table.fault(str(error)) from None
    telling = ("obs", "new_obs", "eps_id") if table.spelling("new_obs") else ("eps_id",)
    known = {name: table.column(name) for name in telling if table.spelling(name)}
    terminated, truncated = episode_ends(known, flags, len(table.places))
    is_kept = terminated | ~truncated
    kept = np.flatnonzero(is_kept)
    if not len(kept):
        raise DataError(
            f"In {table.cells.label}, no row is followed by one of its episode. Add {names[0]}."
        )
    # Nothing is read after a termination, so that step's own values will do.
    following = kept + ~terminated[kept]

    def rows_of(name: str, index: Any) -> Callable[[], Any]:
        return lambda: _at(table.column(name), index)

    makers = {name: rows_of(name, kept) for name in table.columns if name not in ENDS}
    makers |= {name: rows_of(name.removeprefix(NEXT), following) for name in names}
    if "terminateds" in flags or "dones" in flags:
        makers["terminateds"] = lambda: terminated[kept]
    makers["truncateds"] = lambda: ~is_kept[following]
    return dataclasses.replace(table, columns=_WhenAsked(makers), places=table.places[kept])


def table_of(cells: Cells, wanted: Wanted, path: Path | None) -> Table:
    """The columns in `wanted` are checked now, and any others when they are read."""
    headings = find_columns(cells.headings, wanted, cells.label)
    if not len(cells):
        raise DataError(f"There are no rows in {cells.label}.")
    order = order_of(cells, headings, wanted)
    is_in_order = (order.places[1:] > order.places[:-1]).all()

    def column(name: str) -> Any:
        if name == "eps_id":
            return order.episodes
        if name in headings:
            values = _joined([cells.numbers(heading) for heading in headings[name]], name)
            return values if is_in_order else _at(values, order.places)
        parts = {
            key.split("/")[name.count("/") + 1] for key in headings if key.startswith(f"{name}/")
        }
        return Parts({part: column(f"{name}/{part}") for part in sorted(parts)})

    names = dict.fromkeys(name.partition("/")[0] for name, own in headings.items() if own)
    if not order.links.all():
        names["eps_id"] = None
    columns = _WhenAsked({name: functools.partial(column, name) for name in names})
    for name in wanted:
        if name != "t":
            columns.get(name.partition("/")[0])
    return Table(
        columns, path=path, cells=cells, places=order.places, headings=headings, doubt=order.doubt
    )


def _joined(columns: list[Any], name: str) -> Any:
    if any(isinstance(column, Parts) for column in columns):
        if len(columns) > 1:
            raise DataError(f"The column {name} has a struct, which must be its only heading.")
        return Parts({key: _joined([part], name) for key, part in columns[0].items()})
    is_whole = all(map(_is_whole, columns))
    is_vector = not is_whole and name.partition("/")[0] in ("obs", "new_obs", "actions")
    if len(columns) == 1 and columns[0].ndim > 2:
        values = columns[0]
    else:
        flat = [x.reshape(len(x), -1) for x in columns]
        values = np.hstack(flat) if len(flat) > 1 else flat[0]
        values = values[:, 0] if values.shape[1] == 1 and not is_vector else values
    return values.astype(np.int64, copy=False) if is_whole else values


def _is_whole(values: Any) -> bool:
    if values.dtype.kind != "f":
        return True
    return bool((values == values.round()).all() and np.abs(values).max(initial=0) < 2**53)
