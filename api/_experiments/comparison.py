"""`compare`: from runs to scores by task, and to statistics across the tasks."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hookrl._experiments import estimates, tables
from hookrl._experiments.tables import Variant
from hookrl._plots import comparing
from hookrl._plots.runs import Run, group_runs, sources_of
from hookrl.core.base.errors import ConfigError, HookRLError, did_you_mean
from hookrl.core.config.values import coerce
from hookrl.core.storage.archive import atomic_file, writing

Runs = dict[str, dict[str, list[Run]]]
_EVALUATED, _TRAINING = "eval_return_mean", "episode_return_mean"
_TABLES = {".md": tables.markdown, ".csv": tables.csv, ".tex": tables.latex}
_PICTURES = (".png", ".svg", ".pdf")


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `compare` and `sweep` give. Printing it shows its table.

    Attributes:
        variants: one for each, in the order given. It has a `label`, its number of `runs`, its
            `scores` and `seeds` by task, its `iqm` with an `interval`, and its probability of
            `improvement` on the first, with an `improvement_interval`.
        references: by each task that all variants have, the scores that count as 0 and as 1.
        notes: sentences that say what a score is, how it is normalised, and what is left out.
    """

    variants: list[Variant]
    references: dict[str, tuple[float, float]]
    notes: list[str]
    _runs: Runs = dataclasses.field(repr=False, compare=False)
    _metric: str

    def __str__(self) -> str:
        return tables.plain(self.variants, self.notes)

    def _repr_markdown_(self) -> str:
        return tables.markdown(self.variants, self.notes)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        variants = [dataclasses.asdict(variant) for variant in self.variants]
        return {"variants": variants, "references": self.references, "notes": self.notes}

    def figure(self, kind: str = "all", x: str = "steps") -> Any:
        """A matplotlib figure of the `"curves"`, the `"intervals"`, the `"profiles"`, or `"all"`.

        The curves are drawn against `"steps"`, or against `"seconds"` of training.
        """
        for value, choices in ((kind, (*comparing.KINDS, "all")), (x, ("steps", "seconds"))):
            if value not in choices:
                raise ConfigError(f"A figure cannot be {value!r}.{did_you_mean(value, choices)}")
        samples = {each.label: _normalised(each.scores, self.references) for each in self.variants}
        kinds = comparing.KINDS if kind == "all" else (kind,)
        return comparing.draw(
            kinds, self.variants, samples, self._runs, self._metric, x == "seconds"
        )

    def save(self, path: str | os.PathLike[str], x: str = "steps") -> list[Path]:
        """Write the table as `.md`, `.csv` or `.tex`, or all figures as `.png`, `.svg` or `.pdf`.

        A path without an ending is a folder, which gets each table and each figure. Returns the
        paths of the files.
        """
        path = Path(path)
        files = {path: "all"}
        if path.is_dir() or not path.suffix:
            files = {path / f"table{suffix}": "" for suffix in _TABLES}
            files |= {path / f"{k}{s}": k for k in comparing.KINDS for s in (".png", ".pdf")}
        for file, kind in files.items():
            if (suffix := file.suffix.lower()) not in (*_TABLES, *_PICTURES):
                raise ConfigError(f"{file} must end in {', '.join([*_TABLES, *_PICTURES])}.")
            figure = self.figure(kind, x) if suffix in _PICTURES else None
            with writing(file):
                file.parent.mkdir(parents=True, exist_ok=True)
            with atomic_file(file) as stream:
                if figure is None:
                    text = _TABLES[suffix](self.variants, self.notes)
                    stream.write(text.encode(errors="backslashreplace"))
                else:
                    figure.savefig(stream, format=suffix[1:])
        return list(files)


def compare(
    folders: Any,
    *,
    references: Mapping[str, Sequence[float]] | None = None,
    metric: str | None = None,
    labels: Sequence[str] | None = None,
) -> Comparison:
    """Compare variants on some tasks. Runs that differ only in their seed are one variant.

    Args:
        folders: a sweep, a run or a folder of runs; or a list of those.
        references: by task, the scores that count as 0 and as 1, such as those of random actions
            and of an expert. Default: the lowest and the highest score of any run on that task.
        metric: a column of `metrics.csv`, whose last value is a run's score. Default: the mean
            return of the final policy.
        labels: a name for each of `folders`. Default: the algorithm, and what sets it apart.
    """
    sources, labels = sources_of(folders, labels)
    runs, notes = _finished(group_runs(sources, labels, by_length=True))
    every = [run for own in runs.values() for members in own.values() for run in members]
    metric, is_final, measure = _measure(every, metric)
    order = dict.fromkeys(label for own in runs.values() for label in own)
    scores = {
        label: {
            task: [_score(run, metric, is_final) for run in own[label]]
            for task, own in runs.items()
            if label in own
        }
        for label in order
    }
    shared = [task for task, own in runs.items() if own.keys() == order.keys()]
    if not shared:
        had = "; ".join(f"{label} has {', '.join(own)}" for label, own in scores.items())
        raise HookRLError(f"No task has finished runs of every variant: {had}.")
    if others := [task for task in runs if task not in shared]:
        notes.append(f"Not every variant has {', '.join(others)}, which the statistics leave out.")
    ranges, normalising = _ranges(scores, shared, references)
    first, variants = _normalised(next(iter(scores.values())), ranges), list[Variant]()
    for label, own in scores.items():
        samples = _normalised(own, ranges)
        both = [*samples, *first]
        variants.append(
            Variant(
                label,
                sum(map(len, own.values())),
                float(estimates.interquartile_mean(*samples)),
                estimates.bootstrap(estimates.interquartile_mean, samples),
                float(estimates.improvement(*both)) if variants else None,
                estimates.bootstrap(estimates.improvement, both) if variants else None,
                own,
                {task: [run.seed for run in runs[task][label]] for task in own},
            )
        )
    shown = metric if all(run.has(metric) for run in every) else _TRAINING
    return Comparison(
        variants, ranges, [measure, normalising, tables.INTERVALS, *notes], runs, shown
    )


def _finished(found: Runs) -> tuple[Runs, list[str]]:
    runs, unfinished = dict[str, Any](), []
    for task, own in found.items():
        for label, members in own.items():
            if done := [run for run in members if run.is_finished]:
                runs.setdefault(task, {})[label] = done
            unfinished += [
                f"{label} on {task}, seed {x.seed}" for x in members if not x.is_finished
            ]
    if not runs:
        raise HookRLError(f"No run has finished yet: {'; '.join(unfinished)}.")
    return runs, [f"Unfinished, and left out: {'; '.join(unfinished)}."] if unfinished else []


def _measure(runs: list[Run], metric: str | None) -> tuple[str, bool, str]:
    """The best that all runs have: its name, whether it is from final episodes, and a sentence."""
    name = metric or _EVALUATED
    results = [run.result or {} for run in runs]
    if name.startswith("eval_") and all(name in each and "returns" in each for each in results):
        counts = " or ".join(map(str, sorted({len(each["returns"]) for each in results})))
        what = metric or "mean return"
        return name, True, f"A run's score is its final policy's {what} in {counts} new episodes."
    if metric is None and not all(run.has(name) for run in runs):
        name = _TRAINING
    return name, False, f"A run's score is its last {name}."


def _score(run: Run, metric: str, is_final: bool) -> float:
    score = float(run.result[metric] if run.result and is_final else run.series(metric)[1][-1])
    if not math.isfinite(score):
        raise HookRLError(f"The {metric} of {run.name} is {score}, which cannot be compared.")
    return score


def _ranges(
    scores: Mapping[str, Any], shared: list[str], references: Any
) -> tuple[dict[str, tuple[float, float]], str]:
    if not references:
        seen = {task: [x for own in scores.values() for x in own[task]] for task in shared}
        note = "Scores are normalised by the range seen on each task, which is that of all runs."
        return {task: (min(own), max(own)) for task, own in seen.items()}, note
    # An id also stands for the task that has keywords or wrappers after it.
    given = {task: references.get(task, references.get(task.partition("(")[0])) for task in shared}
    for task in (task for task in shared if given[task] is None):
        raise ConfigError(
            f"There is no reference for {task}. Those given: {', '.join(references)}."
        )
    ranges = {x: coerce(given[x], tuple[float, float], f"The reference of {x}") for x in shared}
    for task in (task for task, (low, high) in ranges.items() if low == high):
        raise ConfigError(f"The two scores in the reference of {task} must differ.")
    listed = "; ".join(f"{task}, {low:g} and {high:g}" for task, (low, high) in ranges.items())
    return ranges, f"Scores are normalised by the references given for 0 and 1: {listed}."


def _normalised(scores: Mapping[str, list[float]], ranges: Mapping[str, Any]) -> list[Any]:
    """A task on which all runs are equal puts them in the middle."""
    return [
        (np.array(scores[task]) - low) / (high - low)
        if high != low
        else np.full(len(scores[task]), 0.5)
        for task, (low, high) in ranges.items()
    ]
