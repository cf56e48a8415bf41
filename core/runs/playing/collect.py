"""`collect`: plays episodes as `evaluate` does, and keeps their steps as a dataset."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import tree
from gymnasium import spaces

from hookrl.core.base.env_ids.ids import TENSOR_PREFIX, record_env
from hookrl.core.base.errors import HookRLError
from hookrl.core.batch.sample_batch import NEXT
from hookrl.core.datasets.dataset import Dataset
from hookrl.core.datasets.files import check_destination, write_dataset
from hookrl.core.policy.policy import Policy, check_policy, internals_of
from hookrl.core.runs.playing.play import play
from hookrl.core.spaces.reader import leaf_spaces
from hookrl.core.teams.roster import Roster
from hookrl.core.teams.team import Team


def collect(
    policy: Policy,
    env: Any,
    episodes: int = 10,
    *,
    out: str | os.PathLike[str] | None = None,
    explore: bool = False,
    seed: int | None = None,
    max_episode_steps: int | None = None,
) -> dict[str, Any]:
    """Play episodes, and return their steps as a dataset. The other arguments are `evaluate`'s.

    The columns are `obs`, `actions`, `rewards`, `new_obs`, `terminateds`, `truncateds`, and the
    `info` columns that the policy reads. `out` is a new path to write them to as well: an `.npz`
    file, or with any other ending a Minari folder.
    """
    if isinstance(policy, Team):
        raise HookRLError("collect takes one policy and no team, as a dataset has one agent.")
    check_policy(policy)
    agent = internals_of(policy).agent
    if out is not None:
        keys = [*_keys(policy.observation_space), *_keys(policy.action_space), *agent.schema.info]
        check_destination(Path(out), keys)
    played = play(
        Roster.alone(policy), env, episodes, explore, seed, max_episode_steps, keeps_steps=True
    )
    steps = [step for episode in played for step in episode.steps]
    leaves = tree.map_structure(lambda *rows: np.stack(rows), *steps)
    columns = {name: each[0] for name, each in leaves.items()}
    dtypes = [leaf.dtype for leaf in leaf_spaces(policy.observation_space)]
    for prefix in ("", NEXT):
        arrays = [x.astype(dtype) for x, dtype in zip(leaves[f"{prefix}obs"], dtypes, strict=True)]
        columns[f"{prefix}obs"] = agent.codecs.observations.nest(arrays)
        for name in agent.schema.info:
            dtype = agent.schema.inputs[name].dtype.as_numpy_dtype
            columns[prefix + name] = columns[prefix + name].astype(dtype)
    columns["actions"] = agent.codecs.actions.batch(leaves["actions"])
    if out is not None:
        record = record_env(env)
        record = record and {**record, "id": record["id"].removeprefix(TENSOR_PREFIX)}
        write_dataset(
            Dataset(columns, policy.observation_space, policy.action_space, record), Path(out)
        )
    return columns


def _keys(space: Any) -> list[Any]:
    """Those of all the `Dict` spaces in a space."""
    if isinstance(space, spaces.Dict):
        return [each for key, part in space.items() for each in (key, *_keys(part))]
    return [key for part in space for key in _keys(part)] if isinstance(space, spaces.Tuple) else []
