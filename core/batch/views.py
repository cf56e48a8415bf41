"""Views: a column as it was at other steps of the same episode."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tree

from hookrl.core.base.errors import HookError
from hookrl.core.config.limits import VIEW_STEPS


@dataclasses.dataclass(frozen=True)
class ViewRequirement:
    """The column `data_col` at other steps of the same episode, with zeros beyond its ends.

    `shift` is a number of steps (-1 is the previous one), or several, as a list or an inclusive
    range (`"-3:0"`), which adds an axis after the batch's. Views of the future exist in learning
    only.
    """

    data_col: str
    shift: int | str | Sequence[int] = 0

    def __post_init__(self) -> None:
        if not shifts_of(self):
            raise HookError(
                f"The shift of a view must be a number, a list of numbers or a rising range "
                f'such as "-3:0"; got {self.shift!r}.'
            )


def shifts_of(view: ViewRequirement) -> list[int]:
    """Each step that a view shows, relative to the present one; empty if its shift is malformed."""
    if isinstance(view.shift, str):
        ends = re.fullmatch(r"(-?\d+):(-?\d+)", view.shift)
        steps = range(int(ends[1]), int(ends[2]) + 1) if ends else range(0)
        VIEW_STEPS.check(steps.stop - steps.start, f"The shift {view.shift}", HookError)
        return list(steps)
    shifts: Sequence[Any] = view.shift if isinstance(view.shift, Sequence) else [view.shift]
    return list(shifts) if all(isinstance(shift, int) for shift in shifts) else []


def is_stacked(view: ViewRequirement) -> bool:
    """Whether the view's column has an axis of steps."""
    return not isinstance(view.shift, int)


def join_steps(view: ViewRequirement, parts: list[Any], axis: int = 1) -> Any:
    """The view's column, from a nest of rows for each of its shifts."""
    if not is_stacked(view):
        return parts[0]
    return tree.map_structure(lambda *leaves: tf.stack(leaves, axis), *parts)
