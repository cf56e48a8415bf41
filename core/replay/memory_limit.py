"""Refuses a buffer that would not fit in memory."""

import gc
from pathlib import Path

import psutil

from hookrl.core.base.errors import ConfigError

_WORTH_COLLECTING = 8 * 2**20


def refuse_if_too_large(size: int, key: str) -> None:
    """Raise before `size` bytes are allocated if they cannot fit; `key` is the one to lower."""
    if size > _WORTH_COLLECTING:
        gc.collect()  # Python may not yet have noticed that an earlier policy was dropped.
    available = _memory_limit()
    if size > available:
        raise ConfigError(
            f"The stored steps would take {size / 1e9:,.1f} GB, and {available / 1e9:,.1f} GB of "
            f"memory is available. Lower {key}.",
            key,
        )


def _memory_limit() -> float:
    """Bytes that can still be allocated, as far as the system tells."""
    limits, container = [psutil.virtual_memory().available], Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (text := container.read_text().strip()).isdigit():
        limits.append(int(text))
    return min(limits)
