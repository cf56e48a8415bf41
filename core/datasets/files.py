"""Tells a dataset from an environment, and opens or writes it in whichever format it has."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hookrl.core.base.archive import writing
from hookrl.core.base.errors import DataError
from hookrl.core.datasets import minari_format
from hookrl.core.datasets.dataset import Dataset
from hookrl.core.datasets.npz_format import read_npz, write_npz


def _is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def is_dataset(given: Any) -> bool:
    if isinstance(given, str):  # Otherwise it is an environment's id.
        return _is_npz(Path(given)) or minari_format.data_folder(Path(given)) is not None
    return isinstance(given, Dataset | Mapping | os.PathLike) or hasattr(given, "iterate_episodes")


def open_dataset(given: Any) -> Dataset:
    """From a dict of arrays, a `MinariDataset`, or the path of an `.npz` file or Minari folder."""
    if isinstance(given, Dataset):
        return given
    if isinstance(given, Mapping):
        return Dataset(given)
    if hasattr(given, "iterate_episodes"):
        return minari_format.from_minari(given)
    if not isinstance(given, str | os.PathLike):
        raise DataError(
            "A dataset is a dict of arrays, a MinariDataset, or the path of an .npz file or of a "
            f"Minari folder; got {type(given).__name__}."
        )
    path = Path(given)
    if _is_npz(path) or path.is_file():
        return read_npz(path)
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()
    folder = minari_format.data_folder(path) or minari_format.data_folder(root / path)
    if folder is None:
        raise DataError(
            f"{path} is no .npz file, no Minari folder, and no id of a dataset in {root}. For one "
            "of Minari's own, first run: minari download ID"
        )
    return minari_format.read_folder(folder)


def check_destination(path: Path) -> None:
    """Fail before any episode is played."""
    if path.exists():
        raise DataError(f"{path} exists already. Choose another name for the dataset.")
    if not _is_npz(path):
        minari_format.import_minari()
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)


def write_dataset(dataset: Dataset, path: Path) -> None:
    check_destination(path)
    (write_npz if _is_npz(path) else minari_format.write_folder)(dataset, path)
