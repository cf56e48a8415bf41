"""Which of a table's headings make up each column of a dataset."""

import collections
import fnmatch
import re
from collections.abc import Mapping, Sequence
from typing import Any

from hookrl.core.base.errors import DataError, did_you_mean
from hookrl.core.config.options import dotted
from hookrl.core.datasets.dataset import SPELLINGS, loosely

# For each column, or for a part such as `obs/position`: headings, or patterns of them.
Wanted = dict[str, list[str]]
_SPELLINGS = {**SPELLINGS, "eps_id": ("episode", "episode_id")}
_NAMES = {loosely(x): name for name, others in _SPELLINGS.items() for x in (name, *others)}
_NUMBERED = re.compile(r"(.*?\D)[\W_]*\d+\]?")


def usual_name(name: str) -> str:
    head, slash, part = name.partition("/")
    return _NAMES.get(loosely(head), head) + slash + part


def parse_mapping(columns: Any) -> Wanted:
    if not isinstance(columns, Mapping):
        raise DataError(f'columns must be a dict such as {{"obs": ["a", "b"]}}, not {columns!r}.')
    wanted: Wanted = {}
    for key, value in dotted(columns).items():
        name = usual_name(key.replace(".", "/"))
        headings = [value] if isinstance(value, str | int) else value
        if name in wanted or not (hasattr(headings, "__len__") and len(headings)):
            raise DataError(f"The column {name} must be given once, as one heading or a list.")
        wanted[name] = [str(each) for each in headings]
    return wanted


def _in_natural_order(headings: Sequence[str]) -> list[str]:
    """`x2` comes before `x10`, wherever they stand in the file."""

    def key(heading: str) -> list[Any]:
        parts = re.split(r"(\d+)", heading.lower())
        return [int(part) if place % 2 else part for place, part in enumerate(parts)]

    return sorted(headings, key=key)


def matches(pattern: str, headings: Sequence[str]) -> list[str]:
    """Case and punctuation count only where they tell two headings apart."""
    if pattern in headings:
        return [pattern]
    if "*" in pattern:
        plain = re.sub(r"[\s_-]+", "_", pattern.lower()).replace("[", "[[]")
        return _in_natural_order(
            [x for x in headings if fnmatch.fnmatchcase(re.sub(r"[\s_-]+", "_", x.lower()), plain)]
        )
    alike = [each for each in headings if loosely(each) == loosely(pattern)]
    return alike if len(alike) == 1 else []


def _by_stem(headings: Sequence[str]) -> Wanted:
    """`obs_0` and `obs_1` are the column `obs`."""
    groups = collections.defaultdict(list)
    for heading in filter(None, headings):
        numbered = _NUMBERED.fullmatch(heading)
        groups[(numbered[1].rstrip("_.[ -") if numbered else heading)].append(heading)
    return {stem: _in_natural_order(own) for stem, own in groups.items()}


def likeness(cells: Sequence[str], wanted: Wanted) -> int:
    """How much a row looks like the header: the number of columns that it has."""
    mapped = sum(bool(matches(x, cells)) for patterns in wanted.values() for x in patterns)
    return mapped + sum(usual_name(x).partition("/")[0] in _SPELLINGS for x in _by_stem(cells))


def find_columns(headings: Sequence[str], wanted: Wanted, label: str) -> Wanted:
    """Those that were asked for, and any others under their own names."""
    found: Wanted = {}
    for name, patterns in wanted.items():
        found[name] = []
        for pattern in patterns:
            if not (own := matches(pattern, headings)):
                hint = did_you_mean(pattern, filter(None, headings))
                raise DataError(f"{label} has no heading {pattern!r}, for {name}.{hint}")
            found[name] += own
    mapped = {name.partition("/")[0] for name in wanted}
    used = {heading for own in found.values() for heading in own}
    for stem, own in _by_stem([each for each in headings if each not in used]).items():
        name = usual_name(stem)
        if name.partition("/")[0] in mapped:
            continue
        if name in found:
            raise DataError(
                f"{label} has both {found[name][0]!r} and {own[0]!r}. Say which is {name}."
            )
        found[name] = own
    return found
