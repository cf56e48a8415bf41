"""Where things lie in a run folder, and how they are read. Imports no TensorFlow."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import filelock

from hookrl.core.base.errors import (
    CheckpointError,
    DamagedCheckpointError,
    HookRLError,
    shell_word,
    warn,
)
from hookrl.core.storage import upgrade
from hookrl.core.storage.archive import MANIFEST, refuse_newer, writing

RUN_FILE, CHECKPOINTS, BEST = "run.json", "checkpoints", "best"
LOCK = ".lock"
# The group of the array file in which a run keeps its dataset.
DATASET = "dataset"
_Opened = TypeVar("_Opened")


def is_run(folder: Path) -> bool:
    return (folder / RUN_FILE).is_file()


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


def refuse_used(folder: Path) -> None:
    """A new run needs a folder that is empty or not there."""
    if folder.exists() and (not folder.is_dir() or any(p.name != LOCK for p in folder.iterdir())):
        go_on = "."
        if is_run(folder):
            go_on = f", or go on with this one: hookrl resume {shell_word(folder)}"
        raise CheckpointError(f"{folder} is not empty. Choose another folder for a new run{go_on}")


def refuse_run(folder: Path) -> None:
    """A single checkpoint must not be saved into a run folder, or over one of that run's own."""
    full = folder.resolve()
    is_best = full.name == BEST and is_run(full.parent)
    if is_run(folder) or is_best or (full.parent.name == CHECKPOINTS and is_run(full.parents[1])):
        raise HookRLError(
            f"{folder} {'is' if is_run(folder) else 'belongs to'} a run folder, which keeps its "
            "own checkpoints. Choose another folder."
        )


def read_run(folder: Path) -> dict[str, Any]:
    if not is_run(folder):
        seeds = sorted(path.name for path in folder.glob("*") if is_run(path))
        hint = f" It holds the runs {', '.join(seeds)}: name one." if seeds else ""
        raise CheckpointError(f"{folder} is not a run folder: it has no {RUN_FILE}.{hint}")
    try:
        run: dict[str, Any] = json.loads((folder / RUN_FILE).read_bytes())
        refuse_newer(folder, run["format_version"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        problem = "it cannot be read" if isinstance(error, RecursionError) else repr(error)
        raise CheckpointError(f"{folder / RUN_FILE} is damaged: {problem}.") from error
    return upgrade.run(run)


def policies_in(described: Mapping[str, Any]) -> list[Any]:
    """What a `run.json` or a checkpoint says of its policy, or of each policy of its team."""
    return list(described["policies"].values()) if "team" in described else [described]


def checkpoints(folder: Path) -> list[Path]:
    """A run's finished checkpoints, from the oldest to the newest."""
    found = [path for path in (folder / CHECKPOINTS).glob("*") if path.name.isdecimal()]
    return sorted(found, key=lambda path: int(path.name))


def open_checkpoint(folder: Path, opener: Callable[[Path], _Opened], best: bool = False) -> _Opened:
    """Open a plain checkpoint, a run's best one, or the newest of a run that is not damaged."""
    holds_runs = is_run(folder) or any(map(is_run, folder.glob("*")))
    if not best and ((folder / MANIFEST).exists() or not holds_runs):
        return opener(folder)
    read_run(folder)
    if best:
        if not (folder / BEST / MANIFEST).exists():
            raise CheckpointError(f"{folder} has no best checkpoint, as it has no evaluation yet.")
        return opener(folder / BEST)
    return open_newest(folder, opener)


def open_newest(folder: Path, opener: Callable[[Path], _Opened]) -> _Opened:
    for path in reversed(checkpoints(folder)):
        try:
            if not (path / MANIFEST).exists():
                raise DamagedCheckpointError(f"The checkpoint {path} is damaged: no {MANIFEST}.")
            return opener(path)
        except DamagedCheckpointError as error:
            warn(f"{error} Trying the one before.")
    raise CheckpointError(f"{folder} has no checkpoint that is whole.")
