"""The user's cache folder. Whatever goes wrong with it costs only time."""

import contextlib
import os
import secrets
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import platformdirs

MOST_BYTES = 256 * 2**20
_SUFFIX = ".hookrl-cache"
_UNREADABLE = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)


def cache_folder() -> Path | None:
    """What `HOOKRL_CACHE` names, or `None` if that is `off`."""
    given = os.environ.get("HOOKRL_CACHE", "").strip()
    if given.lower() in ("off", "0", "false", "no"):
        return None
    return Path(given).expanduser() if given else platformdirs.user_cache_path("hookrl")


def read_entry(key: str) -> dict[str, bytes]:
    """The parts that were stored under a key; none if they fail their checksums."""
    if (folder := cache_folder()) is None:
        return {}
    path = folder / (key + _SUFFIX)
    try:
        with zipfile.ZipFile(path) as archive:
            parts = {name: archive.read(name) for name in archive.namelist()}
    except _UNREADABLE:
        return {}
    with contextlib.suppress(OSError):
        os.utime(path)  # The entries that were used last are dropped last.
    return parts


def write_entry(key: str, parts: Mapping[str, bytes]) -> None:
    """Other processes see all of an entry or none of it."""
    if (folder := cache_folder()) is None:
        return
    unfinished = folder / f"unfinished-{secrets.token_hex(8)}{_SUFFIX}"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds machine code.
        try:
            with zipfile.ZipFile(unfinished, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                for name, content in parts.items():
                    archive.writestr(name, content)
            unfinished.replace(folder / (key + _SUFFIX))
        finally:
            unfinished.unlink(missing_ok=True)
        _drop_oldest(folder)


def _drop_oldest(folder: Path) -> None:
    entries = {path: path.stat() for path in folder.glob(f"*{_SUFFIX}")}
    total = 0
    for path in sorted(entries, key=lambda path: entries[path].st_mtime, reverse=True):
        total += entries[path].st_size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)
