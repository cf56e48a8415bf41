"""Keeps a second process out of a run's folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from hookrl.core.base.archive import writing
from hookrl.core.base.errors import CheckpointError
from hookrl.core.base.run_layout import LOCK


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a folder until the end of the block, or of the process, however that ends.

    On a file system that has no locks, nothing is held.
    """
    with writing(folder):
        (folder / LOCK).touch()
    with contextlib.ExitStack() as stack:
        try:
            # A soft lock would outlive a killed process, and so keep its run from being resumed.
            stack.enter_context(
                filelock.FileLock(folder / LOCK, blocking=False, fallback_to_soft=False)
            )
        except filelock.Timeout:
            raise CheckpointError(f"{folder} is in use by another process.") from None
        except OSError:
            pass
        yield
