"""A run's folder while one process holds it: its settings, checkpoints and logs."""

import contextlib
import dataclasses
import errno
import itertools
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from hookrl.core.base import run_layout as layout
from hookrl.core.base.archive import FORMAT_VERSION, read_manifest, write_json, writing
from hookrl.core.base.env_ids import TENSOR_PREFIX
from hookrl.core.base.env_names import name_record
from hookrl.core.base.errors import CheckpointError, warn
from hookrl.core.policy import checkpoint
from hookrl.core.policy.description import describe
from hookrl.core.policy.policy import Policy
from hookrl.core.runs.logs import Logs
from hookrl.core.runs.plans import Plan
from hookrl.core.runs.snapshot import take_snapshot

_KEPT_CHECKPOINTS = 2
_DEFAULT_SECONDS = 60.0
# By default a checkpoint that is slow to write is written less often, to keep its cost this low.
_DEFAULT_COST = 0.03
_HELD = (errno.EWOULDBLOCK, errno.EACCES, errno.EDEADLK)


def lock(folder: Path) -> IO[bytes]:
    """Hold a folder until the returned file is closed, or the process ends in any way.

    On a file system that has no locks, nothing is held.
    """
    with writing(folder):
        file = (folder / layout.LOCK).open("ab")
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in _HELD:
            file.close()
            raise CheckpointError(f"{folder} is in use by another process.") from None
    return file


class RunFolder:
    """Enter `opened`; or, holding the lock of a run whose checkpoint was loaded, `continued`."""

    def __init__(self, path: Path, policy: Policy, plan: Plan) -> None:
        self.path, self._policy, self._plan = path, policy, plan
        self._next_checkpoint = 0.0
        self._saved_step = policy.global_timestep
        self._best, self._best_from = -float("inf"), None
        with contextlib.suppress(CheckpointError):
            best = read_manifest(path / layout.BEST)
            self._best, self._best_from = best["eval_return_mean"], _evaluated_in(best)

    @classmethod
    @contextlib.contextmanager
    def opened(cls, path: Path, policy: Policy, plan: Plan) -> Iterator["RunFolder"]:
        """A new run, or the one whose newest checkpoint this policy wrote."""
        with contextlib.ExitStack() as stack:
            if layout.is_run(path) and policy._checkpoint_id is not None:
                stack.enter_context(lock(path))
                newest = layout.open_checkpoint(path, read_manifest)
                if newest.get("id") != policy._checkpoint_id:
                    layout.refuse_used(path)
                yield stack.enter_context(cls(path, policy, plan).continued())
            else:
                yield stack.enter_context(cls._created(path, policy, plan, stack)._logging())

    @classmethod
    def _created(cls, path: Path, policy: Policy, plan: Plan, stack: Any) -> "RunFolder":
        layout.refuse_used(path)
        # Under another name until it can be resumed, unless the user has made the folder.
        draft = path if path.exists() else path.with_name(f".{path.name}.{secrets.token_hex(4)}")
        with writing(path):
            draft.mkdir(parents=True, exist_ok=True)
        if draft == path:
            stack.enter_context(lock(path))
            layout.refuse_used(path)
        else:
            stack.callback(shutil.rmtree, draft, ignore_errors=True)
        run = cls(draft, policy, plan)
        run.save()
        run._write_plan()
        if draft != path:
            layout.refuse_used(path)
            with writing(path):
                run.path = draft.rename(path)
            stack.enter_context(lock(path))  # Only now: Windows renames no folder with open files.
        return run

    @contextlib.contextmanager
    def continued(self) -> Iterator["RunFolder"]:
        """Go on in a folder that is locked, and whose newest checkpoint the policy is at."""
        self._write_plan()
        self._schedule_checkpoint(0.0)
        with self._logging():
            yield self

    @contextlib.contextmanager
    def _logging(self) -> Iterator["RunFolder"]:
        with contextlib.closing(Logs(self.path, self._policy.global_timestep)) as self.logs:
            yield self

    def _write_plan(self) -> None:
        content = {**describe(self._policy), **dataclasses.asdict(self._plan)}
        write_json(self.path / layout.RUN_FILE, {"format_version": FORMAT_VERSION, **content})

    def last_saved(self) -> str:
        newest = layout.checkpoints(self.path)[-1]
        return f"The last checkpoint is {newest}, at step {self._saved_step:,}."

    def save_if_due(self) -> None:
        if time.monotonic() >= self._next_checkpoint:
            self.save()

    def save(self) -> None:
        """Write a checkpoint under a name that no reader looks at, then give it its number."""
        started, folder = time.monotonic(), self.path / layout.CHECKPOINTS
        earlier = layout.checkpoints(self.path)
        data, arrays = take_snapshot(self._policy._engine, self._policy._training)
        more: dict[str, Any] = {"id": secrets.token_hex(8), "env": self._plan.env, "session": data}
        draft, discarded = folder / ".draft", folder / ".discarded"
        try:
            shutil.rmtree(draft, ignore_errors=True)
            checkpoint.save(self._policy, draft, more, {"session": arrays})
            with writing(folder):
                draft.rename(folder / f"{int(earlier[-1].name) + 1 if earlier else 0:06}")
                self._policy._checkpoint_id, self._saved_step = more["id"], data["timestep"]
                for old in earlier[: 1 - _KEPT_CHECKPOINTS]:
                    shutil.rmtree(discarded, ignore_errors=True)
                    old.rename(discarded)
        finally:
            for leftover in (draft, discarded):
                shutil.rmtree(leftover, ignore_errors=True)
        self._schedule_checkpoint(time.monotonic() - started)

    def _schedule_checkpoint(self, cost: float) -> None:
        seconds = self._plan.checkpoint_seconds
        wait = max(_DEFAULT_SECONDS, cost / _DEFAULT_COST) if seconds is None else seconds
        self._next_checkpoint = time.monotonic() + wait

    def note_evaluation(self, mean_return: float) -> None:
        """Of equally good policies, the later is kept."""
        where = self._plan.evaluated_in
        if self._best_from not in (None, where):
            self._set_best_aside()
        if mean_return >= self._best:
            more = {"env": self._plan.env, "eval_return_mean": mean_return, "evaluated_in": where}
            checkpoint.save(self._policy, self.path / layout.BEST, more)
            self._best = mean_return

    def _set_best_aside(self) -> None:
        names = (self.path / f"{layout.BEST}-{number}" for number in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        with writing(aside):
            (self.path / layout.BEST).rename(aside)
        earlier, self._best, self._best_from = self._best_from, -float("inf"), None
        warn(
            f"The run is now evaluated in {self._plan.evaluated_in}, and its best policy was "
            f"chosen in {earlier}. That one is kept as {aside}, and best/ starts anew."
        )


def _evaluated_in(best: dict[str, Any]) -> str | None:
    """A best checkpoint of the first release has only the id of the run's environment, if that."""
    if "evaluated_in" not in best and best.get("env"):
        return name_record(best["env"]).removeprefix(TENSOR_PREFIX)
    return best.get("evaluated_in")
