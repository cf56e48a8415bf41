"""How much more memory this process may take."""

from pathlib import Path

import psutil


def memory_limit() -> float:
    """Bytes that can still be allocated, as far as the system tells."""
    limits, container = [psutil.virtual_memory().available], Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (text := container.read_text().strip()).isdigit():
        limits.append(int(text))
    if hasattr(process := psutil.Process(), "rlimit"):
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (most := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                limits.append(most - taken)
    return min(limits)
