"""Shows how training goes: a bar on a terminal or in a notebook, and plain lines elsewhere."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import tqdm

from hookrl.core.base.numbers import format_return

_BAR = "{percentage:3.0f}%|{bar:24}| {desc}  {remaining} left"
_PLAIN_LINES = 10


class Progress:
    """Writes to the standard output as it is when this is made, or nothing if not `shown`."""

    def __init__(self, first: int, last: int, shown: bool) -> None:
        self._first, self._last, self._shown = first, last, shown
        self._stream = sys.stdout
        self._lines = 0
        self._bar: Any = None

    def say(self, text: str) -> None:
        if self._shown:
            self.close()
            print(text, file=self._stream, flush=True)

    def update(self, metrics: Mapping[str, Any]) -> None:
        if not self._shown:
            return
        total = max(1, self._last - self._first)
        done = min(total, metrics["timestep"] - self._first)
        text = self._describe(metrics)
        if self._stream.isatty() or _is_notebooks(self._stream):
            if self._bar is None:
                self._bar = tqdm.tqdm(
                    desc=text, total=total, initial=done, file=self._stream, bar_format=_BAR
                )
            self._bar.set_description_str(text, refresh=False)
            self._bar.update(done - self._bar.n)
        elif done * _PLAIN_LINES // total > self._lines:
            self._lines = done * _PLAIN_LINES // total
            self.say(text)

    def _describe(self, metrics: Mapping[str, Any]) -> str:
        parts = [f"{metrics['timestep']:,}/{self._last:,} steps"]
        if not math.isnan(metrics["episode_return_mean"]):
            parts.append(f"return {format_return(metrics['episode_return_mean'])}")
        else:
            if not math.isnan(metrics.get("loss", math.nan)):
                parts.append(f"loss {metrics['loss']:.4g}")
            if not math.isnan(metrics["eval_return_mean"]):
                parts.append(f"evaluation {format_return(metrics['eval_return_mean'])}")
        parts.append(f"{metrics['steps_per_second']:,.0f} steps/s")
        return "  ".join(parts)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _is_notebooks(stream: Any) -> bool:
    """A notebook is no terminal, and yet it redraws a line."""
    return type(stream).__module__.startswith("ipykernel")
