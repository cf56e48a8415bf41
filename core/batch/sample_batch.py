"""`SampleBatch`: named columns that remember which of them were read."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Self

import tensorflow as tf
import tree

from hookrl.core.base.errors import DataError, HookError, did_you_mean
from hookrl.core.ops.losses import weighted_mean
from hookrl.core.ops.nests import reshape_head, swap_head
from hookrl.core.ops.transforms import dimensions

# The columns of the steps just before and just after a recurrent sequence.
CONTEXTS = ("burn_in", "lookahead")
# These have one entry for each sequence. All other columns have one for each row.
PER_SEQUENCE = ("state_in", "seq_lens", *CONTEXTS)
NEXT = "new_"
# The suffix of a column that says which steps of a view lie inside the episode.
INSIDE = "/inside"


class OtherBatches(Mapping[Any, Any]):
    """Each agent's batch is made by `make(agent)`, when a hook first asks for it."""

    def __init__(self, agents: Sequence[Any], make: Callable[[Any], Any]) -> None:
        self._agents, self._make = agents, make
        self._made: dict[Any, Any] = {}

    def each(self, change: Callable[[Any], Any]) -> "OtherBatches":
        """The same agents, with each batch passed through a function."""
        return OtherBatches(self._agents, lambda agent: change(self[agent]))

    def __getitem__(self, agent: Any) -> Any:
        if agent not in self._made:
            self._made[agent] = self._make(agent)
        return self._made[agent]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._agents)

    def __len__(self) -> int:
        return len(self._agents)


def given_batches(agents: Iterable[Any], batches: Iterable[Any]) -> OtherBatches:
    by_agent = dict(zip(agents, batches, strict=True))
    return OtherBatches(list(by_agent), by_agent.__getitem__)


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


class SampleBatch(MutableMapping[str, Any]):
    """A dict of columns, each a tensor or a nest of tensors with one row for each step.

    With a recurrent model the rows are sequences of one length, laid end to end; `seq_lens` counts
    the real steps of each, and `valid` marks them.
    """

    def __init__(self, columns: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        given = {**(columns or {}), **more}
        self._contents = Contents(given, origins={name: name for name in given})

    @property
    def other_agents(self) -> Mapping[Any, "SampleBatch"]:
        """In a learning hook, each other agent's rows at the same steps of the same copies.

        Their `valid` is false where that agent didn't act. A policy that several agents share finds
        all of those here, and there `valid` is also false in each agent's own rows.
        """
        self._contents.on_others()
        return self._contents.others or {}

    def replace(self, **columns: Any) -> Self:
        """A copy with some columns added or changed."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), _contents=self._contents.copy())
        copy.update(columns)
        return copy

    def next(self) -> Self:
        """A copy in which `obs`, `info` columns and views are those of the next observation."""
        own = self._contents
        own.refuse_fragment("next")
        if "obs" in own.columns and "new_obs" not in own.columns:
            raise own.missing("new_obs")
        copy = self.replace()
        following = contents_of(copy)
        following.previous = own
        following.others = own.others and own.others.each(SampleBatch.next)
        for name, column in own.columns.items():
            if name.startswith(NEXT):
                now = name.removeprefix(NEXT)
                copy[now] = column
                if name in own.origins:
                    following.origins[now] = name
                if name in own.stale:
                    following.stale[now] = own.stale[name]
                if name in own.edits:
                    following.edits[now] = own.edits[name]
        return copy

    def mean(self, x: Any) -> tf.Tensor:
        """The mean of `x`, which has one entry or more for each row, with padding left out."""
        x = tf.convert_to_tensor(x)
        valid = self._contents.columns.get("valid") if x.shape.rank else None
        self._contents.on_mean(x)
        if valid is not None:
            self._contents.note_read("valid")
            new_axes = [None] * (x.shape.rank - valid.shape.rank)
            valid = valid[(..., *new_axes)]
        return weighted_mean(x, valid)

    def map_rows(self, function: Callable[["SampleBatch"], Any]) -> Any:
        """Call `function` on a `[time, env]` fragment as plain rows; give its result that shape.

        Models take rows, so this is how `postprocess_trajectory` reaches `policy.distribution`.
        """
        if not self._contents.is_fragment:
            return function(self)
        steps, envs = dimensions(self._contents.columns["terminateds"])
        return swap_head(reshape_head(function(_as_rows(self)), 1, [envs, steps]))

    def __getitem__(self, name: str) -> Any:
        return self._contents.read(name)

    def __setitem__(self, name: str, column: Any) -> None:
        self._contents.assign(name, column)

    def __delitem__(self, name: str) -> None:
        self._contents.remove(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents.columns)

    def __len__(self) -> int:
        return len(self._contents.columns)

    def __repr__(self) -> str:
        return f"SampleBatch({', '.join(self)})"


def contents_of(batch: SampleBatch) -> Contents:
    """The engine's way into a batch."""
    return batch._contents  # noqa: SLF001


def _as_rows(fragment: SampleBatch) -> SampleBatch:
    own, rows = contents_of(fragment), fragment.replace()
    steps, envs = dimensions(own.columns["terminateds"])
    flat = contents_of(rows)
    flat.is_fragment, flat.sequence_length = False, steps
    flat.others = own.others and own.others.each(_as_rows)
    for name, column in own.columns.items():
        if name not in PER_SEQUENCE:
            flat.columns[name] = reshape_head(swap_head(column), 2, [envs * steps])
    return rows


def as_fragment(columns: Mapping[str, Any]) -> SampleBatch:
    """A batch of columns that begin with the axes `[time, env]`."""
    batch = SampleBatch(columns)
    contents_of(batch).is_fragment = True
    return batch


def as_sequences(columns: Mapping[str, Any], length: int) -> SampleBatch:
    """A batch whose rows are sequences of `length` steps, laid end to end."""
    batch = SampleBatch(columns)
    contents_of(batch).sequence_length = length
    return batch


def adopt(batch: SampleBatch, returned: Mapping[str, Any]) -> None:
    """Give a batch the columns that a chained hook returned."""
    edits = {}
    if isinstance(returned, SampleBatch):
        edits = dict(contents_of(returned).edits)
        returned = contents_of(returned).columns
    columns, own = dict(returned), contents_of(batch)
    for name in own.columns.keys() - columns.keys():
        own.remove(name)
    for name, column in columns.items():
        if name not in own.columns or column is not own.columns[name]:
            own.assign(name, column)
            if name in edits:
                own.edits[name] = edits[name]
