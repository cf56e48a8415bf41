"""Reads and writes datasets as `.npz` files."""

import json
import urllib.parse
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import tree

from hookrl.core.base.archive import atomic_file, refuse_newer
from hookrl.core.base.env_ids.ids import storable
from hookrl.core.base.errors import DataError
from hookrl.core.base.npz_files import write_arrays
from hookrl.core.datasets.dataset import Dataset, Parts
from hookrl.core.spaces.as_json import space_from_json, space_to_json

FORMAT_VERSION = 1
_DESCRIPTION = "hookrl.json"
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, ValueError, KeyError, TypeError, AttributeError


def read_npz(path: Path) -> Dataset:
    """A nested column has one array for each leaf, named like `obs/position/0`."""
    columns = Parts()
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
                    group = group.setdefault(key, Parts())
                group[last] = array
        if _DESCRIPTION in columns:
            description = json.loads(str(columns.pop(_DESCRIPTION)))
            refuse_newer(path, description["format_version"], FORMAT_VERSION)
            both = ("observation_space", "action_space")
            described = {name: space_from_json(description[name]) for name in both}
            described["env"] = description["env"]
    except OSError as error:
        raise DataError(f"Cannot read the dataset {path}: {error.strerror or error}.") from error
    except _DAMAGE as error:
        raise DataError(
            f"{path} is damaged, or is no .npz file of columns: {error}. If it is a table, save it "
            "as a .csv or .parquet file."
        ) from error
    return Dataset(columns, path=path, **described)


def write_npz(dataset: Dataset, path: Path) -> None:
    arrays = {
        "/".join(urllib.parse.quote(str(key), safe="") for key in keys): leaf
        for keys, leaf in tree.flatten_with_path(dict(dataset.columns))
    }
    description = {
        "format_version": FORMAT_VERSION,
        "observation_space": space_to_json(dataset.observation_space),
        "action_space": space_to_json(dataset.action_space),
        "env": storable(dataset.env),
    }
    arrays[_DESCRIPTION] = np.array(json.dumps(description))
    with atomic_file(path) as file:
        write_arrays(file, arrays, compress=True)
