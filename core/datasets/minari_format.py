"""Reads and writes Minari's datasets, which hold episodes with one more observation than steps."""

import dataclasses
import json
import re
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import tree

from hookrl.core.base.errors import DataError, import_extra
from hookrl.core.base.redacting import without_secrets
from hookrl.core.datasets.dataset import Dataset
from hookrl.core.envs.ids import MINIGRID, make_registered
from hookrl.core.envs.names import record_spec
from hookrl.core.storage.archive import writing

_STEP_COLUMNS = {"rewards": "rewards", "terminateds": "terminations", "truncateds": "truncations"}


def import_minari() -> Any:
    for needed in ("h5py", "PIL"):
        import_extra(needed, "minari", "A Minari dataset")
    return import_extra("minari", "minari", "A Minari dataset")


def data_folder(path: Path) -> Path | None:
    """Where a Minari dataset at `path` keeps its files, if it is one."""
    return next((p for p in (path / "data", path) if (p / "metadata.json").is_file()), None)


def read_folder(folder: Path) -> Dataset:
    minari = import_minari()
    try:
        metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
        if not {"observation_space", "action_space"} <= set(metadata):
            # Minari would make the environment to find them, and so import what the file names.
            raise ValueError("it doesn't record its spaces; open it with Minari if you trust it")
        return from_minari(minari.MinariDataset(folder))
    except (OSError, ValueError, KeyError, AssertionError) as error:
        raise DataError(f"Cannot read the Minari dataset {folder}: {error}.") from error


def from_minari(dataset: Any) -> Dataset:
    episodes = [_columns(episode) for episode in dataset.iterate_episodes() if len(episode)]
    if not episodes:
        raise DataError("The Minari dataset has no steps.")
    shared = [name for name in episodes[0] if all(name in episode for episode in episodes)]
    columns = {
        name: tree.map_structure(lambda *x: np.concatenate(x), *(e[name] for e in episodes))
        for name in shared
    }
    # As `recover_environment(eval_env=True)` chooses, which would import what the file names.
    spec = dataset.storage.metadata.get("eval_env_spec")
    env = record_spec(_env_spec(spec) if spec else dataset.env_spec)
    # A part of a dataset cannot be found again by its folder.
    whole = dataset.total_episodes == dataset.storage.total_episodes
    path = Path(dataset.storage.data_path) if whole else None
    return Dataset(columns, dataset.observation_space, dataset.action_space, env, path)


def _env_spec(text: str) -> Any:
    """Minari too leaves out the fields that gymnasium had before version 1.0."""
    spec_class = gym.envs.registration.EnvSpec
    known = {field.name for field in dataclasses.fields(spec_class) if field.init}
    fields = {key: value for key, value in json.loads(text).items() if key in known}
    return spec_class.from_json(json.dumps(fields))


def _columns(episode: Any) -> dict[str, Any]:
    columns = {ours: np.array(getattr(episode, theirs)) for ours, theirs in _STEP_COLUMNS.items()}
    if not columns["terminateds"][-1]:
        columns["truncateds"][-1] = True
    infos = {
        name: values
        for name, values in (episode.infos or {}).items()
        if isinstance(values, np.ndarray) and values.shape[:1] == (len(episode) + 1,)
    }
    for name, values in {**infos, "obs": episode.observations}.items():
        columns.setdefault(name, tree.map_structure(lambda x: x[:-1], values))
        columns[f"new_{name}"] = tree.map_structure(lambda x: x[1:], values)
    return {**columns, "actions": episode.actions}


def check_keys(keys: Iterable[Any]) -> None:
    """Minari makes each key the name of an HDF5 group, in which a slash starts another group."""
    for key in keys:
        if not isinstance(key, str) or key in ("", ".") or "/" in key:
            raise DataError(f"Minari cannot hold the key {key!r}. Write an .npz file instead.")


def write_folder(dataset: Dataset, path: Path) -> None:
    """The folder appears only once it reads back whole. Images are stored without loss."""
    minari, columns = import_minari(), dataset.columns
    ends = np.flatnonzero(columns["terminateds"] | columns["truncateds"]) + 1
    buffers = [
        minari.data_collector.EpisodeBuffer(**_episode(columns, slice(start, end)))
        for start, end in zip([0, *ends[:-1]], ends, strict=True)
    ]
    name, spec = re.sub(r"[^-\w]", "_", path.name), None
    is_minigrid = dataset.env and dataset.env["id"].startswith(MINIGRID)
    is_plain = dataset.env and not (is_minigrid or dataset.env.get("wrappers"))
    if dataset.env is not None and is_plain and dataset.env["id"] in gym.registry:
        with make_registered(dataset.env["id"], dataset.env["keywords"]) as env:
            spec = env.spec and dataclasses.replace(
                env.spec, kwargs=without_secrets(env.spec.kwargs)
            )
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}").absolute()
    try:
        with writing(path):
            draft.mkdir()
            storage = minari.dataset.minari_storage.MinariStorage.new(
                draft / "data",
                dataset.observation_space,
                dataset.action_space,
                spec if spec and isinstance(spec.entry_point, str) else None,
                jpeg_encoding=False,
            )
            dataset_id = name if re.search(r"-v\d+$", name) else f"{name}-v0"
            storage.update_metadata(
                {"dataset_id": dataset_id, "minari_version": minari.__version__}
            )
            storage.update_episodes(buffers)
            if lost := _lost_columns(dataset, draft):
                raise DataError(
                    f"Minari would not give {lost} back as written. Write an .npz file instead."
                )
            draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _lost_columns(dataset: Dataset, path: Path) -> str:
    """Minari's format cannot hold every name and space."""
    try:
        read = read_folder(path / "data").columns
    except DataError:
        return "the steps"

    def same(name: str) -> bool:
        ours, theirs = (tree.flatten(each.get(name)) for each in (dataset.columns, read))
        return len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))

    return " and ".join(repr(name) for name in dataset.columns if not same(name))


def _episode(columns: Any, rows: slice) -> dict[str, Any]:
    def with_last(name: str) -> Any:
        pair = columns[name], columns[f"new_{name}"]
        return tree.map_structure(lambda x, new: np.concatenate([x[rows], new[rows][-1:]]), *pair)

    infos = [name for name in columns if name != "obs" and f"new_{name}" in columns]
    return {
        "observations": with_last("obs"),
        "actions": tree.map_structure(lambda x: x[rows], columns["actions"]),
        "infos": {name: with_last(name) for name in infos},
        **{theirs: columns[ours][rows] for ours, theirs in _STEP_COLUMNS.items()},
    }
