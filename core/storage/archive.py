"""A folder of JSON and arrays that is replaced atomically and checked when it is read."""

import contextlib
import hashlib
import json
import os
import re
import secrets
import urllib.parse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from hookrl.core.base.errors import CheckpointError, DamagedCheckpointError
from hookrl.core.base.npz_files import Rows, open_rows, write_arrays
from hookrl.core.storage import upgrade

FORMAT_VERSION = 3
MANIFEST = "checkpoint.json"
_ARRAYS_FILE = re.compile(r"(policy|session|dataset)-[0-9a-f]{16}\.npz")


@contextlib.contextmanager
def writing(what: object) -> Iterator[None]:
    """Report a failed write, such as to a full disk, as the user's problem that it is."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot write {what}: {error.strerror or error}.") from error


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with writing(path):
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
            _sync_folder(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_json(path: Path, data: Any) -> None:
    with atomic_file(path) as file:
        file.write(json.dumps(data, indent=1).encode() + b"\n")


def _file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _json_checksum(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def write_array_file(folder: Path, group: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Write arrays under a new file name. Returns what a manifest must keep to read them."""
    path = folder / f"{group}-{secrets.token_hex(8)}.npz"
    # A name may hold a user's text, and a zip file cannot hold every character.
    members = {name: urllib.parse.quote(name, errors="backslashreplace") for name in arrays}
    with atomic_file(path) as file:
        write_arrays(file, {members[name]: array for name, array in arrays.items()})
    large = [name for name, array in arrays.items() if isinstance(array, Rows)]
    return {"file": path.name, "sha256": _file_checksum(path), "members": members, "large": large}


def array_files(folder: Path) -> list[Path]:
    """The files in a folder that `write_array_file` wrote."""
    return [path for path in folder.iterdir() if _ARRAYS_FILE.fullmatch(path.name)]


def write_archive(
    folder: Path, manifest: Mapping[str, Any], groups: Mapping[str, Mapping[str, Any]]
) -> None:
    """Write each group of arrays under a new name, and then the manifest that points at them."""
    _refuse_other_manifest(folder)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    files: dict[str, Any] = {}
    try:
        for group, arrays in groups.items():
            files[group] = write_array_file(folder, group, arrays)
        content = json.loads(
            json.dumps({"format_version": FORMAT_VERSION, **manifest, "arrays": files})
        )
        write_json(folder / MANIFEST, {**content, "sha256": _json_checksum(content)})
    except CheckpointError:
        for entry in files.values():
            (folder / entry["file"]).unlink(missing_ok=True)
        raise
    current = {entry["file"] for entry in files.values()}
    for path in array_files(folder):
        if path.name not in current:
            path.unlink()


def _refuse_other_manifest(folder: Path) -> None:
    """One of ours may be damaged, and then still has its arrays beside it."""
    path = folder / MANIFEST
    if not path.exists() or array_files(folder):
        return
    with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
        if {"format_version", "arrays", "sha256"} <= set(json.loads(path.read_bytes())):
            return
    raise CheckpointError(
        f"{path} is not hookrl's, and saving would replace it. Choose another folder."
    )


def refuse_newer(folder: Path, version: int, newest: int = FORMAT_VERSION) -> None:
    if version > newest:
        raise CheckpointError(
            f"{folder} has format version {version}, and this hookrl reads up to "
            f"{newest}. Run: pip install --upgrade hookrl"
        )


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        problem = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise CheckpointError(f"{folder} is not a checkpoint: {problem}.")
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        refuse_newer(folder, content["format_version"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise _damaged(folder, f"{MANIFEST} cannot be read") from error
    if content.pop("sha256", None) != _json_checksum(content):
        raise _damaged(folder, f"{MANIFEST} does not match its checksum")
    return upgrade.manifest(content)


def read_arrays(folder: Path, entry: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays of one file by name. Those that were written as `Rows` come as such."""
    path = folder / entry["file"]
    if not _ARRAYS_FILE.fullmatch(entry["file"]) or not path.is_file():
        raise _damaged(folder, f"{entry['file']} is missing")
    if _file_checksum(path) != entry["sha256"]:
        raise _damaged(folder, f"{entry['file']} does not match its checksum")
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return {
                name: open_rows(path, member) if name in entry["large"] else arrays[member]
                for name, member in entry["members"].items()
            }
    except (ValueError, KeyError, OSError) as error:
        raise _damaged(folder, f"{entry['file']} does not hold plain arrays") from error


def _damaged(folder: Path, problem: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"The checkpoint {folder} is damaged: {problem}.")
