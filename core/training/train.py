"""`train`: runs a session from report to report."""

import dataclasses
import math
import statistics
import time
from typing import Any

from hookrl.core.base.coerce import whole_number
from hookrl.core.base.errors import HookRLError
from hookrl.core.ops.losses import warn_if_infinite_kl_divergence
from hookrl.core.policy.policy import Policy
from hookrl.core.training.interrupts import Interrupts
from hookrl.core.training.progress import Progress
from hookrl.core.training.session import Session, open_session

_REPORTS = 50


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """What one call of `train` did.

    Attributes:
        metrics: a dict for each report, with the columns of `metrics.csv`.
        steps: the steps that it took.
        seconds: the time of those steps, without reports and without fused compilation.
        compile_seconds: the time to trace and compile a fused program; 0 once that is done.
        execution: the mode that ran.
        execution_reason: why that one.
    """

    metrics: list[dict[str, Any]]
    steps: int
    seconds: float
    compile_seconds: float
    execution: str
    execution_reason: str


def train(
    policy: Policy,
    env: Any,
    steps: int,
    *,
    progress: bool = False,
    report_every: int | None = None,
) -> TrainResult:
    """Train for `steps` more environment steps, rounded up to a whole step of all copies.

    A second call goes on from the first; with the same id or factory, in the same episodes.
    Ctrl-C raises `KeyboardInterrupt` at a point from which the policy can be saved or trained on.

    Args:
        policy: the policy to train.
        env: an id, an `Env`, a `VectorEnv`, or a function that makes one.
        steps: how many steps.
        progress: whether to print the execution mode and the progress.
        report_every: steps between reports, at which the `on_*` hooks run. Default: a fiftieth.
    """
    check_policy(policy)
    steps = whole_number(steps, "steps", 0)
    period = math.ceil(steps / _REPORTS) if report_every is None else report_every
    period = whole_number(period, "report_every", 1 if report_every is not None else 0)
    session = open_session(policy, env)
    first = policy.global_timestep
    shown = Progress(first, first + steps, progress)
    driver, hooks = session.driver, policy._engine.hooks
    shown.say(f"execution: {driver.mode} ({driver.reason})")
    compile_seconds, driver.compile_seconds = driver.compile_seconds, 0.0
    metrics: list[dict[str, Any]] = []
    seconds, timestep = 0.0, first
    policy._stop_requested = False
    with Interrupts() as interrupts:
        try:
            hooks.call("on_train_start")
            session.feed.prepare(interrupts.pending)
            while timestep < first + steps and not (policy._stop_requested or interrupts.pending()):
                until = min(first + steps, timestep + period - (timestep - first) % period)
                started = time.perf_counter()
                episodes = session.advance(until, interrupts.pending)
                elapsed = time.perf_counter() - started
                seconds += elapsed
                before, timestep = timestep, policy.global_timestep
                metrics.append(_report(policy, session, (timestep - before) / elapsed))
                for episode in episodes if hooks.implementations("on_episode_end") else ():
                    hooks.call("on_episode_end", episode=episode)
                hooks.call("on_train_result", result=metrics[-1])
                shown.update(metrics[-1])
            hooks.call("on_train_end", result=metrics[-1] if metrics else {})
        finally:
            shown.close()
    return TrainResult(
        metrics, timestep - first, seconds, compile_seconds, driver.mode, driver.reason
    )


def check_policy(policy: Any) -> None:
    if not isinstance(policy, Policy):
        raise HookRLError(
            f"The first argument must be a policy, and is {policy!r}. "
            "Make one with get_policy(name)(observation_space, action_space)."
        )


def _report(policy: Policy, session: Session, rate: float) -> dict[str, Any]:
    returns, lengths = zip(*session.recent, strict=True) if session.recent else ([math.nan],) * 2
    stats = session.loop.stats.take()
    if math.isinf(stats.get("kl", 0.0)):
        warn_if_infinite_kl_divergence(stats["kl"])
    return {
        "timestep": policy.global_timestep,
        "episodes": session.episode_count,
        "episode_return_mean": statistics.fmean(returns),
        "episode_len_mean": statistics.fmean(lengths),
        "steps_per_second": rate,
        "num_grad_updates": policy.num_grad_updates,
        **stats,
    }
