"""Refuses a buffer that would not fit in memory."""

import gc
import math
import os
from pathlib import Path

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
    limits = [math.inf]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    meminfo, container = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")
    for line in meminfo.read_text().splitlines() if meminfo.exists() else []:
        if line.startswith("MemAvailable:"):
            limits.append(int(line.split()[1]) * 1024)
    if container.exists() and (text := container.read_text().strip()).isdigit():
        limits.append(int(text))
    return min(limits)
