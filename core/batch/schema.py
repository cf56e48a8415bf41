"""Which columns and views of them exist, which the hooks read, and so which are stored."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import tensorflow as tf
import tree

from hookrl.core.base.errors import HookError, did_you_mean
from hookrl.core.batch.sample_batch import NEXT, PER_SEQUENCE, Edit
from hookrl.core.config.limits import VIEW_STEPS
from hookrl.core.ops.nests import batch_specs
from hookrl.core.spaces.agents import AGENT_INDEX, ENV_EPS_ID, GLOBAL_STATE

FLOAT, INT, BOOL = (tf.TensorSpec([], dtype) for dtype in (tf.float32, tf.int32, tf.bool))
_ALWAYS_STORED = {
    "rewards": FLOAT,
    "terminateds": BOOL,
    "truncateds": BOOL,
    "t": INT,
    "eps_id": INT,
    "num_grad_updates": INT,
}
_VALID = "_valid"
DERIVED = {"discounts": FLOAT, "weights": FLOAT, "valid": BOOL, "n_steps": INT, "seq_lens": INT}
DERIVED[FROM_DATASET := "from_dataset"] = BOOL
# The environment's step at which an action was chosen, by which other agents' rows are found.
CLOCK = "agents/clock"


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


@dataclasses.dataclass(frozen=True)
class InfoColumn:
    """Where a column comes from in the environment's `info`."""

    default: Any
    method: str | None


@dataclasses.dataclass
class OtherReads:
    """The columns that hooks read of other agents. `None` means that none asks for those agents.

    Attributes:
        runs_teammates: whether a hook asks for their policies, which read columns of their own.
    """

    fragment: set[str] | None = None
    train: set[str] | None = None
    runs_teammates: bool = False

    def __bool__(self) -> bool:
        return self.fragment is not None or self.train is not None


class Schema:
    """The columns of one policy. `setup` adds to them, and the dummy pass notes what is read."""

    def __init__(self, observation_specs: Any, action_specs: Any) -> None:
        self.inputs: dict[str, Any] = {"obs": observation_specs}
        self.info: dict[str, InfoColumn] = {}
        self.subsequence_length = 1  # From `use_subsequences`.
        self.decided: dict[str, Any] = {"actions": action_specs}
        self.views = {
            "prev_actions": ViewRequirement("actions", -1),
            "prev_rewards": ViewRequirement("rewards", -1),
        }
        # The first values of what `add_state` has added.
        self.carried: dict[str, tf.Tensor] = {}
        # For each part of `state_in` that is a window of the latest steps, how many those are.
        self.state_windows: dict[int, int] = {}
        self.postprocessed: dict[str, Any] = {}
        # The columns that `relabel` adds.
        self.relabelled: dict[str, Any] = {}
        # Columns that a hook sets for other hooks, which need not read them.
        self.offered: set[str] = set()
        # How views followed other columns in the dummy pass, by the names of the hook and the view.
        self.view_edits: dict[tuple[str, str], list[Edit]] = {}
        self.acting_reads: set[str] = set()
        self.fragment_reads: set[str] = set()
        self.relabel_reads: set[str] = set()
        self.train_reads: set[str] = set()
        self.other_reads = OtherReads()
        self.agent_columns: set[str] = set()

    @property
    def learning_reads(self) -> set[str]:
        """The columns that are read from the store as it has them, or derived from such."""
        later = self.train_reads - set(self.postprocessed) - set(self.relabelled)
        return self.fragment_reads | self.relabel_reads | later

    def add_info(self, name: str, spec: tf.TensorSpec, source: InfoColumn) -> None:
        if self.inputs.get(name) != spec or name not in self.info:
            self._refuse_taken(name)
        self.inputs[name], self.info[name] = spec, source

    def add_agent_columns(self, state_size: int) -> None:
        self.add_info(AGENT_INDEX, INT, InfoColumn(None, None))
        self.add_info(GLOBAL_STATE, tf.TensorSpec([state_size]), InfoColumn(None, None))
        self.add_info(ENV_EPS_ID, INT, InfoColumn(-1, None))
        self.agent_columns = {AGENT_INDEX, GLOBAL_STATE, ENV_EPS_ID}

    def drop_unread_agent_columns(self) -> None:
        """Call once the reads are known. One that only learning reads is not needed to act."""
        others = {*(self.other_reads.fragment or ()), *(self.other_reads.train or ())}
        acting = self._origins(self.acting_reads)
        kept = acting | self._origins(self.learning_reads | others)
        kept |= {view.data_col for view in self.views.values()}
        for name in self.agent_columns - kept:
            del self.inputs[name], self.info[name]
        self.agent_columns &= kept
        for name in self.agent_columns - acting:
            self.info[name] = InfoColumn(0, None)

    def _origins(self, names: Iterable[str]) -> set[str]:
        shown = {view.data_col if (view := self.view_of(name)) else name for name in names}
        return {name.removeprefix(NEXT) for name in shown}

    def add_view(self, name: str, view: ViewRequirement) -> None:
        if view != ViewRequirement(name) and self.views.get(name) != view:
            self._refuse_taken(name)
            self.views[name] = view

    def add_state(self, name: str, initial: tf.Tensor) -> None:
        self._refuse_taken(name)
        self.carried[name] = initial

    def _refuse_taken(self, name: str) -> None:
        taken = {*self.step_specs(), *self.views, *self.carried, *DERIVED}
        if name in taken or name.startswith(NEXT):
            raise HookError(f"The column name {name!r} is taken or reserved. Choose another.")

    def step_specs(self) -> dict[str, Any]:
        """Everything that one step of one environment yields."""
        following = {NEXT + name: spec for name, spec in self.inputs.items()}
        return {**self.inputs, **following, **self.decided, **_ALWAYS_STORED}

    def acting_views(self) -> dict[str, ViewRequirement]:
        """The views whose values are known before the action is chosen."""
        earlier = (self.decided.keys() | {"rewards"}) - {"state_in"}
        latest = dict.fromkeys(self.inputs, 0) | dict.fromkeys(earlier, -1)
        return {
            name: view
            for name, view in self.views.items()
            if view.data_col in latest and max(shifts_of(view)) <= latest[view.data_col]
        }

    def view_spec(self, name: str) -> Any:
        view, specs = self.views[name], {**self.step_specs(), "discounts": FLOAT}
        if view.data_col not in specs:
            raise HookError(
                f"The view {name!r} is of {view.data_col!r}, which is not a column."
                + did_you_mean(view.data_col, specs)
            )
        spec = specs[view.data_col]
        return batch_specs(spec, len(shifts_of(view))) if is_stacked(view) else spec

    def acting_specs(self) -> dict[str, Any]:
        """Every column that acting may read, but for the recurrent state."""
        return {**self.inputs, **{name: self.view_spec(name) for name in self.acting_views()}}

    def learning_specs(self) -> dict[str, Any]:
        """Every column that learning may read before postprocessing."""
        views = {name: self.view_spec(name) for name in self.views}
        following = {NEXT + name: views[name] for name in self.acting_views()}
        validity = {}
        for name in [*views, *following]:
            view = self.views[name.removeprefix(NEXT)]
            shape = [len(shifts_of(view))] if is_stacked(view) else []
            validity[name + _VALID] = tf.TensorSpec(shape, tf.bool)
        return {**validity, **self.step_specs(), **views, **following, **DERIVED}

    def relabel_specs(self) -> dict[str, Any]:
        """Every column of raw steps that has one entry for each row."""
        left_out = (*DERIVED, *PER_SEQUENCE)
        return {name: spec for name, spec in self.learning_specs().items() if name not in left_out}

    def validity_of(self, name: str) -> str | None:
        """The view of which a column says where it lies inside the episode, if it is such a one."""
        viewed = name.removesuffix(_VALID)
        if viewed == name or self.view_of(name) or name in self.step_specs():
            return None
        return viewed if self.view_of(viewed) else None

    def view_of(self, name: str) -> ViewRequirement | None:
        """The view that a column is, or is the next value of."""
        return self.views.get(name.removeprefix(NEXT))

    def shows_observations(self, name: str) -> bool:
        """Whether a column holds observations, as `new_obs` and stacked frames do."""
        view = self.view_of(name)
        return (view.data_col if view else name).removeprefix(NEXT) == "obs"

    def column_followed(self, name: str) -> str | None:
        """For a view of anything but observations, the column whose changes it shows.

        A view that acting reads shows none, so that learning sees what acting saw.
        """
        view = self.view_of(name)
        if view is None or self.shows_observations(name):
            return None
        return None if name.removeprefix(NEXT) in self.acting_reads else view.data_col

    def shows_rewards(self, name: str) -> bool:
        """Whether a column holds rewards that are clipped and scaled."""
        return "rewards" in (name, self.column_followed(name))

    def steps_shown(self, name: str) -> list[tuple[str, int]]:
        """The column and the shift of each step in a view, or in the next value of one."""
        view = self.views[name.removeprefix(NEXT)]
        if not name.startswith(NEXT):
            return [(view.data_col, shift) for shift in shifts_of(view)]
        following = (NEXT + view.data_col, 0)
        return [(view.data_col, shift + 1) if shift else following for shift in shifts_of(view)]

    def views_changed_by(self, hook: str, are_read: bool) -> set[str]:
        """The views that follow a hook's changes, and are read afterwards or are not."""
        edits = {name: edits for (by, name), edits in self.view_edits.items() if by == hook}
        return {name for name in edits if any(x.is_read for x in edits[name]) == are_read}

    def stored_specs(self, lent: Collection[str] = ()) -> dict[str, Any]:
        """What a step must keep so that learning finds all that it reads, and teammates `lent`."""
        needed = set(_ALWAYS_STORED)
        for name in {*self.learning_reads, *lent}:
            view = self.view_of(name)
            needed.add(name if view is None else view.data_col)
            if view is not None and name.startswith(NEXT):
                needed.add(NEXT + view.data_col)
        specs = {**self.step_specs(), CLOCK: INT}
        if self.state_windows:
            specs["state_in"] = [
                tf.TensorSpec(x.shape[place in self.state_windows :], x.dtype)
                for place, x in enumerate(specs["state_in"])
            ]
        return {name: spec for name, spec in specs.items() if name in needed}

    def stored_state(self, state: list[Any]) -> list[Any]:
        """Of rows of `state_in`. A window's earlier entries are found with the earlier steps."""
        return [x[:, -1] if place in self.state_windows else x for place, x in enumerate(state)]

    def reach(self, lent: Collection[str] = ()) -> tuple[int, int]:
        """How many steps back and ahead the views of learning look."""
        shifts = [0, *(1 - length for length in self.state_windows.values())]
        names = {*self.fragment_reads, *self.relabel_reads, *self.train_reads, *lent}
        for view in self._read_views(names):
            shifts += shifts_of(view)
        return -min(shifts), max(shifts)

    def _read_views(self, names: Iterable[str]) -> list[ViewRequirement]:
        viewed = [self.validity_of(name) or name for name in names]
        return [view for name in viewed if (view := self.view_of(name)) is not None]

    def requirements(self) -> dict[str, ViewRequirement]:
        """Every column that is stored or read."""
        read = self.acting_reads | self.fragment_reads | self.relabel_reads | self.train_reads
        names = {*self.stored_specs(), *self.postprocessed, *read} - {*DERIVED, *self.carried}
        names = {name for name in names if self.validity_of(name) is None}
        plain = {name: ViewRequirement(name) for name in names if self.view_of(name) is None}
        views = {name: view for name, view in self.views.items() if {name, NEXT + name} & read}
        return dict(sorted({**plain, **views}.items()))
