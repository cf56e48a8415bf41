"""Takes a policy's session from report to report, with evaluations and checkpoints between."""

import contextlib
import dataclasses
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from hookrl.core.base.errors import CheckpointError
from hookrl.core.base.hanging import may_hang
from hookrl.core.config.schedules import zero_from
from hookrl.core.ops.losses import warn_if_infinite_kl_divergence
from hookrl.core.policy.policy import Policy, internals_of
from hookrl.core.runs.interrupts import Interrupts
from hookrl.core.runs.plans import Plan
from hookrl.core.runs.player import play
from hookrl.core.runs.progress import Progress
from hookrl.core.runs.run_folder import RunFolder
from hookrl.core.runs.session import Session

# What an environment has not shown in this many steps, or in a whole `train`, it will hardly show.
_STEPS_BEFORE_DOUBTS = 10_000


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """What one call of `train` or `resume` did.

    Attributes:
        policy: the policy that was trained.
        metrics: a dict for each report, with the columns of `metrics.csv`.
        steps: the steps that it took.
        seconds: the time of those steps, without evaluations and without fused compilation.
        compile_seconds: the time to compile a fused program or start runners; 0 once done.
        execution: the mode that ran.
        execution_reason: why that one.
    """

    policy: Policy = dataclasses.field(repr=False)
    metrics: list[dict[str, Any]] = dataclasses.field(repr=False)
    steps: int
    seconds: float
    compile_seconds: float
    execution: str
    execution_reason: str


class TrainCall:
    """One call of `train` or `resume`, on a session that is open."""

    def __init__(
        self, policy: Policy, session: Session, plan: Plan, eval_env: Any, progress: bool
    ) -> None:
        self._policy, self._plan, self._eval_env = policy, plan, eval_env
        self._session, self._group = session, session.group
        internals = internals_of(policy)
        self._hooks, self._warn_once = internals.agent.hooks, internals.agent.warn_once
        self._acting, self._activity = internals.acting, internals.activity
        self._first = policy.global_timestep
        self._progress = Progress(self._first, plan.until, progress)
        self._interrupts = Interrupts(self._last_saved)
        self._folder: RunFolder | None = None
        self._metrics: list[dict[str, Any]] = []
        self._seconds = 0.0

    def run(
        self,
        folder: contextlib.AbstractContextManager[RunFolder | None],
        may_owe_report: bool = False,
    ) -> TrainResult:
        """`may_owe_report` says that a report was due at the checkpoint that this starts from."""
        policy, program = self._policy, self._session.program
        self._activity.stop_requested = False
        self._warn_of_zero_rate()
        with self._interrupts, contextlib.closing(self._progress), self._acting.uncounted():
            self._session.feed.prepare(self._interrupts.pending)
            with folder as self._folder:
                self._progress.say(f"execution: {program.mode} ({program.reason})")
                self._train_and_save(may_owe_report)
        compile_seconds, program.compile_seconds = program.compile_seconds, 0.0
        steps = policy.global_timestep - self._first
        self._warn_of_doubts()
        if steps and not (self._session.has_updated or self._activity.stop_requested):
            self._warn_of_no_update()
        return TrainResult(
            policy,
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
            self._progress.say(
                f"saved step {self._policy.global_timestep:,} in {self._folder.path}"
            )

    def _save(self) -> None:
        if self._folder is not None:
            self._folder.save()

    def _last_saved(self) -> str:
        if self._folder is None:
            return "No checkpoint was written."
        return self._folder.last_saved()

    @may_hang("A hook", patience=20.0)  # It may be saving something of its own.
    def _call(self, hook: str, **arguments: Any) -> None:
        self._hooks.call(hook, envs=self._session.feed.training_envs(), **arguments)

    def _until_done(self, may_owe_report: bool) -> None:
        policy, plan, session = self._policy, self._plan, self._session
        self._call("on_train_start")
        between = self._folder.save_if_due if self._folder else lambda: None
        if may_owe_report and self._folder and self._folder.logs.last < self._first:
            self._advance(self._first, self._first - self._group.num_lanes, between)
        while not (self._activity.stop_requested or self._interrupts.pending()):
            before = policy.global_timestep
            if before >= plan.until and session.loop.between_steps:
                break
            periods = [period for period in (plan.report_every, plan.eval_every) if period]
            until = min(plan.until, *((before // period + 1) * period for period in periods))
            self._advance(until, before, between)
            if policy.global_timestep < plan.until:
                between()
            if policy.global_timestep - self._first >= _STEPS_BEFORE_DOUBTS:
                self._warn_of_doubts()
        self._call("on_train_end", result=self._metrics[-1] if self._metrics else {})

    def _advance(self, until: int, before: int, between: Callable[[], None]) -> None:
        """Train up to a timestep, and report on the steps since `before`."""
        started = time.perf_counter()
        episodes = self._session.advance(until, self._interrupts.pending, between)
        elapsed = time.perf_counter() - started
        self._seconds += elapsed
        metrics = self._report(before, elapsed)
        timestep = metrics["timestep"]
        if self._hooks.implementations("on_episode_end"):
            for episode in episodes:
                self._call("on_episode_end", episode=episode)
        self._call("on_train_result", result=metrics)
        metrics.update({name: _plain(value) for name, value in metrics.items()})
        if metrics.get("timestep") != timestep:
            self._warn_once("on_train_result cannot change the metric timestep.")
            metrics["timestep"] = timestep
        if self._folder is not None:
            self._folder.logs.add(metrics)
        self._progress.update(metrics)

    def _warn_of_doubts(self) -> None:
        if self._policy.global_timestep > self._first:
            for topic, doubt in self._session.feed.doubts().items():
                self._warn_once(doubt, topic)

    def _warn_of_zero_rate(self) -> None:
        schedule, until = self._policy.config.lr_schedule, self._plan.until
        start = None if schedule is None else zero_from(schedule)
        if start is not None and until > max(start, self._first):
            idle = until - max(start, self._first)
            self._warn_once(
                f"lr_schedule is 0 from step {start:,} on, so {idle:,} of the steps up to "
                f"{until:,} will train at a learning rate of 0. Start a run whose schedule is as "
                "long as its steps, or one with a constant lr.",
                topic="lr_schedule",
            )

    def _warn_of_no_update(self) -> None:
        experience = self._group.experience
        iteration = max(1, experience.fragment_length * self._group.num_lanes)
        needed = (experience.source.learning_starts // iteration + 1) * iteration
        self._warn_once(
            f"There has been no update yet, so training has changed no weight. The first comes "
            f"after {needed:,} steps. Train for longer, or lower num_envs, rollout_fragment_length "
            "or any num_steps_sampled_before_learning_starts.",
            topic="no update",
        )

    def _report(self, before: int, elapsed: float) -> dict[str, Any]:
        policy, session, timestep = self._policy, self._session, self._policy.global_timestep
        taken = timestep - max(before, self._first)
        recent = session.recent or [(math.nan, math.nan)]
        stats = self._group.stats.take()
        if math.isinf(stats.get("kl", 0.0)):
            warn_if_infinite_kl_divergence(stats["kl"])
        metrics = {
            "timestep": timestep,
            "episodes": session.episode_count,
            "episode_return_mean": statistics.fmean(total for total, _ in recent),
            "episode_len_mean": statistics.fmean(length for _, length in recent),
            "eval_return_mean": self._evaluate(before, timestep),
            "steps_per_second": taken / elapsed if taken else math.nan,
            "num_grad_updates": policy.num_grad_updates,
        }
        metrics |= {name: value for name, value in stats.items() if name not in metrics}
        self._metrics.append(metrics)
        return metrics

    def _evaluate(self, before: int, timestep: int) -> float:
        period = self._plan.eval_every
        due = period and (timestep // period > before // period or timestep >= self._plan.until)
        if not due or self._interrupts.pending():
            return math.nan
        episodes, pending = self._plan.eval_episodes, self._interrupts.pending
        if not (played := play(self._policy, self._eval_env, episodes, should_stop=pending)):
            return math.nan
        mean = statistics.fmean(episode.total for episode in played)
        if self._folder is not None:
            self._folder.note_evaluation(mean)
        return mean


def _plain(value: Any) -> Any:
    """One number of NumPy or TensorFlow as a Python one. Anything else stays as it is."""
    if hasattr(value, "__array__") and (array := np.asarray(value)).size == 1:
        return array.item() if array.dtype.kind in "biuf" else value
    return value
