"""Each step of some episodes as a row of a CSV file, with the policy's estimate of its value."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.base.errors import HookRLError
from hookrl.core.batch.sample_batch import NEXT, SampleBatch
from hookrl.core.datasets.columns import read_steps
from hookrl.core.datasets.dataset import Dataset
from hookrl.core.ops.transforms import select
from hookrl.core.parts.scopes import Scope
from hookrl.core.policy.policy import Policy, parts_of
from hookrl.core.replay.batch_reader import ArrayRows, BatchReader
from hookrl.core.runs.play import Played
from hookrl.core.spaces.agents import NAMELESS, Agents, spaces_of
from hookrl.core.spaces.padding import padded_space
from hookrl.core.spaces.reader import leaf_spaces
from hookrl.core.storage.archive import atomic_file, writing
from hookrl.core.storage.metrics_file import heading, lines

_MOST_NUMBERS = 4096
_FIRST = ("obs", "actions", "rewards", "value", "terminateds", "truncateds")


def check_traceable(agents: Agents) -> None:
    if agents.ids != NAMELESS:
        raise HookRLError("A trace is of one agent. For many, use hookrl collect.")
    leaves = leaf_spaces(padded_space(spaces_of(agents, None)[0]))
    numbers = sum(math.prod(leaf.shape) for leaf in leaves)
    if numbers > _MOST_NUMBERS:
        raise HookRLError(
            f"A trace holds observations of up to {_MOST_NUMBERS:,} numbers, and these have "
            f"{numbers:,}. Use --video or hookrl collect."
        )


def write_trace(path: Path, players: Mapping[str, tuple[Any, list[Played]]], seed: int) -> None:
    """`players` has each one's policy or rule, with its episodes from that seed on."""
    episodes: list[dict[str, Any]] = []
    for name, (subject, played) in players.items():
        for place, each in enumerate(played):
            steps = dict(each.steps[None])
            steps["truncateds"][-1] |= not steps["terminateds"][-1]  # It may have been cut.
            rows = len(steps["rewards"])
            steps["value"] = _values(subject, steps) if isinstance(subject, Policy) else [""] * rows
            order = [*_FIRST, *sorted(steps.keys() - _FIRST, key=lambda x: (x.startswith(NEXT), x))]
            own: dict[str, Any] = {"player": [name] * rows, "seed": [seed + place] * rows}
            own |= {"episode": [len(episodes)] * rows, "t": list(range(rows))}
            episodes.append(own | dict(pair for x in order for pair in _cells(x, steps[x])))
    names = [name for name in episodes[0] if all(name in each for each in episodes)]
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as file:
        file.write(lines([map(heading, names)]))
        for own in episodes:
            file.write(lines(zip(*(own[name] for name in names), strict=True)))


def _cells(name: str, column: Any) -> Iterator[tuple[str, Any]]:
    """Under the headings that `read_dataset` knows, such as `obs/price` and `obs/rooms_0`."""
    for path, leaf in tree.flatten_with_path(np.array(column) if name == "value" else column):
        stem, flat = "/".join(map(str, [name, *path])), np.reshape(leaf, (len(leaf), -1))
        flat = flat.astype(int) if flat.dtype == bool else flat
        if flat.shape[1] == 1 and not stem[-1].isdigit():
            yield stem, flat[:, 0]
        else:
            yield from ((f"{stem}_{place}", cells) for place, cells in enumerate(flat.T))


def _values(policy: Policy, steps: dict[str, Any]) -> Any:
    """Through a fragment, so that views and memory are as they were while acting."""
    parts, rows = parts_of(policy), len(steps["rewards"])
    schema, config = parts.schema, parts.config
    names = {*schema.step_specs()} - schema.decided.keys() | {"actions", "state_in"}
    columns = tree.map_structure(tf.constant, read_steps(parts, Dataset(steps), names))
    views = {name for name, view in schema.acting_views().items() if view.data_col in names}
    names = names - (set() if columns["state_in"] else {"state_in"}) | views
    reader = BatchReader(ArrayRows(columns), schema, config.gamma)
    fragment = reader.fragment(names, tf.zeros([1], tf.int64), rows, tf.ones([rows, 1], tf.bool))
    if not (estimate := _estimator(policy)):
        return [""] * rows
    with parts.scopes.entered(Scope("trace", 0, parts.counters.timestep.read_value())):
        return fragment.map_rows(estimate).numpy()[:, 0]


def _estimator(policy: Policy) -> Any:
    """The Q-value of the action that was taken, or else the value of the observation."""

    def of_critics(rows: SampleBatch) -> tf.Tensor:
        q = policy.hook.critic_values(train_batch=rows, critic=policy.tracked["critic"])
        return tf.reduce_mean(select(q, rows["actions"][:, None]) if q.shape.rank == 3 else q, 1)

    if policy.algorithm.acts_on_q_values:
        return lambda rows: policy.distribution(rows).score(rows["actions"])
    if hasattr(policy.hook, "critic_values"):
        return of_critics
    critic = policy.model if "values" in policy.output_names else policy.tracked.get("critic")
    if critic is None or not hasattr(policy.hook, "advantages"):
        return None
    return lambda rows: tf.reshape(policy.forward(rows, critic)["values"], [-1])
