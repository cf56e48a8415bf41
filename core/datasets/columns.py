"""Checks a dataset against a policy, and gives the columns that the policy stores."""

import dataclasses
import hashlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import tree

from hookrl.core.base.errors import DataError
from hookrl.core.batch.sample_batch import NEXT
from hookrl.core.batch.schema import CLOCK, DERIVED, INT, Schema
from hookrl.core.batch.user_columns import count_rows, read_columns
from hookrl.core.datasets.dataset import (
    ENDS,
    Dataset,
    episode_columns,
    episode_ends,
    read_flags,
    without_last_axis,
)
from hookrl.core.parts.parts import Parts
from hookrl.core.spaces.agents import AGENT_INDEX, ENV_EPS_ID

# These say when an agent chose an action: in which of the environment's episodes, at which step.
MOMENT = ("env_episode", "env_step")
# The number of that episode, counted from 0.
GAME = "agents/game"
# A dataset need not have these: they are made here.
_MADE = {"t", "eps_id", "num_grad_updates", "state_in", "rewards", *ENDS}
# Reading one of these depends on where episodes end.
_NEED_ENDS = {"t", "eps_id", "discounts", "new_obs", *ENDS}


def read_steps(
    parts: Parts,
    dataset: Dataset,
    names: set[str] | None = None,
    agent: Any = None,
    schema: Schema | None = None,
) -> dict[str, Any]:
    """The columns of one agent that a policy stores, or `names`. Others are not looked at.

    A `schema` says what is read, in place of the policy's own.
    """
    schema, state = (
        schema or parts.schema,
        [np.array(part) for part in parts.networks.initial_state()],
    )
    # A run of the first release must find the same episodes again.
    dataset = dataclasses.replace(dataset, strict=parts.networks.units.edition.number == 1)
    reads = names or schema.fragment_reads | schema.relabel_reads | schema.train_reads
    viewed = {view.data_col for name in reads if (view := schema.view_of(name))}
    reads = reads | viewed
    if reads_episodes := viewed or reads & _NEED_ENDS or state or schema.fragment_reads:
        dataset.check_episodes()
    wanted, constants = names or set(schema.stored_specs()), {"num_grad_updates": 0}
    if parts.agents is not None and agent in parts.agents.ids:
        own = {AGENT_INDEX: parts.agents.ids.index(agent), ENV_EPS_ID: -1}
        constants |= {prefix + name: own[name] for name in own for prefix in ("", NEXT)}
    needed = (wanted - _MADE - set(constants)) | (reads & {"rewards"})
    if reads & {"discounts", "terminateds"} and not dataset.spelling("dones"):
        needed.add("terminateds")
    if parts.codecs.observations.varies:
        dataset.check_holds_varying()
    dataset = dataset.completed(needed)
    helpful = {name for name in (*ENDS, "new_obs", "eps_id") if dataset.spelling(name)}
    columns, flags, rows = _checked(parts, dataset, needed | helpful)
    columns.update(episode_columns(*episode_ends(columns, flags, rows)))
    if not dataset.strict:
        _refuse_own_versions(dataset, reads & set(DERIVED), columns["terminateds"])
        if reads_episodes:
            _refuse_unread_ends(dataset, columns)
    columns.setdefault("rewards", np.zeros(rows, np.float32))
    columns |= {name: np.full(rows, value, np.int32) for name, value in constants.items()}
    columns["state_in"] = [np.broadcast_to(x, (rows, *x.shape)) for x in state]
    return {name: columns[name] for name in sorted(wanted)}


def _checked(parts: Parts, dataset: Dataset, names: set[str]) -> tuple[Any, Any, int]:
    """The columns but for those that end episodes, those flags, and the number of rows."""
    specs = parts.schema.step_specs() | dict.fromkeys(MOMENT, INT)
    given = {x: dataset.shaped(x, specs.get(x)) for x in sorted(names, key=_obs_first)}
    try:
        flags = {name: read_flags(name, given.pop(name)) for name in ENDS if name in given}
        scalars = [name for name in given if getattr(specs[name], "shape", None) == []]
        given.update({name: without_last_axis(given[name]) for name in scalars})
        columns = read_columns(given, parts.schema, parts.codecs)
        del columns["truncateds"]
        return columns, flags, count_rows({**columns, **flags})
    except DataError as error:
        spelt = {name: dataset.spelling(name) for name in names}
        message = re.sub(r"\w+", lambda word: spelt.get(word[0]) or word[0], str(error))
        raise dataset.fault(message.replace("The batch", "It")) from None


def add_clocks(steps: Mapping[Any, dict[str, Any]], turn_based: bool) -> None:
    """Give the columns of each agent its `CLOCK`, from those of `MOMENT`."""
    pairs = [np.stack([own.pop(name) for name in MOMENT], 1) for own in steps.values()]
    moments, places = np.unique(np.concatenate(pairs), axis=0, return_inverse=True)
    clocks = np.split(places.ravel(), np.cumsum([len(each) for each in pairs])[:-1])
    acts = np.stack([np.isin(np.arange(len(moments)), clock) for clock in clocks], 1)
    goes_on = moments[1:, 0] == moments[:-1, 0]
    is_recast = np.r_[goes_on & (acts[1:] != acts[:-1]).any(1), False] & (not turn_based)
    for (agent, own), clock in zip(steps.items(), clocks, strict=True):
        if (np.diff(clock) <= 0).any():
            raise DataError(f"The steps of {agent!r} must rise by {' and then by '.join(MOMENT)}.")
        own[CLOCK] = np.where(is_recast[clock], -1 - clock, clock).astype(np.int32)
        own[GAME] = np.r_[0, np.cumsum(~goes_on)][clock]


def _refuse_unread_ends(dataset: Dataset, columns: dict[str, Any]) -> None:
    """A column that is named nearly as a missing one, and that would end other episodes."""
    terminated, truncated = columns["terminateds"], columns["truncateds"]
    ended = terminated | truncated

    def would_differ(name: str, column: str) -> bool:
        if name == "eps_id":
            ids = dataset.labels(column)
            # One that is new at every step is no episode's, and `new_obs` shows the ends anyway.
            if dataset.gives("new_obs") or not len(ended) == len(ids) > len(set(ids.tolist())):
                return False
            return bool(((ids[1:] != ids[:-1]) & ~ended[:-1]).any())
        flags = _numbers(dataset, column, len(ended))
        if flags is None or not np.isin(flags, (0, 1)).all():
            return False
        if name == "terminateds":
            return bool((flags != terminated).any())
        # Beside `dones`, only a truncation tells an end from a termination.
        return bool((flags > (ended if dataset.gives("terminateds") else truncated)).any())

    for name in ("terminateds", "truncateds", "eps_id"):
        for column in [] if dataset.gives(name) else dataset.near_misses(name):
            if would_differ(name, column):
                raise DataError(
                    f"The dataset's column {column!r} is not read, and would change where or how "
                    f"its episodes end. {dataset.remedy(name, column)}"
                )


def _refuse_own_versions(dataset: Dataset, derived: set[str], terminated: Any) -> None:
    """One that treats all steps alike, as other libraries' dumps have, says nothing more."""
    for name in sorted(derived & set(dataset.columns)):
        values = _numbers(dataset, name, len(terminated))
        if values is not None and len(np.unique(values[~terminated])) > 1:
            raise DataError(
                f"The dataset's column {name!r} would not be read, as the engine derives its own. "
                "Give it another name. To use it, read that with policy.add_info_column, and set "
                f"the batch's {name} from it in prepare_batch."
            )


def _numbers(dataset: Dataset, name: str, rows: int) -> Any:
    """A column that the policy does not read, if it has one number for each row."""
    try:
        return np.asarray(dataset.columns[name], float).reshape(rows)
    except (TypeError, ValueError):
        return None


def fingerprint_of(columns: Any) -> str:
    """Tells the columns of two datasets apart."""
    digest = hashlib.sha256()
    for leaf in tree.flatten(columns):
        digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()


def _obs_first(name: str) -> tuple[bool, str]:
    """The others' lengths are compared with the first's."""
    return name != "obs", name
