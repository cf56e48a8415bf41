"""Where a loop's steps come from: any feed, and that of environments."""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from hookrl.core.envs.host_envs import HostEnvs, env_seeds
from hookrl.core.envs.lanes import HostLanes, HostLink, Link
from hookrl.core.envs.step_arrays import FinalInfos
from hookrl.core.envs.wrappers import TrainingEnvs
from hookrl.core.loop.collector import Collector
from hookrl.core.loop.group import Episode
from hookrl.core.loop.schedule import COLLECT, Clock, Compile, Piece, Sink
from hookrl.core.ops.nests import batch_specs
from hookrl.core.ops.variables import assign_nest, prefixed, read_nest, zero_variable
from hookrl.core.parts.state import RandomStreams
from hookrl.core.xla.compiling import DirectCall, as_one_kernel
from hookrl.core.xla.control_flow import results_when, when

_DUE = tf.TensorSpec([], tf.int64)


class Feed:
    """Gives a loop its piece COLLECT, and owns the environments or runners that this takes.

    They are closed with it: when another takes its place, when it is dropped, or at exit.

    Attributes:
        variables: what a checkpoint keeps of it.
        envs: its environments, if Python steps them from this process.
        final_infos: those of each group's finished episodes, if it has any.
        calls_python: whether a fused program would need the callback.
        may_mind_thread: whether its environments may need the caller's thread.
        has_own_loop: whether no other feed can go on with its loop.
        unfusable: why it cannot be part of a fused program, if it cannot.
    """

    calls_python = may_mind_thread = has_own_loop = False
    unfusable: str | None = None

    def __init__(self, clock: Clock) -> None:
        self.clock, self._faults = clock, clock.faults
        self.envs: HostEnvs | None = None
        self.final_infos: list[FinalInfos] = []
        self.variables: dict[str, tf.Variable] = {}
        self._close: Callable[[], Any] = lambda: None

    def _own(self, close: Callable[[], None]) -> None:
        """Close what it had before. `close` must not refer to the policy, or neither is freed."""
        self.close()
        self._close = weakref.finalize(self, close)

    def piece(self, compiled: Compile) -> Piece:
        """The piece, with `compiled` around each of its parts that is all tensors."""
        raise NotImplementedError

    def stepwise_piece(self, sink: Sink) -> Piece:
        """If it `calls_python`: the piece without the callback, which records into `sink`."""
        raise NotImplementedError

    def prepare(self, should_stop: Callable[[], bool]) -> None:
        """Called at the start of each `train`."""

    def supply(self, until: int) -> int:
        """Called before each call of the program. Returns the timestep up to which that may run."""
        return until

    def episodes(self, logged: list[Episode]) -> list[Episode]:
        """Those that have ended, given the ones that a group has seen end."""
        return logged

    def metrics(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        """Let go of its environments. It may be called twice."""
        self._close()

    def training_envs(self) -> TrainingEnvs | None:
        """Its environments, if they are Python objects."""
        return None

    def doubts(self) -> dict[Any, str]:
        """What looks wrong about the environment so far, as `StepCheck.doubts` gives it."""
        return {}

    def open_episodes(self) -> tuple[list[Any] | None, dict[str, Any]]:
        """What it takes, beside `variables`, to go on in mid-episode: JSON, and arrays by name."""
        return [], {}

    def reopen_episodes(self, episodes: list[Any] | None, arrays: dict[str, Any]) -> str | None:
        """Take what `open_episodes` gave. Returns why new episodes start instead, if they do."""
        return None

    def has_failed(self) -> bool:
        """Whether `raise_fault` is about to raise the environment's own exception."""
        return False

    def raise_fault(self, during: str = "") -> None:
        """Raise what stopped the program, if anything did."""
        codes = [int(faults.code) for faults in self._faults]
        if not any(codes):
            return
        error = self._failure()
        for faults in self._faults:
            faults.code.assign(0)
        if error is not None:
            raise error
        # One policy's fault stops the step, which the others take for the environment's failure.
        code = max(codes)
        when = f"At step {int(self.clock.timestep) + 1}{during}: "
        self._faults[codes.index(code)].raise_for(code, when)

    def _failure(self) -> BaseException | None:
        """Called after a fault: the environment's own exception, if that was the cause."""
        return None


class EnvFeed(Feed):
    """Its compiled pieces serve a `TensorEnv`, or whichever `HostEnvs` are attached.

    `collectors` has one for each group of the sink, by the prefix of its variables' names.
    The identity of `streams` and the timestep seed new episodes.

    Attributes:
        needs_reset: whether the next `prepare` starts new episodes.
        overlaps: whether it chooses a step's actions, and starts on it, before the due updates.
    """

    def __init__(
        self, sink: Sink, collectors: Mapping[str, Collector], streams: RandomStreams
    ) -> None:
        super().__init__(sink.clock)
        self._sink, self._streams, self._collectors = sink, streams, list(collectors.values())
        self._lanes = [collector.lanes for collector in self._collectors]
        self._decision_specs = [
            batch_specs(x.decision_specs, x.lanes.count) for x in self._collectors
        ]
        for prefix, collector in collectors.items():
            self.variables |= prefixed(prefix, collector.variables)
        self._hosted = [lanes for lanes in self._lanes if isinstance(lanes, HostLanes)]
        self.link = HostLink([lanes.arrays for lanes in self._hosted]) if self._hosted else Link()
        self.calls_python, self.needs_reset = bool(self._hosted), True
        self.final_infos = [lanes.arrays.final_infos for lanes in self._hosted]
        self._sent_specs = [lanes.sent_specs for lanes in self._hosted]
        self.overlaps, self._has_chosen = False, zero_variable([], tf.bool)

    def attach(self, envs: HostEnvs) -> None:
        """Take over some environments, and close the last ones."""
        self._own(envs.close)
        self.link.attach(envs)
        self.envs, self.needs_reset = envs, True

    def prepare(self, should_stop: Callable[[], bool]) -> None:
        self.link.should_stop = should_stop
        # A step that failed, or that was replayed, has left its info and logged no episode.
        for infos in self.final_infos:
            infos.clear()
        if self.needs_reset:
            self._sink.cut_episodes([tf.ones([each.count], tf.bool) for each in self._lanes])
            copies = self._lanes[0].spec.copies
            self.reset(env_seeds(copies, *self._streams.identity, int(self.clock.timestep)))

    def reset(self, seeds: list[int]) -> None:
        """Start new episodes, with a seed for each copy."""
        if self.link.envs:
            self.link.envs.reset(seeds)
        for collector in self._collectors:
            collector.start(seeds)
        self._has_chosen.assign(False)
        self.needs_reset = False

    def piece(self, compiled: Compile) -> Piece:
        def in_the_graph() -> tf.Tensor:
            decided, sent = self._act()
            return self._record(self._sink, decided, self.link.exchange(sent))

        def around_python() -> tf.Tensor:
            decided, sent = as_one_kernel(self._act, (self._decision_specs, self._sent_specs))
            answers = self.link.exchange(sent)
            return as_one_kernel(lambda: self._record(self._sink, decided, answers), _DUE)

        def overlapping() -> tf.Tensor:
            def finish() -> list[tf.Tensor]:
                return [
                    self._record(self._sink, read_nest(held), self.link.exchange(read_nest(chosen)))
                ]

            (due,) = results_when(self._has_chosen.read_value(), finish, [np.int64(COLLECT)])
            sent = self._choose(held, chosen)
            assert isinstance(self.link, HostLink)
            return due + self.link.begin(sent, self._may_begin())

        if self.overlaps:
            held, chosen = _variables((self._decision_specs, self._sent_specs))
            return compiled(overlapping)
        return compiled(around_python if self.calls_python else in_the_graph)

    def stepwise_piece(self, sink: Sink, eager: bool = False, jit: bool = True) -> Piece:
        """Each call of the graph records a step, and chooses the next actions if those are due."""
        link = self.link
        assert isinstance(link, HostLink)
        held, chosen = _variables((self._decision_specs, self._sent_specs if self.overlaps else ()))

        def advance(has_answers: tf.Tensor, *answers: tf.Tensor) -> list[tf.Tensor]:
            def record() -> list[tf.Tensor]:
                return [self._record(sink, read_nest(held), link.by_policy(answers))]

            (due,) = results_when(has_answers[0] != 0, record, [tf.constant(COLLECT, tf.int64)])
            act = functools.partial(self._choose, held, chosen)
            if self.overlaps:
                when((has_answers[0] != 0) | ~self._has_chosen, act)
                return [due, *tree.flatten(read_nest(chosen)), self._may_begin()]
            nothing = [tf.zeros(matrix.shape, matrix.dtype) for matrix in link.sent]
            return [due, *results_when(due == COLLECT, act, nothing)]

        call = DirectCall(advance, [np.zeros(1, np.int64), *link.answers], eager, jit)
        has_answers, *answers = call.arrays

        def take_steps() -> int:
            has_answers[0] = 0
            while True:
                due, *sent = call.values()
                if self.overlaps and sent.pop():
                    link.begin_step_on(sent)
                if due != COLLECT:
                    return int(due)
                link.step_on(sent)
                for given, answer in zip(answers, link.answers, strict=True):
                    given[...] = answer
                has_answers[0] = 1

        return take_steps

    def _choose(self, held: Any, chosen: Any) -> list[tf.Tensor]:
        """Act, keep what was decided, and give what to send. If it overlaps, keep that too."""
        decided, sent = self._act()
        assign_nest(held, decided)
        if self.overlaps:
            assign_nest((chosen, self._has_chosen), (sent, True))
        return list(tree.flatten(sent))

    def _may_begin(self) -> tf.Tensor:
        """No step is begun past a report, where hooks may change the environments."""
        return self.clock.may_collect() & self.clock.may_work()

    def _act(self) -> tuple[list[Any], list[Any]]:
        """For each collector, what it has decided; and for each, what it sends."""
        acted = [collector.act() for collector in self._collectors]
        return [decided for decided, _ in acted], [sent for _, sent in acted]

    def _record(self, sink: Sink, decided: list[Any], answers: list[Any]) -> tf.Tensor:
        parts = zip(self._collectors, decided, answers, strict=True)
        observed = [collector.observe(*own) for collector, *own in parts]
        return sink.record([step for step, _ in observed], stop=observed[0][1])

    def training_envs(self) -> TrainingEnvs | None:
        return None if self.envs is None else TrainingEnvs(self.envs.num_envs, self.envs.ask)

    def doubts(self) -> dict[Any, str]:
        return {topic: x for lanes in self._lanes for topic, x in lanes.check.doubts().items()}

    def metrics(self) -> dict[str, Any]:
        restarts = self.envs and self.envs.restarts
        return {"env_restarts": sum(restarts.counts)} if restarts and restarts.most else {}

    def has_failed(self) -> bool:
        return self.link.error is not None

    def raise_fault(self, during: str = "") -> None:
        super().raise_fault(during)
        for lanes in self._lanes:
            lanes.look()

    def _failure(self) -> BaseException | None:
        error, self.link.error = self.link.error, None
        self.needs_reset = True
        return error

    def open_episodes(self) -> tuple[list[Any] | None, dict[str, Any]]:
        if self.needs_reset:
            return None, {}
        return self.envs.open_episodes() if self.envs else ([], {})

    def reopen_episodes(self, episodes: list[Any] | None, arrays: dict[str, Any]) -> str | None:
        obstacle = "the environment had failed" if episodes is None else None
        if episodes is not None and self.envs:  # A TensorEnv's state is among the variables.
            obstacle = self.envs.replay(episodes, arrays)
            if not (obstacle or all(each.sees_what_was_replayed() for each in self._collectors)):
                obstacle = "replaying an episode's actions gave other observations"
        self.needs_reset = obstacle is not None
        return obstacle


def _variables(specs: Any) -> Any:
    return tree.map_structure(lambda x: zero_variable(x.shape, x.dtype), specs)
