"""Shows how training goes: a bar on a terminal, and plain lines elsewhere."""

import math
import shutil
import sys
from collections.abc import Mapping
from typing import Any

_BAR_WIDTH = 24
_PLAIN_LINES = 10


class Progress:
    """Writes to the standard output as it is when this is made, or nothing if not `shown`."""

    def __init__(self, first: int, last: int, shown: bool) -> None:
        self._first, self._last, self._shown = first, last, shown
        self._stream = sys.stdout
        self._lines = 0
        self._bar_is_open = False

    def say(self, text: str) -> None:
        if self._shown:
            self.close()
            print(text, file=self._stream, flush=True)

    def update(self, metrics: Mapping[str, Any]) -> None:
        share = min(1.0, (metrics["timestep"] - self._first) / max(1, self._last - self._first))
        mean = metrics["episode_return_mean"]
        text = f"{metrics['timestep']:,}/{self._last:,} steps"
        text += f"  loss {metrics['loss']:.4g}" if math.isnan(mean) else f"  return {mean:.1f}"
        if math.isnan(mean) and not math.isnan(metrics["eval_return_mean"]):
            text += f"  evaluation {metrics['eval_return_mean']:.1f}"
        text += f"  {metrics['steps_per_second']:,.0f} steps/s"
        if self._shown and self._stream.isatty():
            filled = round(share * _BAR_WIDTH)
            line = f"[{'#' * filled}{'.' * (_BAR_WIDTH - filled)}] {text}"
            width = shutil.get_terminal_size().columns - 1
            print(f"\r{line[:width]}\033[K", end="", file=self._stream, flush=True)
            self._bar_is_open = True
        elif int(share * _PLAIN_LINES) > self._lines:
            self._lines = int(share * _PLAIN_LINES)
            self.say(text.replace("  loss nan", ""))

    def close(self) -> None:
        if self._bar_is_open:
            print(file=self._stream)
            self._bar_is_open = False
