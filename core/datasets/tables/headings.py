"""Which of a table's headings make up each column of a dataset."""

import collections
import fnmatch
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from hookrl.core.base.errors import DataError, did_you_mean, shell_word
from hookrl.core.config.options import dotted
from hookrl.core.datasets.dataset import ID_ENDING, SPELLINGS, loosely

# For each column, or for a part such as `obs/position`: headings, or patterns of them.
Wanted = dict[str, list[str]]
_SPELLINGS = {**SPELLINGS, "eps_id": ("episode", "episode_id")}
_NAMES = {loosely(x): name for name, others in _SPELLINGS.items() for x in (name, *others)}
_NUMBERED = re.compile(r"(.*?\D)[\W_]*\d+\]?")
_EPISODE = re.compile(rf"(episode|ep|eps(?=.)|traj|trajectory|rollout){ID_ENDING}")
# A mapping to one of these says that the table lacks the column.
_ABSENT = ("false", "none")


def usual_name(name: str) -> str:
    head, slash, part = name.partition("/")
    return _NAMES.get(loosely(head), head) + slash + part


def parse_mapping(columns: Any) -> Wanted:
    if not isinstance(columns, Mapping):
        raise DataError(f'columns must be a dict such as {{"obs": ["a", "b"]}}, not {columns!r}.')
    wanted: Wanted = {}
    for key, value in dotted(columns).items():
        name = usual_name(key.replace(".", "/"))
        headings = [value] if isinstance(value, str | int | None) else value
        if name in wanted or not (hasattr(headings, "__len__") and len(headings)):
            raise DataError(f"The column {name} must be given once, as one heading or a list.")
        wanted[name] = [str(each) for each in headings]
    return wanted


def how_to_map(name: str, heading: str | bool) -> str:
    """For an error, which may come from Python or from the command line."""
    flag = shell_word(f"{name}={heading or 'false'}")
    return f"give read_dataset the columns { ({name: heading}) }, or pass --column {flag}"


def natural_order(name: object) -> list[Any]:
    """A key by which `x2` comes before `x10`."""
    parts = re.split(r"(\d+)", str(name).lower())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def _folded(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", heading.lower()))


def matches(pattern: str, headings: Sequence[str]) -> list[str]:
    """Case and punctuation count only where they tell two headings apart."""
    if pattern in headings:
        return [pattern]
    if "*" in pattern:
        plain = _folded(pattern).replace("[", "[[]")
        found = [x for x in headings if x and fnmatch.fnmatchcase(_folded(x), plain)]
        return sorted(found, key=natural_order)
    alike = [each for each in headings if loosely(each) == loosely(pattern)]
    return alike if len(alike) == 1 else []


def _by_stem(headings: Sequence[str]) -> Wanted:
    """`obs_0` and `obs_1` are the column `obs`."""
    groups = collections.defaultdict(list)
    for heading in filter(None, headings):
        numbered = _NUMBERED.fullmatch(heading)
        groups[(numbered[1].rstrip("_.[ -") if numbered else heading)].append(heading)
    return {stem: sorted(own, key=natural_order) for stem, own in groups.items()}


def likeness(cells: Sequence[str], wanted: Wanted) -> int:
    """How much a row looks like the header: the number of columns that it has."""
    mapped = sum(bool(matches(x, cells)) for patterns in wanted.values() for x in patterns)
    return mapped + sum(usual_name(x).partition("/")[0] in _SPELLINGS for x in _by_stem(cells))


def find_columns(headings: Sequence[str], wanted: Wanted, label: str) -> Wanted:
    """Those that were asked for, and others under their own names. An absent one has none."""
    found: Wanted = {}
    for name, patterns in wanted.items():
        found[name] = []
        for pattern in patterns:
            own = matches(pattern, headings)
            if not own and not (len(patterns) == 1 and pattern.lower() in _ABSENT):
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
    if ids := [x for x in headings if x not in used and _EPISODE.fullmatch(loosely(x))]:
        found.setdefault("eps_id", ids)
    return found
