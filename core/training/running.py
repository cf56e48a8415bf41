"""Takes a policy's session from report to report, with evaluations and checkpoints between."""

import contextlib
import dataclasses
import math
import statistics
import time
from typing import Any

from hookrl.core.base.errors import CheckpointError
from hookrl.core.ops.losses import warn_if_infinite_kl_divergence
from hookrl.core.policy.policy import Policy
from hookrl.core.training.evaluation import play
from hookrl.core.training.interrupts import Interrupts
from hookrl.core.training.progress import Progress
from hookrl.core.training.run_folder import Plan, RunFolder
from hookrl.core.training.session import Session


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


class Running:
    """One call of `train` or `resume`, on a session that is open."""

    def __init__(self, policy: Policy, plan: Plan, eval_env: Any, progress: bool) -> None:
        self._policy, self._plan, self._eval_env = policy, plan, eval_env
        self._session: Session = policy._training
        self._first = policy.global_timestep
        self._progress = Progress(self._first, plan.until, progress)
        self._interrupts = Interrupts()
        self._folder: RunFolder | None = None
        self._metrics: list[dict[str, Any]] = []
        self._seconds = 0.0

    def run(self, folder: contextlib.AbstractContextManager[RunFolder | None]) -> TrainResult:
        policy, driver = self._policy, self._session.driver
        policy._stop_requested = False
        with self._interrupts, contextlib.closing(self._progress):
            self._session.feed.prepare(self._interrupts.pending)
            with folder as self._folder:
                self._progress.say(f"execution: {driver.mode} ({driver.reason})")
                self._session.is_running = True
                try:
                    self._until_done()
                except CheckpointError:
                    raise
                except Exception:
                    with contextlib.suppress(CheckpointError):
                        self._save()
                    raise
                finally:
                    self._session.is_running = False
                self._save()
                if self._folder is not None:
                    self._progress.say(
                        f"saved step {policy.global_timestep:,} in {self._folder.path}"
                    )
        compile_seconds, driver.compile_seconds = driver.compile_seconds, 0.0
        steps = policy.global_timestep - self._first
        return TrainResult(
            policy, self._metrics, steps, self._seconds, compile_seconds, driver.mode, driver.reason
        )

    def _save(self) -> None:
        if self._folder is not None:
            self._folder.save()

    def _until_done(self) -> None:
        policy, plan, hooks = self._policy, self._plan, self._policy._engine.hooks
        hooks.call("on_train_start")
        between = self._folder.save_if_due if self._folder else lambda: None
        while not (policy._stop_requested or self._interrupts.pending()):
            before = policy.global_timestep
            if before >= plan.until and self._session.loop.between_steps:
                break
            periods = [period for period in (plan.report_every, plan.eval_every) if period]
            until = min(plan.until, *((before // period + 1) * period for period in periods))
            started = time.perf_counter()
            episodes = self._session.advance(until, self._interrupts.pending, between)
            elapsed = time.perf_counter() - started
            self._seconds += elapsed
            metrics = self._report(before, elapsed)
            for episode in episodes if hooks.implementations("on_episode_end") else ():
                hooks.call("on_episode_end", episode=episode)
            hooks.call("on_train_result", result=metrics)
            if self._folder is not None:
                self._folder.logs.add(metrics)
            self._progress.update(metrics)
        hooks.call("on_train_end", result=self._metrics[-1] if self._metrics else {})

    def _report(self, before: int, elapsed: float) -> dict[str, Any]:
        policy, session, timestep = self._policy, self._session, self._policy.global_timestep
        recent = session.recent or [(math.nan, math.nan)]
        stats = session.loop.stats.take()
        if math.isinf(stats.get("kl", 0.0)):
            warn_if_infinite_kl_divergence(stats["kl"])
        metrics = {
            "timestep": timestep,
            "episodes": session.episode_count,
            "episode_return_mean": statistics.fmean(total for total, _ in recent),
            "episode_len_mean": statistics.fmean(length for _, length in recent),
            "eval_return_mean": self._evaluate(before, timestep),
            "steps_per_second": (timestep - before) / elapsed,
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
