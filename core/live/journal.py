"""Files of the events since a checkpoint, which outlast a killed process."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from hookrl.core.base.errors import CheckpointError
from hookrl.core.storage.archive import writing

Event = list[Any]


class Journal:
    """One line of JSON for each event. Each checkpoint names the file that goes on from it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.number = folder / "journal", 0
        self._file: IO[bytes] | None = None

    def _files(self) -> list[tuple[int, Path]]:
        return sorted((int(x.stem), x) for x in self._folder.glob("*.jsonl") if x.stem.isdecimal())

    def add(self, event: Event) -> None:
        """Once this returns, the system has it. A failure leaves no part of it behind."""
        line = json.dumps(event).encode() + b"\n"
        with writing(self._folder):
            if self._file is None:
                self._folder.mkdir(exist_ok=True)
                self._file = (self._folder / f"{self.number:06}.jsonl").open("ab", buffering=0)
            size = self._file.tell()
            try:
                written = 0
                while written < len(line):
                    written += self._file.write(line[written:])
            except OSError:
                with contextlib.suppress(OSError):
                    self._file.seek(self._file.truncate(size))
                raise

    def turn(self) -> int:
        """Go on in a new file, and return its number."""
        self.close()
        self.number += 1
        return self.number

    def events_from(self, first: int) -> Iterator[Event]:
        """A last line that a kill has cut short was never answered."""
        self.number = max([first, *(number for number, _ in self._files())])
        for path in (path for number, path in self._files() if number >= first):
            with path.open("rb") as file:
                for row, line in enumerate(file, 1):
                    try:
                        yield from [json.loads(line)] if line.endswith(b"\n") else ()
                    except ValueError:
                        raise CheckpointError(
                            f"Line {row} of {path} is damaged. To go on without what follows, "
                            "delete that line and all after it."
                        ) from None

    def drop_before(self, first: float) -> None:
        with writing(self._folder):
            for path in (path for number, path in self._files() if number < first):
                path.unlink()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None
