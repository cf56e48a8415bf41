"""`SampleBatch`: named columns that remember which of them were read."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, Self

import tensorflow as tf

from hookrl.core.batch.contents import PER_SEQUENCE, Contents
from hookrl.core.ops.losses import weighted_mean
from hookrl.core.ops.nests import reshape_head, swap_head
from hookrl.core.ops.transforms import dimensions

NEXT = "new_"
# The suffix of a column that says which steps of a view lie inside the episode.
INSIDE = "/inside"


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
