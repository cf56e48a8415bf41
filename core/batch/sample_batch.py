"""`SampleBatch`: named columns that remember which of them were read."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, Self

import tensorflow as tf
import tree

from hookrl.core.base.errors import DataError, did_you_mean
from hookrl.core.ops.losses import weighted_mean
from hookrl.core.ops.nests import reshape_head, swap_head
from hookrl.core.ops.transforms import dimensions

NEXT = "new_"
# These have one entry for each sequence. All other columns have one for each row.
PER_SEQUENCE = ("state_in", "seq_lens", "burn_in", "lookahead")
# The suffix of a column that says which steps of a view of observations lie inside the episode.
INSIDE = "/inside"


@dataclasses.dataclass(eq=False)
class Edit:
    """A column as a hook set it, or as the engine derived it from the edits `sources`."""

    column: str
    sources: "list[Edit] | None" = None
    is_read: bool = False

    def note_read(self) -> None:
        self.is_read = True
        for source in self.sources or ():
            source.note_read()


class MissingColumnError(DataError, KeyError):
    """A batch lacks a column that a hook read."""

    __str__ = Exception.__str__


class SampleBatch(MutableMapping[str, Any]):
    """A dict of columns, each a tensor or a nest of tensors with one row for each step.

    With a recurrent model the rows are sequences of one length, laid end to end; `seq_lens` counts
    the real steps of each, and `valid` marks them.
    """

    def __init__(self, columns: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        self._columns = {**(columns or {}), **more}
        # The engine's name for each column that no hook has replaced.
        self._origins = {name: name for name in self._columns}
        self._reads: set[str] = set()
        self._edits: dict[str, Edit] = {}
        # The dummy pass looks at what `mean` is given.
        self._on_mean: Callable[[tf.Tensor], None] = _ignore
        self._is_fragment = False
        self._sequence_length: Any = 1
        self._previous: SampleBatch | None = None
        # Each device's share of the columns that are there already, by the column's id.
        self._dealt: dict[int, list[Any]] = {}

    def replace(self, **columns: Any) -> Self:
        """A copy with some columns added or changed."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), _columns=dict(self._columns), _origins=dict(self._origins))
        copy._edits = dict(self._edits)
        copy.update(columns)
        return copy

    def next(self) -> Self:
        """A copy in which `obs`, `info` columns and views are those of the next observation."""
        self._refuse_fragment("next")
        copy = self.replace()
        copy._previous = self
        for name in self._columns:
            if name.startswith(NEXT):
                now = name.removeprefix(NEXT)
                copy[now] = self._columns[name]
                if name in self._origins:
                    copy._origins[now] = name
                if name in self._edits:
                    copy._edits[now] = self._edits[name]
        if "obs" in self._columns and "new_obs" not in self._columns:
            raise self._missing("new_obs")
        return copy

    def mean(self, x: Any) -> tf.Tensor:
        """The mean of `x`, which has one entry or more for each row, with padding left out."""
        x = tf.convert_to_tensor(x)
        valid = self._columns.get("valid") if x.shape.rank else None
        self._on_mean(x)
        if valid is not None:
            self._note_read("valid")
            valid = valid[(..., *[None] * (x.shape.rank - valid.shape.rank))]
        return weighted_mean(x, valid)

    def map_rows(self, function: Callable[["SampleBatch"], Any]) -> Any:
        """Call `function` on a `[time, env]` fragment as plain rows; give its result that shape.

        Models take rows, so this is how `postprocess_trajectory` reaches `policy.distribution`.
        """
        if not self._is_fragment:
            return function(self)
        steps, envs = dimensions(self._columns["terminateds"])
        rows = self.replace()
        rows._is_fragment, rows._sequence_length = False, steps
        for name, column in self._columns.items():
            if name not in PER_SEQUENCE:
                rows._columns[name] = reshape_head(swap_head(column), 2, [envs * steps])
        return swap_head(reshape_head(function(rows), 1, [envs, steps]))

    def _refuse_fragment(self, action: str) -> None:
        if self._is_fragment:
            raise DataError(
                f"{action} takes rows, and this is a [time, env] fragment. "
                "Call it inside sample_batch.map_rows(lambda rows: ...)."
            )

    def _become(self, columns: Mapping[str, Any]) -> None:
        """Take on the columns that a chained hook returned."""
        edits = dict(columns._edits) if isinstance(columns, SampleBatch) else {}
        columns = dict(columns._columns if isinstance(columns, SampleBatch) else columns)
        for name in [name for name in self._columns if name not in columns]:
            del self[name]
        for name, column in columns.items():
            if name not in self._columns or column is not self._columns[name]:
                self[name] = column
                self._edits[name] = edits.get(name, self._edits[name])

    def _derive(self, name: str, column: Any, source: str) -> None:
        """Let a column follow the column `source`, without counting as set by a hook."""
        sources = [self._edits[each] for each in (name, source) if each in self._edits]
        self._columns[name], self._edits[name] = column, Edit(name, sources)

    def _note_read(self, name: str) -> None:
        if name in self._edits:
            self._edits[name].note_read()

    def _rows(self) -> Any:
        name = next(name for name in self._columns if name not in PER_SEQUENCE)
        return dimensions(tree.flatten(self._columns[name])[0])[0]

    def _lengths(self) -> set[int]:
        """The known numbers of rows of the columns that any loss is made of."""
        columns = [self._columns.get(name) for name in ("obs", "actions", "rewards")]
        shapes = [x.shape for x in tree.flatten(columns) if tf.is_tensor(x) and x.shape.rank]
        return {shape[0] for shape in shapes if shape[0] is not None}

    def _missing(self, name: str) -> MissingColumnError:
        return MissingColumnError(
            f"The batch has no column {name!r}.{did_you_mean(str(name), self._columns)}"
        )

    def __getitem__(self, name: str) -> Any:
        if name not in self._columns:
            raise self._missing(name)
        if name in self._origins:
            self._reads.add(self._origins[name])
        self._note_read(name)
        return self._columns[name]

    def __setitem__(self, name: str, column: Any) -> None:
        self._columns[name], self._edits[name] = column, Edit(name)
        self._origins.pop(name, None)

    def __delitem__(self, name: str) -> None:
        del self._columns[name]
        self._edits.pop(name, None)
        self._origins.pop(name, None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        return f"SampleBatch({', '.join(self._columns)})"


def _ignore(x: tf.Tensor) -> None:
    """A function with a name, so that a batch can be pickled."""
