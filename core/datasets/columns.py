"""Checks a dataset against a policy, and gives the columns that the policy stores."""

import dataclasses
import hashlib
import re
from typing import Any

import numpy as np
import tree

from hookrl.core.base.errors import DataError, WarnOnce
from hookrl.core.batch.schema import DERIVED, Schema
from hookrl.core.batch.user_columns import count_rows, read_columns
from hookrl.core.datasets.dataset import Dataset
from hookrl.core.datasets.episodes import ENDS, episode_columns, read_flags, without_last_axis
from hookrl.core.spaces.codecs import Codecs

# A dataset need not have these: they are made here.
_MADE = {"t", "eps_id", "num_grad_updates", "state_in", "rewards", *ENDS}


@dataclasses.dataclass(frozen=True)
class DatasetReader:
    """Reads datasets for one policy.

    Attributes:
        initial_state: its model's recurrent state, which each row gets as `state_in`.
        strict: whether case and punctuation count in the names of columns.
    """

    schema: Schema
    codecs: Codecs
    initial_state: list[Any]
    strict: bool
    warn_once: WarnOnce

    def read(self, dataset: Dataset, names: set[str] | None = None) -> dict[str, Any]:
        """The columns that learning reads, or `names`. Others are not looked at."""
        schema = self.schema
        dataset = dataclasses.replace(dataset, strict=self.strict)
        reads = names or schema.fragment_reads | schema.relabel_reads | schema.train_reads
        reads = reads | {view.data_col for name in reads if (view := schema.view_of(name))}
        wanted = names or set(schema.stored_specs())
        needed = (wanted - _MADE) | (reads & {"rewards"})
        if reads & {"discounts", "terminateds"} and not dataset.spelling("dones"):
            needed.add("terminateds")
        dataset = dataset.completed(needed)
        helpful = {name for name in (*ENDS, "new_obs", "eps_id") if dataset.spelling(name)}
        self._warn_of_unread(dataset, needed | helpful, reads)
        columns, flags, rows = self._checked(dataset, needed | helpful)
        columns.update(episode_columns(columns, flags, rows))
        columns.setdefault("rewards", np.zeros(rows, np.float32))
        columns["num_grad_updates"] = np.zeros(rows, np.int32)
        columns["state_in"] = [np.broadcast_to(x, (rows, *x.shape)) for x in self.initial_state]
        return {name: columns[name] for name in sorted(wanted)}

    def _checked(self, dataset: Dataset, names: set[str]) -> tuple[Any, Any, int]:
        """The columns but for those that end episodes, those flags, and the number of rows."""
        specs = self.schema.step_specs()
        given = {x: dataset.shaped(x, specs.get(x)) for x in sorted(names, key=_obs_first)}
        try:
            flags = {name: read_flags(name, given.pop(name)) for name in ENDS if name in given}
            scalars = [name for name in given if getattr(specs[name], "shape", None) == []]
            given.update({name: without_last_axis(given[name]) for name in scalars})
            columns = read_columns(given, self.schema, self.codecs)
            del columns["truncateds"]
            return columns, flags, count_rows({**columns, **flags})
        except DataError as error:
            spelt = {name: dataset.spelling(name) for name in names}
            message = re.sub(r"\w+", lambda word: spelt.get(word[0]) or word[0], str(error))
            raise dataset.fault(message.replace("The batch", "It")) from None

    def _warn_of_unread(self, dataset: Dataset, found: set[str], reads: set[str]) -> None:
        spelt = {dataset.spelling(name) for name in found}
        for name in sorted({*ENDS, "eps_id"} - found):
            for column in dataset.near_misses(name, spelt):
                self.warn_once(
                    f"The dataset's column {column!r} is not read. If it is {name}, rename it.",
                    topic=("dataset", column),
                )
        for name in reads & set(DERIVED) & set(dataset.columns):
            self.warn_once(
                f"The dataset's column {name!r} is not read, as the engine derives its own. To use "
                "it, give it another name, read that with policy.add_info_column, and set the "
                f"batch's {name} from it in prepare_batch."
            )


def fingerprint_of(columns: dict[str, Any]) -> str:
    """Tells the columns of two datasets apart."""
    digest = hashlib.sha256()
    for leaf in tree.flatten(columns):
        digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()


def _obs_first(name: str) -> tuple[bool, str]:
    """The others' lengths are compared with the first's."""
    return name != "obs", name
