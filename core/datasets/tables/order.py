"""Puts a table's rows in the order of their episodes, and finds which do not follow one another."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hookrl.core.base.errors import DataError
from hookrl.core.datasets.dataset import loosely
from hookrl.core.datasets.episodes import ENDS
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
        for clock in [] if "t" in wanted else _unmapped_clocks(self.cells, headings, wanted):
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


def _unmapped_clocks(cells: Cells, headings: Wanted, wanted: Wanted) -> Iterator[list[str]]:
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
