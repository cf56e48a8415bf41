"""A dataset whose steps are the rows of a table, in the order of their episodes."""

import contextlib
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
from hookrl.core.datasets.dataset import ENDS, Dataset, Nested, episode_ends, loosely, read_flags
from hookrl.core.datasets.tables.cells import Cells
from hookrl.core.datasets.tables.headings import Wanted, how_to_map

# Without a mapping, these may hold the time. Their values must show that they do.
_CLOCKS = ("t", "step", "timestep", "episodestep", "timestamp", "datetime", "date", "time")
# A step is a gap if it is this many times as long as the usual one.
_GAP, _GAP_IF_IRREGULAR = 1.5, 20
# Of an episode's steps, this many show its own pace.
_ENOUGH_STEPS = 3


@dataclasses.dataclass(frozen=True)
class Order:
    """Which of a table's rows follow one another.

    Attributes:
        places: the rows, in order.
        links: for each of those but the last, whether the next is of the same unbroken episode.
        doubt: why that is not clear, if it is not.
    """

    places: Any
    links: Any
    doubt: DataError | None = None

    @property
    def episodes(self) -> Any:
        return np.r_[0, np.cumsum(~self.links)]


def order_of(cells: Cells, headings: Wanted, wanted: Wanted) -> Order:
    """Episodes may be interleaved, as in a log of several machines that is kept by the clock."""
    ended = np.zeros(len(cells), bool)
    for heading in (heading for name in ENDS for heading in headings.get(name, ())):
        ended |= np.reshape(cells.numbers(heading), (len(cells), -1)).any(1)
    id_headings = headings.get("eps_id", [])
    ids, folded = _episode_numbers(cells, id_headings)
    rows = _Rows(cells, ids, ended, has_ids=bool(id_headings))
    order = rows.order(headings, wanted)
    if any(own and name.partition("/")[0] == "new_obs" for name, own in headings.items()):
        # Each row is a whole step, and its observations show whether the next one follows it.
        return Order(order.places, np.diff(ids[order.places]) == 0)
    if folded.max() < ids.max() and not order.doubt:
        with contextlib.suppress(DataError):  # They have the same steps, so they are two episodes.
            other = dataclasses.replace(rows, ids=folded).order(headings, wanted)
            joins = other.links & ~ended[other.places[:-1]] & (np.diff(ids[other.places]) != 0)
            if joins.any() and not other.doubt:
                before, place = other.places[joins.argmax() :][:2]
                problem = (
                    f"the id differs only in case from that of row {cells.row(before)}. Spell them "
                    "alike if they are one episode, and otherwise rename one."
                )
                return dataclasses.replace(order, doubt=cells.fault(id_headings[0], place, problem))
    return order


def _episode_numbers(cells: Cells, headings: list[str]) -> list[Any]:
    """Numbers for the ids as they appear: one set in which case counts, and one in which not."""
    import pandas

    def numbered(fold: Callable[[str], str]) -> Any:
        numbers = np.zeros(len(cells), np.int64)
        for i, (places, texts) in enumerate(columns):
            own = pandas.factorize(np.array([fold(text) for text in texts], object))[0][places]
            numbers = pandas.factorize(numbers * len(texts) + own)[0] if i else own
        return numbers

    columns = [cells.ids(heading) for heading in headings]
    return [numbered(str), numbered(str.casefold)]


@dataclasses.dataclass(frozen=True)
class _Rows:
    """`ids` and `ended` are in the file's order."""

    cells: Cells
    ids: Any
    ended: Any
    has_ids: bool

    def order(self, headings: Wanted, wanted: Wanted) -> Order:
        if wanted.get("t") and headings["t"]:
            return self._by_clock(headings["t"])[0]
        doubt = None
        for clock in [] if "t" in wanted else unmapped_clocks(self.cells, headings, wanted):
            try:
                return self._by_unmapped_clock(clock)
            except DataError as error:
                if clock == ["t"]:  # Any other heading may well mean something else.
                    doubt = DataError(f"{error} If t is not the time, {how_to_map('t', False)}.")
                    break
        return dataclasses.replace(self._by_file(), doubt=doubt)

    def _by_unmapped_clock(self, clock: list[str]) -> Order:
        order, is_regular = self._by_clock(clock)
        moves = np.diff(order.places)[order.links]
        runs_one_way = (moves > 0).all() or (moves < 0).all()
        is_named_clearly = clock == ["t"] or loosely(clock[0]) == "timestamp"
        if is_regular or self.cells.are_dates(clock[0]) or (is_named_clearly and runs_one_way):
            return order
        raise DataError(
            f"In {self.cells.label}, the column {clock[0]!r} is out of order, and does not count "
            f"evenly. To sort by it, {how_to_map('t', clock[0])}."
        )

    def _by_file(self) -> Order:
        """An id comes back if episodes take turns, and also if two logs were joined."""
        places = np.argsort(self.ids, kind="stable")
        links = np.diff(self.ids[places]) == 0
        adjacent = links & (np.diff(places) == 1)
        returns = links & ~adjacent & ~self.ended[places[:-1]]
        # Episodes that take turns often give way after one row. A joined log's do only when over.
        after_one_row = returns & ~np.r_[False, adjacent][:-1]
        take_turns = 3 * after_one_row.sum() >= returns.sum()
        return Order(places, links if take_turns else links & ~returns)

    def _by_clock(self, headings: list[str]) -> tuple[Order, bool]:
        """Also says whether most steps take the same time."""
        times, ids = _times(self.cells, headings), self.ids
        places = np.argsort(ids, kind="stable")
        links, steps = np.diff(ids[places]) == 0, np.diff(times[places])
        # A clock may start again after an episode's end, and without ids it shows one by that.
        restarts = self.ended[places[:-1]]
        if not self.has_ids:
            restarts = restarts | ((times[1:] == times.min()) & (steps < 0))
        back = links & (steps <= 0)
        if back.any():
            by_time = np.lexsort((times, ids))
            repeats = by_time[1:][links & (np.diff(times[by_time]) == 0)]
            wrong = places[1:][back & ~restarts]
            if len(repeats) and len(wrong):
                place = min(np.intersect1d(repeats, wrong), default=repeats.min())
                problem = "its episode has that step twice. Remove one, or give it another eps_id."
                raise self.cells.fault(headings[0], place, problem)
            mixes_episodes = not self.has_ids or (links & self.ended[by_time[:-1]]).any()
            if len(repeats) or (mixes_episodes and self.ended[places[:-1]][back].all()):
                links &= ~back
            else:
                places, steps = by_time, np.diff(times[by_time])
        inside = links & ~self.ended[places[:-1]]
        gaps, is_regular = _gaps(steps[inside], ids[places[1:]][inside])
        links[np.flatnonzero(inside)[gaps]] = False
        return Order(places, links), is_regular


def unmapped_clocks(cells: Cells, headings: Wanted, wanted: Wanted) -> Iterator[list[str]]:
    used = {heading for name in wanted for heading in headings[name]}
    free = {loosely(x): x for x in sorted(cells.headings) if x not in used}
    # `T` may also be a temperature.
    if free.get("t") == "T" and not (cells.are_dates("T") or cells.column("T").isin([0, 1]).any()):
        del free["t"]
    if "time" in free and cells.are_times_of_day(free["time"]):
        time = free.pop("time")  # Alone, it would mix the days.
        if "date" in free and "t" not in free:
            yield [free["date"], time]
    yield from ([free[name]] for name in _CLOCKS if name in free)


def _times(cells: Cells, headings: list[str]) -> Any:
    """One number from a date and a time of day, or from counts such as a day and its hour."""
    headings = sorted(headings, key=cells.are_times_of_day)
    times = cells.times(headings[0])
    if cells.are_dates(headings[0]) and len(headings) == 1 and not (times % 1).any():
        days = times.astype("datetime64[D]")
        if np.is_busday(days).all():  # Then Monday follows Friday.
            return np.busday_count(days.min(), days).astype(float)
    for heading in headings[1:]:
        part = cells.times(heading)
        if not cells.are_times_of_day(heading):
            values = np.unique(part)
            span = np.ptp(values) + min(np.diff(values), default=1)
            times, part = times * span, part - values[0]
        times = times + part
    return times


def _gaps(steps: Any, ids: Any) -> tuple[Any, bool]:
    """Which steps take far longer than is usual in their episode, and whether most take as long."""
    import pandas

    if not len(steps) or steps.min() == steps.max():
        return np.zeros(len(steps), bool), True
    episodes = pandas.Series(steps).groupby(ids)
    own = episodes.quantile(0.5, "lower").where(episodes.size() >= _ENOUGH_STEPS)
    usual = own.fillna(np.quantile(steps, 0.5, method="lower")).loc[ids].to_numpy()
    paces = steps / usual
    is_steady = np.mean(np.abs(paces - 1) < 0.25) >= 0.5
    is_regular = np.mean(np.abs(paces - 1) < 1e-3) > 0.5
    return paces > (_GAP if is_steady else _GAP_IF_IRREGULAR), bool(is_regular)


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

    def check_holds_varying(self) -> None:
        if not any(name.endswith("/mask") for name in self.headings):
            raise DataError(
                f"A cell of {self.cells.label} cannot hold a Text, a Sequence, a Graph or a OneOf. "
                "Pass a dict of columns instead, with the observations as the environment has them."
            )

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
    if isinstance(column, Nested) and tree.is_nested(specs):
        pairs = specs.items() if isinstance(specs, Mapping) else enumerate(specs)
        known = {str(key): spec for key, spec in pairs}
        return Nested({key: _reshaped(part, known.get(key)) for key, part in column.items()})
    fits = isinstance(column, np.ndarray) and hasattr(specs, "shape")
    if fits and column[0].size == specs.shape.num_elements():
        ours, theirs = ([n for n in shape if n > 1] for shape in (column.shape[1:], specs.shape))
        if ours == theirs or min(len(ours), len(theirs)) < 2:
            return column.reshape(len(column), *specs.shape)
    return column


def _at(column: Any, index: Any) -> Any:
    if isinstance(column, Nested):
        return Nested({key: _at(part, index) for key, part in column.items()})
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


def table_of(
    cells: Cells, headings: Wanted, wanted: Wanted, order: Order, path: Path | None
) -> Table:
    """The columns in `wanted` are checked now, and any others when they are read."""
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
        return Nested({part: column(f"{name}/{part}") for part in sorted(parts)})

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
    if any(isinstance(column, Nested) for column in columns):
        if len(columns) > 1:
            raise DataError(f"The column {name} has a struct, which must be its only heading.")
        return Nested({key: _joined([part], name) for key, part in columns[0].items()})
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
