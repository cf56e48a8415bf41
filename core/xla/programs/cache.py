"""Carries compiled programs between the user's cache folder and XLA's cache in memory."""

import contextlib
import functools
import hashlib
import platform
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from hookrl.core.base.starting.cache_folder import cache_folder, read_entry, write_entry
from hookrl.core.base.starting.xla_flags import CACHE_IN_MEMORY, flags_in_force, withdraw_flags

_lock = threading.RLock()


@contextlib.contextmanager
def served_from_cache(function: Any) -> Iterator[None]:
    """Enter it around the first call of a concrete function.

    The key only says what to offer. XLA takes a program if it was made from the same computation.
    """
    if cache_folder() is None:
        yield
    else:
        key = _key(function)
        stored = read_entry(key)
        with _lock:
            _put_into_memory(stored)
        try:
            yield
        finally:
            with _lock:
                programs = _take_out_of_memory()
        if new := {name: programs[name] for name in programs.keys() - stored.keys()}:
            write_entry(key, new)
    withdraw_flags()


def _put_into_memory(programs: dict[str, bytes]) -> None:
    for name, program in programs.items():
        with tf.io.gfile.GFile(f"{CACHE_IN_MEMORY}/{name}", "wb") as file:
            file.write(program)


def _take_out_of_memory() -> dict[str, bytes]:
    programs = {}
    for path in tf.io.gfile.glob(f"{CACHE_IN_MEMORY}/*.pb"):
        with tf.io.gfile.GFile(path, "rb") as file:
            programs[path.rpartition("/")[2]] = file.read()
        tf.io.gfile.remove(path)
    return programs


def _key(function: Any) -> str:
    graph = function.graph.as_graph_def().SerializeToString(deterministic=True)
    return hashlib.sha256(f"{_machine()} {function.name}".encode() + graph).hexdigest()[:32]


@functools.cache
def _machine() -> str:
    """What machine code depends on. A home folder may be shared by machines that differ."""
    processor = platform.node()
    if (described := Path("/proc/cpuinfo")).exists():
        lines = described.read_text().splitlines()
        processor = next((x for x in lines if x.startswith(("flags", "Features"))), processor)
    build = f"{tf.__version__} {tf.version.GIT_VERSION}"
    return f"{build} {platform.machine()} {processor} {flags_in_force()}"
