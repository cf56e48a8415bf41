"""Tells a dataset from an environment, and opens or writes it in whichever format it has."""

import dataclasses
import json
import os
import sys
import urllib.parse
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tree

from hookrl.core.base.errors import DataError
from hookrl.core.base.npz_files import write_arrays
from hookrl.core.datasets import minari_format
from hookrl.core.datasets.dataset import Dataset, Nested
from hookrl.core.datasets.tables import reading
from hookrl.core.datasets.tables.cells import Cells
from hookrl.core.datasets.tables.large import LargeTable
from hookrl.core.datasets.tables.tidying import Reading, read_table
from hookrl.core.envs.ids import storable
from hookrl.core.spaces.agents import NAMELESS, Agents, agents_from_json, agents_to_json
from hookrl.core.spaces.as_json import space_from_json, space_to_json
from hookrl.core.storage.archive import atomic_file, refuse_newer, writing

FORMAT_VERSION = 2
_SPACES = ("observation_space", "action_space")
_DESCRIPTION = "hookrl.json"
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, ValueError, KeyError, TypeError, AttributeError


def _is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def _is_table(path: Path) -> bool:
    return reading.is_table(path) and minari_format.data_folder(path) is None


def _is_frame(given: Any) -> bool:
    """None can be before pandas is imported."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(given, pandas.DataFrame)


def is_dataset(given: Any) -> bool:
    if isinstance(given, str):  # Otherwise it is an environment's id.
        path = Path(given)
        return _is_npz(path) or _is_table(path) or minari_format.data_folder(path) is not None
    if _is_frame(given):
        return True
    return isinstance(given, Dataset | Mapping | os.PathLike) or hasattr(given, "iterate_episodes")


def read_dataset(
    source: Any,
    columns: Mapping[str, Any] | None = None,
    *,
    categories: Mapping[str, Any] | None = None,
    drop_empty: bool = False,
) -> Any:
    """A dataset for `train` or `fitted_q_evaluation`, with a mapping from a table's headings.

    Args:
        source: the path of a CSV file or of a Parquet file or folder, or a pandas data frame.
            Without the other arguments, it may be any dataset that `train` takes.
        columns: a heading, a list of them, or a pattern such as `"stock_*"`, for each column that
            has no usual name in the table: `{"obs": ["stock", "price"], "actions": "order"}`. A
            `Dict` space takes a dict of those. `False` says that the table has no such column, as
            in `{"terminateds": False}` if no episode ends by itself.
        categories: for each heading whose cells are words, a list of those in the order of their
            numbers from 0, as in `{"mode": ["HOLD", "CHARGE"]}`; or a dict of each one's number.
        drop_empty: whether to leave out each row with an empty cell in a mapped or usual column,
            and cut its episode there. A warning gives their number.
    """
    if columns is None and not (categories or drop_empty):
        return open_dataset(source)
    if not (
        _is_frame(source) or (isinstance(source, str | os.PathLike) and _is_table(Path(source)))
    ):
        raise DataError("A mapping of columns is for a CSV file, a Parquet file or a data frame.")
    return _open_table(source, Reading.of(columns, categories, drop_empty))


def _open_table(source: Any, how: Reading) -> Dataset:
    if _is_frame(source):
        return read_table(Cells(source, "the data frame"), how, None)
    if reading.is_parquet(path := Path(source)) and (large := LargeTable.of(path, how)).is_large:
        return large
    return read_table(reading.read_cells(path, how.columns), how, path)


def reopen_large(record: Mapping[str, Any]) -> Dataset:
    """From what its `record` gave."""
    try:
        path, how = Path(record["path"]), Reading.of(**record["in_parts"])
    except TypeError as error:
        raise DataError("The run's record of its dataset is damaged. Pass that again.") from error
    return LargeTable.of(path, how)


def open_dataset(given: Any) -> Dataset:
    """From a dict of arrays, a data frame, a `MinariDataset`, or the path of a file or folder."""
    if _is_frame(given):
        return _open_table(given, Reading.of())
    if isinstance(given, Dataset):
        return given
    if isinstance(given, Mapping):
        return _of_columns(given)
    if hasattr(given, "iterate_episodes"):
        return minari_format.from_minari(given)
    if not isinstance(given, str | os.PathLike):
        raise DataError(
            "A dataset is a dict of arrays, a data frame, a MinariDataset, or the path of an .npz, "
            f"CSV or Parquet file or of a Minari folder; got {type(given).__name__}."
        )
    path = Path(given)
    if _is_table(path):
        return _open_table(path, Reading.of())
    if _is_npz(path) or path.is_file():
        return read_npz(path)
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()
    folder = minari_format.data_folder(path) or minari_format.data_folder(root / path)
    if folder is None:
        raise DataError(
            f"{path} is no file, no Minari folder, no folder of Parquet files, and no id of a "
            f"dataset in {root}. For one of Minari's own, first run: minari download ID"
        )
    return minari_format.read_folder(folder)


def _of_columns(columns: Mapping[Any, Any], agents: Agents | None = None, **more: Any) -> Dataset:
    """Or of a dataset for each agent, by its id. A file has the ids as text."""
    whole = Dataset(columns, agents=agents, **more)
    are_datasets = (isinstance(x, Mapping | Dataset) or _is_frame(x) for x in columns.values())
    if not (columns and all(are_datasets)) or (agents is None and whole.spelling("obs")):
        return whole
    ids = {str(agent): agent for agent in agents or ()}
    of_agents = {ids.get(key, key): open_dataset(own) for key, own in columns.items()}
    return dataclasses.replace(whole, of_agents=of_agents)


def check_destination(
    path: Path, keys: Iterable[Any] = (), ids: Any = NAMELESS, is_padded: bool = False
) -> None:
    """Fail before any episode is played. `keys` are those of the spaces and of `info`."""
    if path.exists():
        raise DataError(f"{path} exists already. Choose another name for the dataset.")
    if not _is_npz(path):
        if ids != NAMELESS:
            raise DataError("Minari holds the steps of one agent. Write an .npz file instead.")
        if is_padded:
            raise DataError("Minari holds no padded observations. Write an .npz file instead.")
        minari_format.import_minari()
        minari_format.check_keys(keys)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)


def write_dataset(dataset: Dataset, path: Path) -> None:
    check_destination(path)
    (write_npz if _is_npz(path) else minari_format.write_folder)(dataset, path)


def read_npz(path: Path) -> Dataset:
    """A nested column has one array for each leaf, named like `obs/position/0`."""
    columns = Nested()
    described: dict[str, Any] = {}
    try:
        # Opened here, as NumPy leaves a file open that it fails to read.
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
            if "[Content_Types].xml" in file.files:
                raise ValueError("it is a workbook")
            for name in file.files:
                try:
                    array = file[name]
                except ValueError:  # Pickled objects are never loaded; a needed one is refused.
                    array = np.asarray(None)
                *groups, last = map(urllib.parse.unquote, name.split("/"))
                group = columns
                for key in groups:
                    group = group.setdefault(key, Nested())
                group[last] = array
        if _DESCRIPTION in columns:
            description = json.loads(str(columns.pop(_DESCRIPTION)))
            refuse_newer(path, description["format_version"], FORMAT_VERSION)
            described = {name: space_from_json(description[name]) for name in _SPACES}
            described["env"] = description["env"]
            described["agents"] = description.get("agents") and agents_from_json(
                description["agents"]
            )
    except OSError as error:
        raise DataError(f"Cannot read the dataset {path}: {error.strerror or error}.") from error
    except _DAMAGE as error:
        raise DataError(
            f"{path} is damaged, or is no .npz file of columns: {error}. If it is a table, save it "
            "as a .csv or .parquet file."
        ) from error
    return _of_columns(columns, path=path, **described)


def write_npz(dataset: Dataset, path: Path) -> None:
    arrays = {
        "/".join(urllib.parse.quote(str(key), safe="") for key in keys): leaf
        for keys, leaf in tree.flatten_with_path(dict(dataset.columns))
    }
    description: dict[str, Any] = {name: space_to_json(getattr(dataset, name)) for name in _SPACES}
    description |= {"format_version": 1, "env": storable(dataset.env)}
    if dataset.agents is not None:  # Earlier releases can read any other file.
        description |= {"format_version": FORMAT_VERSION, "agents": agents_to_json(dataset.agents)}
    arrays[_DESCRIPTION] = np.array(json.dumps(description))
    with atomic_file(path) as file:
        write_arrays(file, arrays, compress=True)
