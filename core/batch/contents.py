"""What the engine knows of a `SampleBatch`, and users don't see."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tree

from hookrl.core.base.errors import DataError, HookError, did_you_mean
from hookrl.core.batch.other_batches import OtherBatches
from hookrl.core.ops.transforms import dimensions

# The columns of the steps just before and just after a recurrent sequence.
CONTEXTS = ("burn_in", "lookahead")
# These have one entry for each sequence. All other columns have one for each row.
PER_SEQUENCE = ("state_in", "seq_lens", *CONTEXTS)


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


def _ignore(*arguments: Any) -> None:
    """A function with a name, so that a batch can be pickled."""


@dataclasses.dataclass(eq=False)
class Contents:
    """A batch's columns, which can be looked at here without counting as read.

    Attributes:
        is_fragment: whether the columns begin with the axes `[time, env]`, and not with rows.
        sequence_length: how many rows make one sequence.
        previous: for a batch from `next()`, the contents that it came from.
        origins: the engine's name for each column that no hook has replaced.
        reads: the origins that have been read. All copies of a batch share this set.
        edits: how each column that was replaced came to be.
        dealt: by a column's id, each device's share of it, where those exist already.
        on_mean: sees whatever `mean` is given.
        others: the rows of the other agents, if there are any.
        on_others: is called when a hook asks for those.
        neighbours: by shift, the batches of the single steps that views show of these rows.
        stale: the views that could not follow a hook's change, each with why it cannot be read.
    """

    columns: dict[str, Any]
    is_fragment: bool = False
    sequence_length: Any = 1
    previous: "Contents | None" = None
    origins: dict[str, str] = dataclasses.field(default_factory=dict)
    reads: set[str] = dataclasses.field(default_factory=set)
    edits: dict[str, Edit] = dataclasses.field(default_factory=dict)
    dealt: dict[int, list[Any]] = dataclasses.field(default_factory=dict)
    on_mean: Callable[[tf.Tensor], None] = _ignore
    others: OtherBatches | None = None
    on_others: Callable[[], None] = _ignore
    neighbours: dict[int, Any] = dataclasses.field(default_factory=dict)
    stale: dict[str, str] = dataclasses.field(default_factory=dict)

    def copy(self) -> "Contents":
        own: dict[str, Any] = {"columns": dict(self.columns), "origins": dict(self.origins)}
        return dataclasses.replace(self, **own, edits=dict(self.edits), stale=dict(self.stale))

    def read(self, name: str) -> Any:
        """A column, as a hook gets it."""
        if name not in self.columns:
            raise self.missing(name)
        if name in self.stale:
            raise HookError(self.stale[name])
        if name in self.origins:
            self.reads.add(self.origins[name])
        self.note_read(name)
        return self.columns[name]

    def assign(self, name: str, column: Any) -> None:
        """Replace a column, as a hook does."""
        self.columns[name] = column
        self.edits[name] = Edit(name)
        self.stale.pop(name, None)
        self.origins.pop(name, None)

    def remove(self, name: str) -> None:
        del self.columns[name]
        self.edits.pop(name, None)
        self.origins.pop(name, None)

    def derive(self, name: str, column: Any, source: str) -> None:
        """Let a column follow the column `source`, without counting as set by a hook."""
        sources = [self.edits[each] for each in (name, source) if each in self.edits]
        self.columns[name] = column
        self.edits[name] = Edit(name, sources)

    def note_read(self, name: str) -> None:
        if name in self.edits:
            self.edits[name].note_read()

    def rows(self) -> Any:
        """The number of rows: an int, or a tensor where it is not known while tracing."""
        name = next(name for name in self.columns if name not in PER_SEQUENCE)
        return dimensions(tree.flatten(self.columns[name])[0])[0]

    def known_lengths(self) -> frozenset[int]:
        """The known numbers of rows of the columns that any loss is made of."""
        columns = [self.columns.get(name) for name in ("obs", "actions", "rewards")]
        shapes = [x.shape for x in tree.flatten(columns) if tf.is_tensor(x) and x.shape.rank]
        return frozenset(shape[0] for shape in shapes if shape[0] is not None)

    def refuse_fragment(self, action: str) -> None:
        if self.is_fragment:
            raise DataError(
                f"{action} takes rows, and this is a [time, env] fragment. "
                "Call it inside sample_batch.map_rows(lambda rows: ...)."
            )

    def missing(self, name: str) -> "MissingColumnError":
        hint = did_you_mean(str(name), self.columns)
        return MissingColumnError(f"The batch has no column {name!r}.{hint}")


class MissingColumnError(DataError, KeyError):
    """A batch lacks a column that a hook read."""

    __str__ = Exception.__str__
