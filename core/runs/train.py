"""`train`: checks its arguments, and takes a session from report to report."""

import contextlib
import dataclasses
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hookrl.core.base.errors import CheckpointError, ConfigError
from hookrl.core.base.interrupts import Interrupts, may_hang
from hookrl.core.base.redacting import HIDDEN, hidden_keys
from hookrl.core.config.options import dotted
from hookrl.core.config.values import coerce, whole_number
from hookrl.core.datasets.files import is_dataset, open_dataset
from hookrl.core.envs.env_worker import reusing_processes
from hookrl.core.loop.group import Group
from hookrl.core.policy.policy import Policy
from hookrl.core.runs import reports
from hookrl.core.runs.evaluate import EvalResult, summary_of
from hookrl.core.runs.plans import Plan
from hookrl.core.runs.play import MAX_EPISODE_STEPS, RUNNING_SEED, EndlessEpisodeError, play
from hookrl.core.runs.reports import Progress
from hookrl.core.runs.run_folder import RunFolder
from hookrl.core.runs.scores import mean_of_known
from hookrl.core.runs.session import Session, open_session, refuse_busy, slot_of
from hookrl.core.runs.spent_rates import refuse_spent_rates, warn_of_spent_rates
from hookrl.core.storage import run_layout
from hookrl.core.teams.roster import Roster
from hookrl.core.teams.team import Team, roster_of
from hookrl.core.xla.host import keeping_memory

_REPORTS, _LONGEST_REPORT, _EVALUATIONS = 50, 10_000, 10
# What an environment has not shown in this many steps, or in a whole `train`, it will hardly show.
_STEPS_BEFORE_DOUBTS = 10_000
# Once an episode has proved endless, later evaluations are given up after this many steps.
_SHORT_PATIENCE = 30_000


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """What one call of `train` or `resume` did.

    Attributes:
        policy: the policy or the team that was trained.
        metrics: a dict for each report, with the columns of `metrics.csv`.
        steps: the steps that it took.
        seconds: the time of those steps, without evaluations and without fused compilation.
        compile_seconds: the time to compile a fused program or start runners; 0 once done.
        execution: the mode that ran.
        execution_reason: why that one.
    """

    policy: Any = dataclasses.field(repr=False)
    metrics: list[dict[str, Any]] = dataclasses.field(repr=False)
    steps: int
    seconds: float
    compile_seconds: float
    execution: str
    execution_reason: str


def train(
    policy: Policy | Team,
    env: Any,
    steps: int,
    *,
    demonstrations: Any = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = False,
    report_every: int | None = None,
    eval_env: Any = None,
    eval_every: int | None = None,
    eval_episodes: int = 5,
    eval_max_episode_steps: int | None = None,
    checkpoint_seconds: float | None = None,
    info_keys: Sequence[str] = (),
) -> TrainResult:
    """Train for `steps` more environment steps, rounded up to a whole step of all copies.

    A second call goes on from the first; with the same id or factory, in the same episodes.
    Ctrl-C raises `KeyboardInterrupt` at a point from which the policy can be saved or trained on.

    Args:
        policy: the policy or the team to train. All agents share a policy that is given alone.
        env: an id, an `Env`, a `VectorEnv`, a `TensorEnv`, a PettingZoo environment, or a function
            that makes one. Or a dataset: a dict of arrays, a data frame, a `MinariDataset`, the
            path of an `.npz`, CSV or Parquet file or of a Minari folder, or what `read_dataset`
            gives.
        steps: how many steps, each of which is one turn if agents take turns. On a dataset, how
            many updates.
        demonstrations: a dataset, from which the share `demonstration_fraction` of each replayed
            batch comes. Default: the one that the policy has last been given, here or as `env`.
            `False` drops that.
        out: a run folder for metrics and checkpoints: a new one, or this policy's own.
        progress: whether to print the execution mode and the progress.
        report_every: steps between reports, at which the `on_*` hooks run. Default: a fiftieth of
            `steps`, and at most 10,000.
        eval_env: where to evaluate. Default: new copies of `env`, if that is an id or a factory.
        eval_every: steps between evaluations, or 0 for none. Default: a tenth of `steps` if there
            is an `out` or an `eval_env`.
        eval_episodes: episodes in each evaluation. They are the same in all, and in every run.
        eval_max_episode_steps: `evaluate`'s `max_episode_steps`, for those episodes.
        checkpoint_seconds: seconds between checkpoints. Default: 60, or more if they are slow.
        info_keys: keys of `info` whose value at an episode's last step is logged, as
            `episode_<key>_mean` and `eval_<key>_mean`. `is_success` is logged without asking.
    """
    roster = roster_of(policy)
    steps = whole_number(steps, "steps", 0)
    if report_every is None:
        report_every = max(1, min(math.ceil(steps / _REPORTS), _LONGEST_REPORT))
    checkpoint_seconds = coerce(checkpoint_seconds, float | None, "checkpoint_seconds")
    if checkpoint_seconds is not None and (out is None or checkpoint_seconds < 0):
        raise ConfigError("checkpoint_seconds must be at least 0, and needs a run folder (out).")
    if eval_max_episode_steps is not None:
        eval_max_episode_steps = whole_number(eval_max_episode_steps, "eval_max_episode_steps", 1)
    info_keys = coerce(info_keys, tuple[str, ...], "info_keys")
    if taken := {"return", "len"}.intersection(info_keys):
        raise ConfigError(f"info_keys has {taken.pop()!r}, whose metric is one of hookrl's own.")
    if out is not None and slot_of(roster).checkpoint_id is None:
        run_layout.refuse_used(Path(out))
    refuse_missing_secrets(roster)
    dataset = open_dataset(env) if is_dataset(env) else None
    if demonstrations is not None and demonstrations is not False:
        demonstrations = _open_demonstrations(roster, demonstrations, dataset)
    refuse_busy(roster)
    if slot_of(roster).is_new:
        for name in roster.trained:
            counters = roster.parts[name].counters
            counters.planned.assign(int(counters.timestep) + steps)
    session, slot_of(roster).is_new = open_session(roster, dataset or env, demonstrations), False
    refuse_spent_rates(roster, session, session.timestep + steps)
    if eval_every is None:
        wanted = eval_env is not None or (out is not None and session.makes_copies)
        eval_every = math.ceil(steps / _EVALUATIONS) if wanted else 0
    elif eval_every and eval_env is None and not session.makes_copies:
        raise ConfigError("eval_every needs an eval_env, or an id or a factory to make copies of.")
    if info_keys and dataset and not eval_every:
        raise ConfigError("On a dataset, info_keys needs evaluations: give an eval_env.")
    plan = Plan(
        session.timestep + steps,
        whole_number(report_every, "report_every", 1),
        whole_number(eval_every, "eval_every", 0),
        whole_number(eval_episodes, "eval_episodes", 1),
        checkpoint_seconds,
        env=None,
        dataset=dataset.record() if dataset else None,
        info_keys=tuple(info_keys),
        eval_max_episode_steps=eval_max_episode_steps,
        since=session.timestep,
        demonstrations=session.logged.fingerprint if session.logged else None,
    )
    folder: Any = contextlib.nullcontext()
    if out is not None:
        plan = plan.in_environments(env, eval_env, session.example_env)
        folder = RunFolder.opened(Path(out), roster, session, plan)
    eval_env = env if eval_env is None else eval_env
    return TrainCall(policy, session, plan, eval_env, progress).run(folder)


def _open_demonstrations(roster: Roster, given: Any, dataset: Any) -> Any:
    if dataset is not None:
        raise ConfigError("demonstrations go beside an environment. Join two datasets into one.")
    configs = [roster.parts[name].config for name in roster.trained]
    if all(config.get("demonstration_fraction") == 0 for config in configs):
        key = "demonstration_fraction"
        raise ConfigError(f"{key} is 0, so the demonstrations would never be used.", key)
    return open_dataset(given)


def refuse_missing_secrets(roster: Roster) -> None:
    """A config that was stored, in a checkpoint or in a study's `best.yaml`, has none."""
    for policy in roster.policies.values():
        for key in hidden_keys(dotted(policy.config.to_dict())):
            raise ConfigError(
                f"{key} has a secret, which is never stored. Pass the key again, with the secret "
                f"in place of {HIDDEN}: --set {key}=..., or config= in Python.",
                key,
            )


class TrainCall:
    """One call of `train` or `resume`, on a session that is open."""

    def __init__(
        self, policy: Policy | Team, session: Session, plan: Plan, eval_env: Any, progress: bool
    ) -> None:
        self._policy, self._plan, self._eval_env = policy, plan, eval_env
        self._session, self._roster = session, roster_of(policy)
        self._members = {name: self._roster.parts[name] for name in session.groups}
        self._learners = {n: x for n, x in session.groups.items() if isinstance(x, Group)}
        self._warn_once = next(iter(self._members.values())).warn_once
        self._first = session.timestep
        self._progress = Progress(self._first, plan.until, progress)
        self._interrupts = Interrupts(self._last_saved)
        self._should_stop: Callable[[], bool] = self._interrupts.pending
        self._folder: RunFolder | None = None
        self._metrics: list[dict[str, Any]] = []
        self._seconds = 0.0
        self._patience = MAX_EPISODE_STEPS

    @property
    def _stop_requested(self) -> bool:
        return any(each.activity.stop_requested for each in self._members.values())

    def run(
        self,
        folder: contextlib.AbstractContextManager[RunFolder | None],
        may_owe_report: bool = False,
    ) -> TrainResult:
        """`may_owe_report` says that a report was due at the checkpoint that this starts from."""
        session, program = self._session, self._session.program
        session.info_means.watch(self._plan.info_keys)
        for each in self._members.values():
            each.activity.stop_requested = False
        self._warn_of_spent_rates()
        session.loop.clock.begin_call(self._plan.since, self._plan.until)
        for name in self._learners if self._plan.until > self._first else ():
            self._members[name].networks.units.wait_for_data()
        with self._interrupts, contextlib.closing(self._progress), self._roster.training():
            session.feed.prepare(self._should_stop)
            with folder as self._folder, reusing_processes(), keeping_memory():
                self._progress.say(f"execution: {program.mode} ({program.reason})")
                self._train_and_save(may_owe_report)
        compile_seconds, program.compile_seconds = program.compile_seconds, 0.0
        steps = session.timestep - self._first
        self._warn_of_doubts()
        if steps and not self._stop_requested:
            self._warn_of_no_update()
        return TrainResult(
            self._policy,
            self._metrics,
            steps,
            self._seconds,
            compile_seconds,
            program.mode,
            program.reason,
        )

    def _train_and_save(self, may_owe_report: bool) -> None:
        self._session.is_running = True
        try:
            self._until_done(may_owe_report)
        except CheckpointError:
            raise
        except BaseException:
            if not self._interrupts.was_forced:
                with contextlib.suppress(CheckpointError):
                    self._save()
            raise
        finally:
            self._session.is_running = False
        self._save()
        if self._folder is not None:
            self._progress.say(f"saved step {self._session.timestep:,} in {self._folder.path}")

    def _save(self) -> None:
        if self._folder is not None:
            self._folder.save()

    def _last_saved(self) -> str:
        if self._folder is None:
            return "No checkpoint was written."
        return self._folder.last_saved()

    @may_hang("A hook", patience=20.0)  # It may be saving something of its own.
    def _call(self, hook: str, only: str | None = None, **arguments: Any) -> None:
        """Call a hook of each policy, or of one."""
        for name in self._members if only is None else [only]:
            hooks = self._members[name].hooks
            if hooks.is_used(hook):
                hooks.call(hook, envs=self._session.feed.training_envs(), **arguments)

    def _until_done(self, may_owe_report: bool) -> None:
        plan, session = self._plan, self._session
        self._call("on_train_start")
        between = self._folder.save_if_due if self._folder else lambda: None
        if may_owe_report and self._folder and self._folder.logs.last < self._first:
            self._advance(self._first, self._first - session.copies, between)
        while not (self._stop_requested or self._should_stop()):
            before = session.timestep
            if before >= plan.until and session.loop.between_steps:
                break
            periods = [period for period in (plan.report_every, plan.eval_every) if period]
            until = min(plan.until, *((before // period + 1) * period for period in periods))
            self._advance(until, before, between)
            if session.timestep < plan.until:
                between()
            if session.timestep - self._first >= _STEPS_BEFORE_DOUBTS:
                self._warn_of_doubts()
        self._call("on_train_end", result=self._metrics[-1] if self._metrics else {})

    def _advance(self, until: int, before: int, between: Callable[[], None]) -> None:
        """Train up to a timestep, and report on the steps since `before`."""
        session, started = self._session, time.perf_counter()
        episodes = session.advance(until, self._should_stop, between)
        elapsed, timestep = time.perf_counter() - started, session.timestep
        self._seconds += elapsed
        taken = timestep - max(before, self._first)
        rate = taken / elapsed if taken else math.nan
        period = self._plan.eval_every
        is_due = period and (timestep // period > before // period or timestep >= self._plan.until)
        evaluation = self._evaluate() if is_due and not self._interrupts.pending() else None
        # A signal has cut it short, so it is left to whoever resumes the run.
        is_owed = is_due and evaluation is None and self._interrupts.pending()
        metrics = reports.report(session, self._roster, rate, evaluation)
        self._metrics.append(metrics)
        for name, own in episodes.items():
            if self._members[name].hooks.implementations("on_episode_end"):
                for episode in own:
                    self._call("on_episode_end", name, episode=episode)
        if evaluation is not None:
            self._call("on_evaluation", result=evaluation)
        self._call("on_train_result", result=metrics)
        metrics.update({name: _plain(value) for name, value in metrics.items()})
        if metrics.get("timestep") != timestep:
            self._warn_once("on_train_result cannot change the metric timestep.")
            metrics["timestep"] = timestep
        if self._folder is not None and not is_owed:
            self._folder.logs.add(metrics)
        self._progress.update(metrics)
        # How many steps agents take is not known before they have taken some.
        self._warn_of_spent_rates()

    def _warn_of_spent_rates(self) -> None:
        warn_of_spent_rates(self._roster, self._session, self._plan.until)

    def _warn_of_no_update(self) -> None:
        for name, group in self._learners.items():
            if name not in self._session.updated:
                who = name if self._roster.is_team else None
                reports.warn_of_no_update(self._members[name], group, who)

    def _warn_of_doubts(self) -> None:
        if self._session.timestep > self._first:
            doubts = self._session.feed.doubts() | self._session.info_means.doubts()
            for topic, doubt in doubts.items():
                self._warn_once(doubt, topic)

    def _evaluate(self) -> EvalResult | None:
        try:
            played = play(
                self._roster,
                self._eval_env,
                self._plan.eval_episodes,
                seed=RUNNING_SEED,
                is_repeated=True,
                limit=self._plan.eval_max_episode_steps,
                patience=self._patience,
                should_stop=self._interrupts.pending,
            )
        except EndlessEpisodeError as error:  # An early policy may well walk in circles.
            self._warn_once(f"{error} Training goes on, and such evaluations are left out.", "end")
            played, self._patience = [], min(self._patience, _SHORT_PATIENCE)
        if not played:
            return None
        result = summary_of(played)
        if self._folder is not None:
            self._folder.note_evaluation(self._learners_return(result))
        return result

    def _learners_return(self, result: EvalResult) -> float:
        """What a frozen opponent wins says nothing for the team."""
        returns = result.agent_returns
        own = [returns[x] for x in returns if self._roster.mapping(x) in self._learners]
        return mean_of_known(own) if own else statistics.fmean(result.returns)


def _plain(value: Any) -> Any:
    """One number of NumPy or TensorFlow as a Python one. Anything else stays as it is."""
    if hasattr(value, "__array__") and (array := np.asarray(value)).size == 1:
        return array.item() if array.dtype.kind in "biuf" else value
    return value
