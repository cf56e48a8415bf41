"""A run's folder while one process holds it: its settings, checkpoints and logs."""

import contextlib
import dataclasses
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from hookrl.core.base import run_layout as layout
from hookrl.core.base.archive import FORMAT_VERSION, read_manifest, write_json, writing
from hookrl.core.base.errors import CheckpointError
from hookrl.core.policy import checkpoint
from hookrl.core.policy.policy import Policy
from hookrl.core.training.logs import Logs
from hookrl.core.training.snapshot import take_snapshot

_KEPT_CHECKPOINTS = 2
_DEFAULT_SECONDS = 60.0
# By default a checkpoint that is slow to write is written less often, to keep its cost this low.
_DEFAULT_COST = 0.03


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a run goes, as `run.json` keeps it. `until` is the timestep at which it is complete.

    A run on a dataset has its `path` under `dataset`, and as `env` where it is evaluated.
    """

    until: int
    report_every: int
    eval_every: int
    eval_episodes: int
    checkpoint_seconds: float | None
    env: dict[str, Any] | None
    dataset: dict[str, Any] | None = None


def lock(folder: Path) -> IO[bytes]:
    """Hold a folder until the returned file is closed, or the process ends in any way."""
    with writing(folder):
        file = (folder / layout.LOCK).open("ab")
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        file.close()
        raise CheckpointError(f"{folder} is in use by another process.") from None
    return file


class RunFolder:
    """Enter `opened`; or, holding the lock of a run whose checkpoint was loaded, `continued`."""

    def __init__(self, path: Path, policy: Policy, plan: Plan) -> None:
        self.path, self._policy, self._plan = path, policy, plan
        self._next_checkpoint = 0.0
        self._best = -float("inf")
        with contextlib.suppress(CheckpointError):
            self._best = read_manifest(path / layout.BEST)["eval_return_mean"]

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
        if draft != path:
            stack.callback(shutil.rmtree, draft, ignore_errors=True)
        stack.enter_context(lock(draft))
        layout.refuse_used(draft)
        run = cls(draft, policy, plan)
        run.save()
        run._write_plan()
        if draft != path:
            layout.refuse_used(path)
            with writing(path):
                run.path = draft.rename(path)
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
        content = {**checkpoint.describe(self._policy), **dataclasses.asdict(self._plan)}
        write_json(self.path / layout.RUN_FILE, {"format_version": FORMAT_VERSION, **content})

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
                self._policy._checkpoint_id = more["id"]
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
        if mean_return >= self._best:
            more = {"env": self._plan.env, "eval_return_mean": mean_return}
            checkpoint.save(self._policy, self.path / layout.BEST, more)
            self._best = mean_return
