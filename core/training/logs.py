"""Writes a run's reports to `metrics.csv` and to TensorBoard's event files."""

import csv
import io
import math
import secrets
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from hookrl.core.base.archive import atomic_file, writing
from hookrl.core.base.errors import CheckpointError
from hookrl.core.base.run_layout import METRICS_FILE, read_metrics


def _lines(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def _heading(name: str) -> str:
    """A stat's name is a user's text, which a spreadsheet must not take for a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name


class Logs:
    """Opening drops what an earlier process logged beyond `timestep`, which will be done again."""

    def __init__(self, folder: Path, timestep: int) -> None:
        self._path = folder / METRICS_FILE
        rows = [row for row in read_metrics(folder) if int(row["timestep"]) <= timestep]
        self._last = int(rows[-1]["timestep"]) if rows else -1
        self._headings = list(rows[0]) if rows else []
        self._rewrite(rows)
        self._events_path = folder / f"events.out.tfevents.{time.time():.6f}.{secrets.token_hex(4)}"
        self._events: Any = None
        restart = tf.compat.v1.SessionLog(status=tf.compat.v1.SessionLog.START)
        self._event(file_version="brain.Event:2")
        self._event(step=timestep + 1, session_log=restart)

    def _rewrite(self, rows: list[dict[str, str]]) -> None:
        table = [[row.get(heading, "") for heading in self._headings] for row in rows]
        with atomic_file(self._path) as file:
            file.write(_lines([self._headings, *table]) if self._headings else b"")

    def add(self, metrics: Mapping[str, Any]) -> None:
        if metrics["timestep"] <= self._last:
            return
        self._last = metrics["timestep"]
        numbers = {name: x for name, x in metrics.items() if isinstance(x, int | float)}
        row = {_heading(name): "" if math.isnan(x) else x for name, x in numbers.items()}
        if new := [heading for heading in row if heading not in self._headings]:
            self._headings += new
            self._rewrite(read_metrics(self._path.parent))
        with writing(self._path), self._path.open("ab") as file:
            file.write(_lines([[row.get(heading, "") for heading in self._headings]]))
        summary = tf.compat.v1.Summary()
        for name, number in numbers.items():
            if name != "timestep" and math.isfinite(number):
                summary.value.add(tag=name, simple_value=number)
        self._event(step=self._last, summary=summary)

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
