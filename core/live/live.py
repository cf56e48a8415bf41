"""`Live`: a policy that answers a system's calls, and learns from them in a thread of its own."""

import atexit
import collections
import contextlib
import dataclasses
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from hookrl.core.base.errors import ConfigError, HookRLError, warn
from hookrl.core.config.options import Option
from hookrl.core.config.values import whole_number, zero_from
from hookrl.core.live.desk import Decision, Desk
from hookrl.core.live.feed import LiveFeed
from hookrl.core.live.folder import live_session, open_folder
from hookrl.core.parts.parts import Parts
from hookrl.core.policy.policy import Policy, check_policy, parts_of
from hookrl.core.runs.plans import Plan
from hookrl.core.runs.session import Session, refuse_busy, refuse_own_steps
from hookrl.core.runs.train import TrainCall, refuse_missing_secrets
from hookrl.core.teams.roster import Roster

_NEVER = 2**53


class Live:
    """A policy for a system that cannot be stepped, and that calls it instead.

    Many episodes may be open, from many threads. Steps are learnt from once they have their reward
    and their next observation, and no call waits for that. A call that raises changes nothing. Use
    it in a `with` block, or `close` it. Until then, a policy that learns cannot be used otherwise.

    Args:
        policy: the policy, which keeps its replay and its logs.
        out: a run folder, in which every call outlasts a kill. If it is this policy's own run or
            checkpoint, or has been given to a `Live` before, it goes on from there.
        learn: whether the policy learns, or only acts.
        explore: whether it explores as in training. Default: if it learns.
        reward_timeout: the seconds after which a decision that still lacks its reward or its next
            observation is dropped, and counted. The default is a week.
        report_every: stored steps between reports, at which the `on_*` hooks run.
        checkpoint_seconds: as in `train`.
    """

    def __init__(
        self,
        policy: Policy,
        out: str | os.PathLike[str] | None = None,
        *,
        learn: bool = True,
        explore: bool | None = None,
        reward_timeout: float = 604_800,
        report_every: int = 1000,
        checkpoint_seconds: float | None = None,
    ) -> None:
        check_policy(policy)
        roster, parts = Roster.alone(policy), parts_of(policy).idle()
        timeout = Option(None, above=0, annotation=float).parse(reward_timeout, "reward_timeout")
        seconds = Option(None, minimum=0, annotation=float | None)
        plan = Plan(
            0, whole_number(report_every, "report_every", 1), 0, 5, None, None, is_live=True
        )
        plan = dataclasses.replace(
            plan, checkpoint_seconds=seconds.parse(checkpoint_seconds, "checkpoint_seconds")
        )
        if out is not None and not learn:
            raise ConfigError("A Live that doesn't learn writes nothing, so leave out `out`.")
        _check(parts, roster, learn)
        self._desk = Desk(parts, learn, learn if explore is None else bool(explore), timeout)
        self._parts, self._closing = parts, threading.Lock()
        self._learning: _Learning | None = None
        with contextlib.ExitStack() as stack:
            if learn:
                session, folder = (
                    (live_session(roster, self._desk), None)
                    if out is None
                    else open_folder(roster, self._desk, Path(out), plan, stack)
                )
                self._learning = _Learning(policy, session, plan, folder)
                parts.networks.units.wait_for_data()
            self._desk.actor.refresh()
            self._resources = stack.pop_all()
        if self._learning is not None:
            atexit.register(self.close, wait=False)
            self._learning.start()

    def act(self, obs: Any, episode: Any = 0, info: Mapping[str, Any] | None = None) -> Decision:
        """The next action of an episode, which begins here unless it is open.

        `episode` is any name of yours, and `info` is needed only if a hook reads it.
        """
        return self._desk.act(obs, episode, info)

    def report(self, id: int, reward: float) -> None:
        """Give a decision's reward, once, at any time and in any order."""
        self._desk.report(id, reward)

    def end(
        self, episode: Any, obs: Any, truncated: bool = False, info: Mapping[str, Any] | None = None
    ) -> None:
        """End an episode at its last observation. Its name is then free, and rewards may follow.

        It is `truncated` if it was cut short, as by a time limit, and did not end by itself.
        """
        self._desk.end(episode, obs, truncated, info)

    def status(self) -> dict[str, Any]:
        """The metrics of the latest report, with the present counts of steps and decisions.

        If learning has failed, `error` says why. The policy then acts on as it last did.
        """
        if self._learning is None:
            ledger = self._desk.ledger
            return {"decisions": ledger.next_id, "open_episodes": len(ledger.open)}
        return self._learning.status()

    def close(self, wait: bool = True) -> None:
        """Learn from the steps that are complete, and save. Raises what has stopped learning.

        Without `wait`, those that it has not reached stay in the run folder for the next time.
        """
        with self._desk.lock:
            self._desk.is_closed = True
        atexit.unregister(self.close)
        with self._closing, self._resources:
            if self._learning is not None:
                self._learning.finish(wait)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *details: Any) -> None:
        self.close(wait=kind is None)


def _check(parts: Parts, roster: Roster, learns: bool) -> None:
    refuse_busy(roster)
    if parts.reads_agents or parts.schema.other_reads:
        raise HookRLError("The policy's hooks read other agents, of which a Live knows nothing.")
    if any(name.startswith("obs_rms") for name in parts.codecs.statistics):
        raise HookRLError(
            "The policy was trained under NormalizeObservation, which a live system lacks. Train "
            "it without that wrapper, as observation_filter does its job."
        )
    for name, variable in parts.state.weights().items():
        if learns and (hook := parts.findings.acting_writes.get(id(variable.handle))):
            raise HookRLError(
                f"{hook} changes {name} while acting, and a Live acts on copies of the weights. "
                "Return the value from extra_action_out_fn, and write it in postprocess_trajectory."
            )
    if not learns:
        return
    refuse_own_steps(parts)
    refuse_missing_secrets(roster)
    if parts.config.lr_schedule and (zero := zero_from(parts.config.lr_schedule)) is not None:
        raise ConfigError(
            f"A live system has no end, and lr_schedule is 0 from step {zero:,} on. Give it a "
            "constant rate: pass config={'lr': 1e-4} to hookrl.load, or --set lr=1e-4.",
            "lr_schedule",
        )


class _Learning(TrainCall):
    """A call of `train` that has no end, and so no falling rate."""

    def __init__(self, policy: Policy, session: Session, plan: Plan, folder: Any) -> None:
        endless = dataclasses.replace(plan, since=_NEVER, until=_NEVER)
        super().__init__(policy, session, endless, None, progress=False)
        assert isinstance(session.feed, LiveFeed)
        self._feed, self._parts, self._leaves = session.feed, parts_of(policy), threading.Event()
        self._should_stop = lambda: self._leaves.is_set() or self._feed.is_drained
        self._metrics = collections.deque(maxlen=1)  # type: ignore[assignment]
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._learn, args=[folder], daemon=True)

    def start(self) -> None:
        self._parts.activity.live_thread, self._session.is_running = self._thread, True
        self._thread.start()

    def _learn(self, folder: Any) -> None:
        try:
            self.run(contextlib.nullcontext(folder))
        except BaseException as error:
            self._error = error
            with contextlib.suppress(Warning):  # `finish` raises the cause.
                warn(f"Learning has stopped, and the policy acts on as it last did: {error}")

    def _warn_of_spent_rates(self) -> None:
        """Such a schedule has been refused."""

    def _warn_of_no_update(self) -> None:
        """Its steps are kept for the next time."""

    def status(self) -> dict[str, Any]:
        return {
            **next(iter(list(self._metrics)), {}),
            **self._feed.metrics(),
            **self._feed.counts,
            **({"error": str(self._error)} if self._error else {}),
        }

    def finish(self, wait: bool) -> None:
        self._feed.closing.set()
        try:
            if wait:
                self._thread.join()
        finally:
            self._leaves.set()
            self._thread.join()
            self._parts.activity.live_thread = None
        error, self._error = self._error, None
        if error is not None:
            raise error
