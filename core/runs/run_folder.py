"""A run's folder while one process holds it: its settings, checkpoints and logs."""

import contextlib
import dataclasses
import itertools
import math
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import tensorflow as tf

from hookrl.core.base.errors import CheckpointError, WarnOnce, warn
from hookrl.core.envs.names import Traits, certainly_differ, certainly_same
from hookrl.core.runs.plans import Plan, read_plan
from hookrl.core.runs.session import Session, slot_of
from hookrl.core.runs.snapshot import take_snapshot
from hookrl.core.storage import run_layout as layout
from hookrl.core.storage.archive import (
    FORMAT_VERSION,
    array_files,
    atomic_file,
    read_manifest,
    write_json,
    writing,
)
from hookrl.core.storage.metrics_file import METRICS_FILE, heading, lines, read_metrics
from hookrl.core.storage.run_layout import DATASET, locked
from hookrl.core.teams.roster import Roster, describe_roster, save_roster

_KEPT_CHECKPOINTS = 2
_DEFAULT_SECONDS = 60.0
# By default a checkpoint that is slow to write is written less often, to keep its cost this low.
_DEFAULT_COST = 0.03


class RunFolder:
    """Enter `opened`; or, holding the lock of a run whose checkpoint was loaded, `continued`."""

    def __init__(self, path: Path, roster: Roster, session: Session, plan: Plan) -> None:
        self.path, self._roster, self._session, self._plan = path, roster, session, plan
        self._next_checkpoint = 0.0
        self._saved_step = session.timestep
        self._best, self._best_is_from_elsewhere = -float("inf"), False

    @classmethod
    @contextlib.contextmanager
    def opened(cls, path: Path, roster: Roster, session: Session, plan: Plan) -> Iterator[Self]:
        """A new run, or the one whose newest checkpoint this policy wrote."""
        with contextlib.ExitStack() as stack:
            own_id = slot_of(roster).checkpoint_id
            if layout.is_run(path) and own_id is not None:
                stack.enter_context(locked(path))
                newest = layout.open_checkpoint(path, read_manifest)
                if newest.get("id") != own_id:
                    layout.refuse_used(path)
                yield stack.enter_context(cls(path, roster, session, plan).continued())
            else:
                run = cls._created(path, roster, session, plan, stack)
                yield stack.enter_context(run.logging())

    @classmethod
    def _created(cls, path: Path, roster: Roster, session: Session, plan: Plan, stack: Any) -> Self:
        layout.refuse_used(path)
        # Under another name until it can be resumed, unless the user has made the folder.
        draft = path if path.exists() else path.with_name(f".{path.name}.{secrets.token_hex(4)}")
        with writing(path):
            draft.mkdir(parents=True, exist_ok=True)
        if draft == path:
            stack.enter_context(locked(path))
            layout.refuse_used(path)
        else:
            stack.callback(shutil.rmtree, draft, ignore_errors=True)
        run = cls(draft, roster, session, plan)
        run.save()
        run.write_plan()
        if draft != path:
            layout.refuse_used(path)
            with writing(path):
                run.path = draft.rename(path)
            # Only now, as Windows renames no folder with open files.
            stack.enter_context(locked(path))
        return run

    @contextlib.contextmanager
    def continued(self) -> Iterator[Self]:
        """Go on in a folder that is locked, and whose newest checkpoint the policy is at."""
        with contextlib.suppress(CheckpointError):
            best = read_manifest(self.path / layout.BEST)
            self._best = best["eval_return_mean"]
            self._best_is_from_elsewhere = self._is_elsewhere(best.get("eval_env_traits"))
        self.write_plan()
        self._schedule_checkpoint(0.0)
        with self.logging():
            yield self

    def _is_elsewhere(self, traits: Traits | None) -> bool:
        """A best policy without traits was chosen where `run.json` says, as far as that tells."""
        if traits is not None:
            return not certainly_same(traits, self._plan.evaluated_in)
        earlier = read_plan(layout.read_run(self.path), self.path / layout.RUN_FILE)
        return certainly_differ(earlier.evaluated_in, self._plan.evaluated_in)

    @contextlib.contextmanager
    def logging(self) -> Iterator[Self]:
        with contextlib.closing(Logs(self.path, self._session.timestep)) as self.logs:
            yield self

    def write_plan(self) -> None:
        content = {
            **describe_roster(self._roster),
            **dataclasses.asdict(self._plan),
        }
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
        data, arrays = take_snapshot(self._session, self.path)
        more: dict[str, Any] = {"id": secrets.token_hex(8), "env": self._plan.env, "session": data}
        more["until"] = self._plan.until
        draft, discarded = folder / ".draft", folder / ".discarded"
        try:
            shutil.rmtree(draft, ignore_errors=True)
            save_roster(self._roster, draft, more, {"session": arrays})
            with writing(folder):
                number = int(earlier[-1].name) + 1 if earlier else 0
                draft.rename(folder / f"{number:06}")
                slot_of(self._roster).checkpoint_id = more["id"]
                self._saved_step = data["timestep"]
                for old in earlier[: 1 - _KEPT_CHECKPOINTS]:
                    shutil.rmtree(discarded, ignore_errors=True)
                    old.rename(discarded)
                self._remove_unused_datasets()
        finally:
            for leftover in (draft, discarded):
                shutil.rmtree(leftover, ignore_errors=True)
        self._schedule_checkpoint(time.monotonic() - started)

    def _remove_unused_datasets(self) -> None:
        """Those that the run was trained on before the checkpoints that it still has."""
        unused = {path.name for path in array_files(self.path) if path.name.startswith(DATASET)}
        if not unused:
            return
        for path in layout.checkpoints(self.path):
            try:
                manifest = read_manifest(path)
            except CheckpointError:
                continue
            for dataset in filter(None, map(manifest["session"].get, ("dataset", "logs"))):
                unused.discard(dataset["steps"] and dataset["steps"]["file"])
        for name in unused:
            (self.path / name).unlink()

    def _schedule_checkpoint(self, cost: float) -> None:
        seconds = self._plan.checkpoint_seconds
        wait = max(_DEFAULT_SECONDS, cost / _DEFAULT_COST) if seconds is None else seconds
        self._next_checkpoint = time.monotonic() + wait

    def note_evaluation(self, mean_return: float) -> None:
        """Of equally good policies, the later is kept."""
        if self._best_is_from_elsewhere:
            self._set_best_aside()
        if mean_return >= self._best:
            more: dict[str, Any] = {"env": self._plan.env, "eval_return_mean": mean_return}
            more["eval_env_traits"] = self._plan.evaluated_in
            save_roster(self._roster, self.path / layout.BEST, more)
            self._best = mean_return

    def _set_best_aside(self) -> None:
        names = (self.path / f"{layout.BEST}-{number}" for number in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        with writing(aside):
            (self.path / layout.BEST).rename(aside)
        self._best, self._best_is_from_elsewhere = -float("inf"), False
        warn(
            f"The run is now evaluated in {self._plan.eval_env_name or self._plan.env_name}, and "
            f"its best policy was chosen elsewhere. That one is kept as {aside}, and best/ starts "
            "anew."
        )


class Logs:
    """Opening drops what an earlier process logged beyond `timestep`, which will be done again.

    Attributes:
        last: the timestep of the last row, or -1.
    """

    def __init__(self, folder: Path, timestep: int) -> None:
        self._path, self._warn_once = folder / METRICS_FILE, WarnOnce()
        rows = [row for row in self._rows() if int(row["timestep"]) <= timestep]
        self.last = int(rows[-1]["timestep"]) if rows else -1
        self._headings = list(rows[0]) if rows else []
        self._rewrite(rows)
        self._events_path = folder / f"events.out.tfevents.{time.time():.6f}.{secrets.token_hex(4)}"
        self._events: Any = None
        restart = tf.compat.v1.SessionLog(status=tf.compat.v1.SessionLog.START)
        self._event(file_version="brain.Event:2")
        self._event(step=timestep + 1, session_log=restart)

    def _rows(self) -> list[dict[str, str]]:
        """A file that cannot be read is kept under another name, and doesn't stop the run."""
        try:
            return read_metrics(self._path.parent)
        except CheckpointError as error:
            aside = self._path.with_name(f"metrics-{secrets.token_hex(2)}.csv")
            with writing(aside):
                self._path.rename(aside)
            warn(f"{error} It is kept as {aside.name}, and a new one starts here.")
            return []

    def _rewrite(self, rows: list[dict[str, str]]) -> None:
        table = [[row.get(name, "") for name in self._headings] for row in rows]
        with atomic_file(self._path) as file:
            file.write(lines([self._headings, *table]) if self._headings else b"")

    def add(self, metrics: Mapping[Any, Any]) -> None:
        if metrics["timestep"] <= self.last:
            return
        self.last = metrics["timestep"]
        numbers = {}
        for name, value in metrics.items():
            if isinstance(value, int | float):
                numbers[str(name)] = int(value) if isinstance(value, bool) else value
            elif value is not None:
                message = f"The metric {name!r} is not logged, as it is not one number: {value!r}."
                self._warn_once(message, topic=name)
        row = {heading(name): "" if math.isnan(x) else x for name, x in numbers.items()}
        if new := [name for name in row if name not in self._headings]:
            self._headings += new
            self._rewrite(self._rows())
        with writing(self._path), self._path.open("ab") as file:
            file.write(lines([[row.get(name, "") for name in self._headings]]))
        summary = tf.compat.v1.Summary()
        for name, number in numbers.items():
            if name != "timestep" and math.isfinite(number):
                summary.value.add(tag=name, simple_value=number)
        self._event(step=self.last, summary=summary)

    def _event(self, **fields: Any) -> None:
        try:
            self._events = self._events or tf.io.TFRecordWriter(str(self._events_path))
            self._events.write(
                tf.compat.v1.Event(wall_time=time.time(), **fields).SerializeToString()
            )
            self._events.flush()
        except tf.errors.OpError as error:
            raise CheckpointError(f"Cannot write {self._events_path}: {error.message}.") from error

    def close(self) -> None:
        # Dropping the writer closes it, and every event has been flushed.
        self._events = None
