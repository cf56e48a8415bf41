"""Warns before XLA crashes for want of memory mappings, which it never gives back."""

import sys
from pathlib import Path

from hookrl.core.base.errors import warn

_IN_USE, _LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
_RESERVE = 3000  # Enough for a few more programs.


def warn_if_mappings_run_out() -> None:
    if sys.platform != "linux" or not _LIMIT.exists():
        return
    limit = int(_LIMIT.read_text())
    if _IN_USE.read_bytes().count(b"\n") > limit - _RESERVE:
        warn(
            f"This process has used nearly all of its {limit:,} memory mappings, and will crash "
            "after compiling a few more programs. Train further policies in a new process, or "
            "raise vm.max_map_count."
        )
