"""A comparison's table as plain text, Markdown, CSV and LaTeX. Labels stay text in each."""

import dataclasses
import math
import re
import statistics
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hookrl._experiments.estimates import Interval, mean_interval
from hookrl.core.base.text import format_return
from hookrl.core.storage.metrics_file import heading, lines

INTERVALS = (
    "In brackets are 95% intervals over the runs: by Student's t for a task's mean, and by a "
    "stratified bootstrap across tasks."
)
_IQM, _IMPROVEMENT = "interquartile mean", "probability of improvement"
_IN_MARKDOWN = re.compile(r"[\\`*\[\]<>|#$~&!{}]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_IN_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "′": "'",
}


@dataclasses.dataclass(frozen=True)
class Variant:
    label: str
    runs: int
    iqm: float
    interval: Interval
    improvement: float | None
    improvement_interval: Interval | None
    scores: dict[str, list[float]]
    seeds: dict[str, list[int]]


class _Entry(NamedTuple):
    """One cell. `task` is empty for a statistic across tasks."""

    statistic: str
    task: str
    runs: int
    value: float
    interval: Interval

    def __str__(self) -> str:
        def text(number: float) -> str:
            return format_return(number, self.value) if self.task else f"{number:.2f}"

        low, high = self.interval
        return text(self.value) + ("" if math.isnan(low) else f" [{text(low)}, {text(high)}]")


def _entries(variant: Variant) -> Iterator[_Entry]:
    for task, scores in variant.scores.items():
        yield _Entry("mean", task, len(scores), statistics.fmean(scores), mean_interval(scores))
    yield _Entry(_IQM, "", variant.runs, variant.iqm, variant.interval)
    if variant.improvement is not None and variant.improvement_interval:
        chance, interval = variant.improvement, variant.improvement_interval
        yield _Entry(_IMPROVEMENT, "", variant.runs, chance, interval)


def _grid(variants: Sequence[Variant]) -> tuple[list[list[str]], int]:
    """A column for each variant, and the number of rows above those that sum up the tasks."""
    columns = [{x[:2]: str(x) for x in _entries(variant)} for variant in variants]
    keys = sorted(dict.fromkeys(key for own in columns for key in own), key=lambda x: not x[1])
    rows = [["task", *(variant.label for variant in variants)]]
    rows += [[key[1] or key[0], *(own.get(key, "") for own in columns)] for key in keys]
    rows.append(["runs", *(str(variant.runs) for variant in variants)])
    above = 1 + sum(bool(task) for _, task in keys)
    return [list(map(_in_one_line, row)) for row in rows], above


def _in_one_line(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text)


def plain(variants: Sequence[Variant], notes: Sequence[str]) -> str:
    rows, _ = _grid(variants)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*table, "", textwrap.fill(_in_one_line(" ".join(notes)), 100)])


def markdown(variants: Sequence[Variant], notes: Sequence[str]) -> str:
    def text(given: str) -> str:
        return _IN_MARKDOWN.sub(r"\\\g<0>", given)

    (head, *rows), _ = _grid(variants)
    cells = [list(map(text, head)), ["---", *["--:"] * len(variants)]]
    cells += [[text(name), *numbers] for name, *numbers in rows]
    table = "".join(f"| {' | '.join(row)} |\n" for row in cells)
    return f"{table}\n{text(_in_one_line(' '.join(notes)))}\n"


def csv(variants: Sequence[Variant], notes: Sequence[str]) -> str:
    """A row for each cell, with its numbers in full, and the note that says what they are."""
    rows: list[list[object]] = [
        ["variant", "task", "statistic", "runs", "value", "low", "high", "note"]
    ]
    for variant in variants:
        for statistic, task, runs, value, interval in _entries(variant):
            ends = ["" if math.isnan(end) else float(end) for end in interval]
            note = notes[0] if task else notes[1] if statistic == _IQM else ""
            rows.append(
                [heading(variant.label), heading(task), statistic, runs, value, *ends, note]
            )
    return lines(rows).decode()


def latex(variants: Sequence[Variant], notes: Sequence[str]) -> str:
    """A `table` that needs no package."""

    def text(given: str) -> str:
        return given.translate(str.maketrans(_IN_LATEX))

    (head, *rows), above = _grid(variants)
    cells = [list(map(text, head))]
    cells += [[text(name), *(x.replace("-", "$-$") for x in numbers)] for name, *numbers in rows]
    body = [f"{' & '.join(row)} \\\\" for row in cells]
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering",
            rf"\begin{{tabular}}{{l{'r' * len(variants)}}}",
            *(r"\hline", body[0], r"\hline", *body[1:above], r"\hline", *body[above:], r"\hline"),
            r"\end{tabular}",
            rf"\caption{{{text(_in_one_line(' '.join(notes)))}}}",
            "\\end{table}\n",
        ]
    )
