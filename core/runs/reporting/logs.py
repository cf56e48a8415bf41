"""Writes a run's reports to `metrics.csv` and to TensorBoard's event files."""

import math
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from hookrl.core.base.archive import atomic_file, writing
from hookrl.core.base.errors import CheckpointError, WarnOnce, warn
from hookrl.core.base.metrics_file import METRICS_FILE, heading, lines, read_metrics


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
