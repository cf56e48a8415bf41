"""The one way of making many runs: each is trained or resumed in a worker, and then scored."""

import contextlib
import dataclasses
import functools
import gc
import importlib
import json
import math
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import tqdm

import hookrl
from hookrl._experiments.workers import KILLED, Failure, Workers, failure_of
from hookrl.core.base.errors import CheckpointError
from hookrl.core.base.redacting import hidden_keys, without_secrets
from hookrl.core.base.startup import import_tensorflow
from hookrl.core.base.text import format_return, parse_number
from hookrl.core.config.options import dotted
from hookrl.core.storage.archive import write_json, writing
from hookrl.core.storage.metrics_file import read_metrics
from hookrl.core.storage.run_layout import is_run

RESULT_FILE = "result.json"
# A trained policy is compared with others by this many episodes.
FINAL_EPISODES = 20
# The `key` of a failure that any other seed would have too.
_IN_SETTINGS = "settings"
# In a worker: the policy of its last run, by that run's kind and command.
_last: dict[tuple[str, str], Any] = {}


class Setup(NamedTuple):
    """A new policy, and `train`'s other arguments. `env` is where the final one is scored."""

    policy: Any
    data: Any
    steps: int
    env: Any
    settings: Mapping[str, Any] = {}
    episodes: int = FINAL_EPISODES


def final_scores(policy: Any, setup: Setup) -> dict[str, Any]:
    """From episodes that are the same for every run, and that no run has been evaluated in."""
    from hookrl.core.runs.evaluate import last_infos, summary_of
    from hookrl.core.runs.play import FINAL_SEED, play
    from hookrl.core.runs.scores import InfoMeans
    from hookrl.core.teams.team import roster_of

    if setup.env is None:
        return {}
    limit, roster = setup.settings.get("eval_max_episode_steps"), roster_of(policy)
    played = play(roster, setup.env, setup.episodes, False, FINAL_SEED, limit, is_repeated=True)
    result, infos = summary_of(played), InfoMeans()
    infos.watch(setup.settings.get("info_keys", ()))
    means = {f"eval_{key}_mean": x for key, x in infos.of_episodes(last_infos(result)).items()}
    return {"eval_return_mean": result.mean_return, **means, "returns": result.returns}


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """Runs of one `kind` differ only in the seed that `set_up` is given."""

    kind: str
    seed: int
    folder: Path | None
    set_up: Callable[[int], Setup]
    score: Callable[[Any, Setup], dict[str, Any]] = final_scores

    def __str__(self) -> str:
        return f"{self.kind}, seed {self.seed}".removeprefix(", ")


def read_result(folder: Path | None) -> dict[str, Any] | None:
    """A finished run's last metrics, with its final scores laid over them."""
    if folder is None or not (path := folder / RESULT_FILE).exists():
        return None
    try:
        return {"timestep": 0} | json.loads(path.read_bytes())
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{path} is damaged. Delete it, and run its sweep again.") from error


def finish(run: Run, command: str = "") -> dict[str, Any] | Failure:
    """What a worker does with a run. The runs of one `command` may share a program."""
    with _alone_in(run.folder):
        if result := read_result(run.folder):
            return result
        _import_engine()
        try:
            setup = run.set_up(run.seed)
        except hookrl.HookRLError as error:
            return failure_of(error)._replace(key=_IN_SETTINGS)
        policy = _reused(setup.policy, (run.kind, command))
        if run.folder is not None and is_run(run.folder):
            trained = _resume(run.folder, setup)
        else:
            trained = hookrl.train(
                policy, setup.data, setup.steps, out=run.folder, **setup.settings
            )
        rows = trained.metrics or [
            {name: parse_number(text) for name, text in row.items()}
            for row in read_metrics(run.folder or Path())
        ]
        result = {
            str(k): x for row in rows[-1:] for k, x in row.items() if isinstance(x, int | float)
        }
        result |= run.score(trained.policy, setup)
        if run.folder is not None:
            write_json(run.folder / RESULT_FILE, result)
    if trained.policy is policy:
        _last[run.kind, command] = policy
    return result


@contextlib.contextmanager
def _alone_in(folder: Path | None) -> Iterator[None]:
    """The worker of a command that was killed may still be saving this run."""
    if folder is None:
        yield
        return
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A file system without locks.
            lock = filelock.FileLock(
                folder.with_name(f".{folder.name}-lock"), fallback_to_soft=False
            )
            stack.enter_context(lock)
        for draft in folder.parent.glob(f".{folder.name}.{'[0-9a-f]' * 8}"):
            shutil.rmtree(draft, ignore_errors=True)
        yield


def _reused(policy: Any, key: tuple[str, str]) -> Any:
    """The last run's policy, made into this one, if that saves compiling."""
    from hookrl.core.runs.reusing import start_over
    from hookrl.core.xla.programs import free_programs

    had_one, used = bool(_last), _last.pop(key, None)
    _last.clear()
    if used is not None and start_over(used, policy):
        return used
    del used
    if had_one:
        free_programs()
    return policy


def _resume(folder: Path, setup: Setup) -> Any:
    """The new policy has what a folder never holds: the code of hooks, and secrets."""
    from hookrl.core.teams.team import roster_of

    roster, config = roster_of(setup.policy), dict[str, Any]()
    for name, parts in roster.parts.items():
        keys = dotted(parts.config.to_dict(), f"{name}." if roster.is_team else "")
        config |= {key: keys[key] for key in hidden_keys(without_secrets(keys))}
    hooks: Any = {name: list(parts.extensions) for name, parts in roster.parts.items()}
    return hookrl.resume(
        folder,
        env=setup.data,
        eval_env=setup.settings.get("eval_env"),
        hooks=hooks if roster.is_team else next(iter(hooks.values())),
        config=config,
    )


@functools.cache
def _import_engine() -> None:
    """Python would look through all of TensorFlow's objects at each full collection."""
    gc.disable()
    try:
        import_tensorflow()
        importlib.import_module("hookrl.core.runs.resume")
        gc.freeze()
    finally:
        gc.enable()


def _check(run: Run) -> None:
    _import_engine()
    run.set_up(run.seed)


def run_all(
    runs: Sequence[Run], workers: Workers, shown: bool
) -> Iterator[tuple[Run, dict[str, Any] | Failure]]:
    """Each run with its result, the earlier ones first. A failure is named, and stops no other.

    A kind whose settings are wrong gives one failure for all its seeds.
    """
    left = []
    for run in runs:
        if result := read_result(run.folder):
            yield run, result
        else:
            left.append(run)
    with contextlib.closing(_Progress(len(runs), len(runs) - len(left), shown)) as progress:

        def note(run: Run, result: Any, is_for_kind: bool) -> tuple[Run, Any]:
            others = [each for each in left if each.kind == run.kind] if is_for_kind else []
            left[:] = [each for each in left if each not in others]
            progress.note(run, result, 1 + sum(each is not run for each in others))
            return run, result

        # A mistake in a late variant would otherwise show only after hours.
        firsts = list({run.kind: run for run in reversed(left)}.values())[::-1]
        for run, failure in workers.map(_check, firsts if len(firsts) > 1 else ()):
            if failure not in (None, KILLED) and not failure.trace:
                yield note(run, failure, True)
        task = functools.partial(finish, command=secrets.token_hex(8))
        waiting = iter(lambda: left.pop(0) if left else None, None)
        for run, result in workers.map(task, waiting, lambda: progress.show(workers, len(left))):
            yield note(run, result, getattr(result, "key", None) == _IN_SETTINGS)


class _Progress:
    """A bar in a terminal, and elsewhere a line whenever the counts change."""

    def __init__(self, total: int, done: int, shown: bool) -> None:
        self._done, self._failed, self._shown = done, 0, shown
        layout, is_off = "{percentage:3.0f}%|{bar:24}| {desc}", not (shown and sys.stdout.isatty())
        self._bar = tqdm.tqdm(
            total=total, initial=done, file=sys.stdout, bar_format=layout, disable=is_off
        )

    def note(self, run: Run, result: Any, count: int) -> None:
        self._bar.update(count)
        if isinstance(result, Failure):
            self._failed += count
            others = f", and so would {count - 1} more" if count > 1 else ""
            self._bar.write(
                f"{result.trace}error: {run} failed{others}: {result.cause}", sys.stderr
            )
            return
        self._done += 1
        if self._shown:
            mean = result.get("eval_return_mean", math.nan)
            self._say(
                f"{run}: {'done' if math.isnan(mean) else f'mean return {format_return(mean)}'}"
            )

    def show(self, workers: Workers, left: int) -> None:
        text = f"{self._done} done, {len(workers.running)} running, {left} left"
        text += f", {self._failed} failed" if self._failed else ""
        if not self._bar.disable:
            self._bar.set_description_str(
                f"{text}: {'; '.join(map(str, workers.running.values()))}"
            )
        elif self._shown:
            self._say(text)

    def _say(self, text: str) -> None:
        self._bar.write(text, sys.stdout)
        sys.stdout.flush()

    def close(self) -> None:
        self._bar.close()
